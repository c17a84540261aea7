LAB_COMMAND := tests/lab/lab
WEBHOOK = $(or $(CARGO_TARGET_DIR),target)/$(shell rustc --print host-tuple)/debug/k8s-slurm-injector
LAB_PROGRAMS = $(lastword $(wildcard $(or $(LAB_CACHE),/var/cache/k8s-slurm-injector-lab)/kubernetes-*/bin))
# Naming a test turns on the features that tests use, so that `cargo test` builds no dependency a second time.
BUILD := cargo build --locked --workspace --bins --test fuzz

.PHONY: lab demo check test test-long test-vm test-frameworks test-ecosystem test-upgrade lint deny down generate images golden fuzz simulate soak release bench

# The lab boots while cargo builds, and a failure of either fails the target.
lab:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust 1.95 or later" >&2; exit 1; }
	@$(BUILD) & build=$$!; $(LAB_COMMAND) up; up=$$?; wait $$build && exit $$up
	$(LAB_COMMAND) install

demo: lab
	tests/lab/demo.sh

check: lint
	cargo test --locked --workspace

test: lab
	tests/run.sh

test-long: lab
	tests/run.sh long

test-vm:
	tests/vm/run

# One at a time, since each starts several copies of PyTorch.
test-frameworks: lab
	tests/frameworks/fetch.sh
	cargo test --locked --workspace --test frameworks -- --test-threads 1

# make test-ecosystem ECOSYSTEM=DIRECTORY. docs/lab.md has the directory's layout.
test-ecosystem:
	$(BUILD)
	tests/ecosystem/run.sh $(ONLY)

test-upgrade:
	$(BUILD)
	tests/upgrade/run.sh

# --all-targets would leave out the tests that need a lab. --benches takes in the unit tests.
lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --lib --bins --benches --test '*' -- -D warnings
	{ git ls-files '*.sh'; git grep -nE '^#!.*[/ ](ba|da)?sh\b' | sed -n 's/:1:.*//p'; } | sort -u | xargs shellcheck -x

deny:
	cargo deny --locked check licenses bans sources

down:
	$(LAB_COMMAND) down

generate:
	$(BUILD)
	$(WEBHOOK) generate reference >docs/reference.md
	$(WEBHOOK) generate crds >deploy/crds.yaml
	PATH="$$PATH$(addprefix :,$(LAB_PROGRAMS))" deploy/generate.sh

# make images REGISTRY=registry.example/slurm-injector. The script lists the other variables.
images:
	deploy/images.sh

golden:
	INSTA_UPDATE=always cargo test --locked --workspace --lib --test admission

fuzz:
	PROPTEST_CASES=100000 cargo test --locked --workspace --test fuzz

simulate:
	cargo test --locked --profile simulate --package slurm-injector-sim --test simulate

soak: lab
	cargo test --locked --workspace --test soak

release:
	cargo build --locked --release --workspace --exclude slurm-shim --exclude slurm-agent --bins
	cargo build --locked --profile small --package slurm-shim
	cargo build --locked --profile small --package slurm-agent

# The lab keeps the release build until the next `make lab`.
bench: release
	$(LAB_COMMAND) up
	PROFILE_DIR=release SHIM_PROFILE_DIR=small $(LAB_COMMAND) install
	cargo bench --locked --package slurm-injector-bench --bench figures
ifndef ONLY
	cargo bench --locked --package slurm-injector-bench --bench accounting
	cargo bench --locked --workspace --bench rules --bench leader --bench waits
endif
