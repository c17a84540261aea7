LAB_COMMAND := tests/lab/lab
WEBHOOK = $(or $(CARGO_TARGET_DIR),target)/$(shell rustc --print host-tuple)/debug/k8s-slurm-injector
LAB_PROGRAMS = $(lastword $(wildcard $(or $(LAB_CACHE),/var/cache/k8s-slurm-injector-lab)/kubernetes-*/bin))

.PHONY: lab demo test lint down generate images golden fuzz soak bench

# The lab boots while cargo builds, and a failure of either fails the target.
lab:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust 1.95 or later" >&2; exit 1; }
	@cargo build --locked --bins & build=$$!; $(LAB_COMMAND) up; up=$$?; wait $$build && exit $$up
	$(LAB_COMMAND) install

demo: lab
	tests/lab/demo.sh

test: lab
	cargo test --locked --workspace

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	{ git ls-files '*.sh'; git grep -nE '^#!.*[/ ](ba|da)?sh\b' | sed -n 's/:1:.*//p'; } | sort -u | xargs shellcheck -x

down:
	$(LAB_COMMAND) down

generate:
	cargo build --locked --bins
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

soak: lab
	cargo test --locked --workspace --test soak
