# A project as people write them.
version: "3.9"

x-common: &common
  restart: unless-stopped
  networks: [back]

x-settings: &settings
  TZ: UTC
  DEBUG: true
  WORKERS: 4

services:
  web:
    <<: *common
    image: node:${NODE_VERSION:-24}
    container_name: shop-web
    working_dir: /app
    user: "1000:1000"
    command: sh -c 'echo "$$HOSTNAME costs $$5" && npm run dev'
    tty: true
    stdin_open: true
    ports:
      - "3000:3000"
      - 127.0.0.1:${DEBUG_PORT}:9229
      - 5353:53/udp
    env_file:
      - shop.env
      - path: missing.env
        required: false
    environment:
      <<: *settings
      WORKERS: 2
      DATABASE_URL: postgres://shop:${DB_PASSWORD}@db/shop
      FROM_DOT_ENV:
      NOWHERE:
      EMPTY: ""
      ANSWER: no
      FORMS: ${UNSET-a} ${BLANK-b} ${BLANK:-c} ${UNSET:-${DEBUG_PORT:-d}} ${BLANK+e} ${BLANK:+f} $DEBUG_PORT/g $ 5$ $${h}
      AWKWARD: "tab\t \x7f \u0085 \u2028 \U0001F600 \"q\" \\ # : {}"
    volumes:
      - ./src:/app/src:cached
      - ./shop.env:/app/.env:ro
      - type: bind
        source: .
        target: /repo
        read_only: true
    tmpfs: /tmp:size=64m
    extra_hosts:
      - "partner.example:192.0.2.7"
    depends_on:
      db:
        condition: service_healthy
        restart: true
      cache:
        condition: service_started

  db:
    <<: *common
    image: postgres:17
    hostname: database
    shm_size: 128mb
    stop_grace_period: 20s
    environment:
      - POSTGRES_USER=shop
      - POSTGRES_PASSWORD=${DB_PASSWORD:?set it}
      - OPTIONS=-c a=b
    volumes:
      - data:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready -U $$POSTGRES_USER
      interval: 1m30s
      timeout: 2.5s
      retries: 5
      start_period: 500ms
    ulimits:
      nofile: {soft: 1024, hard: 4096}

  cache:
    image: redis:8
    restart: on-failure:3
    entrypoint: ["redis-server", "--save", ""]
    read_only: true
    expose: [6379]
    sysctls:
      net.core.somaxconn: 1024
    networks:
      back:
        aliases: [redis]

  worker:
    extends: cache
    entrypoint: ["worker"]
    depends_on: [db]
    group_add: [mail]

  admin:
    image: adminer:5
    profiles: [tools]

volumes:
  data:

networks:
  back:
    driver: bridge
