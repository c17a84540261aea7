//! The Helm chart, and the plain manifests that come from it.

use slurm_injector_tests::run;

#[test]
fn the_plain_manifests_are_what_the_chart_renders() {
    run("deploy/generate.sh --check");
}
