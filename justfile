# List the recipes
default:
    @"{{just_executable()}}" --list --unsorted

# Build target/release/berth
build:
    cargo build --release --locked

# Run the tests, or those whose names contain FILTER; they need Docker
[positional-arguments]
test *FILTER:
    cargo test --workspace "$@"

# Check formatting, lints and the CI script
lint:
    cargo fmt --all --check
    cargo clippy --workspace --all-targets --locked -- -D warnings
    shellcheck .ci/run

# Measure Berth beside plain Docker
bench:
    cargo bench --bench speed
