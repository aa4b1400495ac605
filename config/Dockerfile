# An example of an image of your own. Berth mounts its worker into any Linux image, so all that this needs
# is the agent and your project's tools.
#
#   docker build -t berth-agents config/
#   berth run --image berth-agents --agent claude --repo URL "fix the failing test"
FROM node:24-bookworm-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential ca-certificates curl git procps python3 ripgrep \
    && rm -rf /var/lib/apt/lists/*

# Outside any home: Berth picks the user, and mounts the session's own home. Keys stay out of the image.
RUN npm install --global @anthropic-ai/claude-code @openai/codex && npm cache clean --force
