//! A short run of `make soak`.

use slurm_injector_tests::Lab;
use slurm_injector_tests::soak::{Depth, Plan, soak};

#[test]
#[ignore = "make test-long: it fills the processors"]
fn two_dozen_lives_under_faults_break_no_promise() {
    let plan = Plan {
        seed: 1,
        depth: Depth::Light,
        faults: Depth::Light.faults(),
        lives: 24,
        at_once: 10,
        until: None,
    };
    let report = soak(&Lab::alone(), &plan);
    assert!(report.failures().is_empty(), "{report}");
}
