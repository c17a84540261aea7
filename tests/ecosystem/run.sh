#!/usr/bin/env bash
# `make test-ecosystem`: runs the tests of this directory for which ECOSYSTEM has the programs, and names the others.
#
#   run.sh [PART OF A TEST'S NAME...]

# shellcheck source-path=SCRIPTDIR
set -euo pipefail
. "$(dirname "$0")/../lab/lib/common.sh"
. "$(dirname "$0")/programs.sh"

[[ -d ${ECOSYSTEM:-} ]] || die "set ECOSYSTEM to a directory of the programs to test with: see docs/lab.md"
ECOSYSTEM=$(readlink -e "$ECOSYSTEM")
LAB_SLOWDOWN=${LAB_SLOWDOWN:-1}
cd "$(dirname "$0")/../.."
# A lab of its own, since the controllers' webhooks and CRDs would disturb the other tests.
export LAB=${LAB:-/var/tmp/k8s-slurm-injector-lab}-ecosystem

ecosystem_tests() { cargo test --locked --workspace --test ecosystem -- "$@"; }

names=$(ecosystem_tests --list "$@" | sed -n 's/: test$//p')
tests=() skipped=() programs=()
for name in $names; do
  read -ra needs <<<"${NEEDS[${name%%::*}]}"
  missing=()
  for program in "${needs[@]}"; do has_program "$program" || missing+=("$program"); done
  if ((${#missing[@]})); then
    skipped+=("SKIPPED for want of ${missing[*]}: $name")
  else
    tests+=("$name") programs+=("${needs[@]}")
  fi
done
((${#tests[@]})) || die "there is no test to run$(printf '\n%s' "${skipped[@]}")"
mapfile -t programs < <(printf '%s\n' "${programs[@]}" | sort -u | grep .)

[[ ${KEEP_LAB:-} ]] || trap 'tests/lab/lab down' EXIT
tests/lab/lab up
tests/lab/lab install
build_stand_in
install_programs "${programs[@]}"

status=0
ecosystem_tests --exact "${tests[@]}" || status=$?
for program in "${programs[@]}"; do echo "ran with $program $(version_of "$program")"; done
if ((${#skipped[@]})); then
  printf '%s\n' "${skipped[@]}"
  echo "INCOMPLETE: ${#skipped[@]} of $((${#tests[@]} + ${#skipped[@]})) tests did not run, since $ECOSYSTEM lacks their programs"
fi
exit $status
