//! Prompts whose output is known in advance, and which leave a mark on the disk each time they run.

/// The agent "scripted": it stays running, and runs each prompt as shell code with helpers that speak
/// stream-json. A prompt may hold nothing that JSON would escape.
pub const SCRIPTED_AGENT: &str = r#"
[agents.scripted]
driver = "stream-json"
command = ["sh", "-c", '''
say() { echo "{\"type\":\"assistant\",\"message\":{\"content\":[{\"type\":\"text\",\"text\":\"$*\"}]}}"; }
result() { echo '{"type":"result","is_error":false}'; }
tasks() { echo "{\"type\":\"system\",\"subtype\":\"background_tasks_changed\",\"tasks\":[$1]}"; }
running() { echo '{"type":"system","subtype":"session_state_changed","state":"running"}'; }
while read -r line; do
    case $line in *'"content":"'*) running; line=${line#*'"content":"'}; eval "${line%'"}}'}" ;; esac
done
''']
"#;

/// In the home, and in a managed workspace too. It gets a script's key at each run.
pub const MARKS: &str = "marks";
/// With a pause after each.
const BURST_LINES: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Agent {
    Shell,
    Resident,
}

#[derive(Debug, Clone)]
pub struct Script {
    pub key: String,
    pub bursts: u32,
    /// Whether it leaves a background task, at whose end the agent begins a turn by itself.
    pub wakes_later: bool,
}

impl Agent {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shell => "shell",
            Self::Resident => "scripted",
        }
    }
}

impl Script {
    pub fn text(&self, agent: Agent, writes_workspace: bool) -> String {
        let Self { key, bursts, .. } = self;
        let in_workspace = if writes_workspace { format!("echo {key} >>{MARKS}; ") } else { String::new() };
        let (say, end) = match agent {
            Agent::Shell => ("echo", String::new()),
            // The ballast alone puts it over the least budget, so that a reclaim asks for it and is refused.
            Agent::Resident if self.wakes_later => {
                let task = "ballast=$(printf %4000000s); tasks {}; result; sleep 2.5";
                ("say", format!("; {task}; running; tasks; say {key} woke; result"))
            }
            Agent::Resident => ("say", "; result".into()),
        };
        format!(
            "echo {key} >>$HOME/{MARKS}; {in_workspace}n=0; while [ $n -lt {} ]; do n=$((n + 1)); \
             {say} {key} $n; [ $((n % {BURST_LINES})) != 0 ] || sleep 0.1; done{end}",
            bursts * BURST_LINES
        )
    }

    pub fn output(&self) -> String {
        (1..=self.bursts * BURST_LINES).map(|line| format!("{} {line}\n", self.key)).collect()
    }

    pub fn later_output(&self) -> String {
        format!("{} woke\n", self.key)
    }
}
