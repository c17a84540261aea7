# shellcheck shell=bash
# The programs and images of a commit. They lie in target/upgrade/NAME, since the lab sees only the repository.

DEBUG=$(rustc --print host-tuple)/debug

# keep NAME SOURCES TARGET_DIR
keep() {
  rm -rf "target/upgrade/$1"
  find "$3/$DEBUG" -maxdepth 1 -type f -executable -exec install -D -t "target/upgrade/$1/bin" {} +
  cp -r "$2"/{deploy,Dockerfile.*} "target/upgrade/$1"
  cp "$2/tests/lab/settings.env" "target/upgrade/$1"
}

# build_commit COMMIT, unless that was done before.
build_commit() (
  [[ ! -e target/upgrade/$1/built ]] || return 0
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  git archive "$1" | tar -x -C "$work"
  # It shares the checkout's compiled dependencies. A wrapper that does nothing gives its own crates other file names,
  # without which cargo could take the checkout's for them. The test is named for its features, as in the Makefile.
  shared=$(readlink -m "${CARGO_TARGET_DIR:-target}")
  (cd "$work" && CARGO_BUILD_BUILD_DIR=$shared CARGO_TARGET_DIR=target CARGO_INCREMENTAL=0 \
    RUSTC_WORKSPACE_WRAPPER=$(command -v env) cargo build --locked --workspace --bins --test fuzz)
  keep "$1" "$work" "$work/target"
  touch "target/upgrade/$1/built"
)

# load_images NAME: lab.local/NAME/{webhook,shim,agent}:0
load_images() {
  local dockerfile
  for dockerfile in "target/upgrade/$1"/Dockerfile.*; do
    tests/lab/lab image "lab.local/$1/${dockerfile##*.}:0" "$dockerfile" "$PWD/target/upgrade/$1/bin" \
      --build-arg BINARY=prebuilt
  done
}
