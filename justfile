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

# Run the tests that download the real agents or need sshd
test-real:
    cargo test --workspace -- --ignored

# Feed each reader of untrusted bytes fresh mutations for SECONDS; BERTH_FUZZ_SEED replays a failure
fuzz SECONDS="60":
    BERTH_FUZZ_SECONDS={{SECONDS}} cargo test --lib fuzz -- --nocapture

# Check formatting, lints and the scripts
lint:
    cargo fmt --all --check
    cargo clippy --workspace --all-targets --locked -- -D warnings
    shellcheck .ci/run packaging/build-deb packaging/check-cargo-install packaging/debian/p* tests/e2e/service/boot.sh
    pyflakes3 tests

# Measure Berth beside plain Docker, in all rows or those that WORDS name
[positional-arguments]
bench *WORDS:
    cargo bench --bench speed -- "$@"

# Build the .deb into target/debian
package: build
    packaging/build-deb target/release/berth target/debian

# Install the last commit with `cargo install --git`, outside the checkout, and run a turn with it
check-install:
    packaging/check-cargo-install
