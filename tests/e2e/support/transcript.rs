use super::{Value, string};

/// Events as `berth events --json` prints them.
#[derive(Debug, PartialEq)]
pub struct Transcript(pub Vec<Value>);

impl Transcript {
    #[track_caller]
    pub fn assert_numbered_from(&self, first: u64) {
        for (expected, event) in (first..).zip(&self.0) {
            assert_eq!(event["seq"], expected, "a hole or a repeat at {:.300}", event.to_string());
        }
    }

    pub fn of_type(&self, kind: &str) -> Vec<&Value> {
        self.0.iter().filter(|event| event["type"] == kind).collect()
    }

    pub fn of_turn(&self, kind: &str, turn: u64) -> Vec<&Value> {
        self.of_type(kind).into_iter().filter(|event| event["turn"] == turn).collect()
    }

    pub fn stdout(&self, turn: u64) -> String {
        self.output(turn, "stdout")
    }

    pub fn stderr(&self, turn: u64) -> String {
        self.output(turn, "stderr")
    }

    fn output(&self, turn: u64, stream: &str) -> String {
        let events = self.of_turn("output", turn).into_iter().filter(|event| event["stream"] == stream);
        events.map(|event| string(&event["text"])).collect()
    }

    /// The turn's `turn_finished`, of which there must be exactly one.
    #[track_caller]
    pub fn finish(&self, turn: u64) -> &Value {
        let finishes = self.of_turn("turn_finished", turn);
        assert_eq!(finishes.len(), 1, "turn {turn} must finish once: {finishes:?}");
        finishes[0]
    }

    /// Asserts that the turn started once, printed exactly this and completed once, and that nothing was lost.
    #[track_caller]
    pub fn assert_completed(&self, turn: u64, stdout: &str) {
        assert_eq!(self.of_turn("turn_started", turn).len(), 1, "turn {turn} must start once");
        assert_eq!(self.finish(turn)["outcome"], "completed", "{} {}", self.finish(turn), self.stderr(turn));
        assert_eq!(self.of_type("gap"), [] as [&Value; 0]);
        let stored = self.stdout(turn);
        assert!(
            stored == stdout,
            "turn {turn} printed {} bytes, not {}:\n{stored:.500}\n--- expected\n{stdout:.500}",
            stored.len(),
            stdout.len()
        );
    }
}
