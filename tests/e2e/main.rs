//! End-to-end tests: the built binary against a real Docker engine. Each test has an installation of its own.

pub mod support;
