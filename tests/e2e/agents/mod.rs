//! Real agents in real containers, each with a dummy key and a scripted model on loopback.
//!
//! The tests that download an agent are ignored unless asked for: `cargo test --workspace -- --ignored`.

mod acp;
mod anthropic;
mod claude;
mod codex;
mod secrets;
