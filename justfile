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
    cargo test --workspace -- --ignored --skip slow_

# Run the tests that CI has no time for: the crash sweep, 40 stacks, 200 races with a reclaim, and schemathesis
test-slow:
    cargo test --workspace --test e2e -- --ignored slow_

# Feed each reader of untrusted bytes fresh mutations for SECONDS; BERTH_FUZZ_SEED replays a failure
fuzz SECONDS="60":
    BERTH_FUZZ_SECONDS={{SECONDS}} cargo test --lib fuzz -- --nocapture

# Check formatting, lints and the scripts
lint:
    cargo fmt --all --check
    cargo clippy --workspace --all-targets --locked -- -D warnings
    shellcheck .ci/run packaging/build-deb packaging/check-cargo-install packaging/debian/p* tests/e2e/service/boot.sh tests/planted/run
    pyflakes3 tests

# Run a campaign of 2,000 faults, or with these OPTIONS of `berth chaos run`
chaos *OPTIONS="--faults 2000":
    cargo run --release --locked -- chaos run {{OPTIONS}}

# Crash the daemon at every write and effect, in every step of a session's life
sweep:
    BERTH_THOROUGH=1 cargo test --workspace --test e2e chaos::slow_a_crash -- --ignored --nocapture

# Plant BUGS, or all those in tests/planted, and expect a campaign to catch each
[positional-arguments]
planted *BUGS:
    tests/planted/run "$@"

# Simulate SEEDS runs of the actors against a fake world
simulate SEEDS="100000":
    BERTH_SIMULATION_SEEDS={{SEEDS}} cargo test --release --locked -p berth-actors simulation

# Print the history of the simulation's run with this SEED
replay SEED:
    BERTH_SIMULATION_SEED={{SEED}} cargo test --workspace --lib no_seed_breaks -- --nocapture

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
