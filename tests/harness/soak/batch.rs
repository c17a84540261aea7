//! The batch jobs that compete with the pods. Only a job that waits can show an overlap.

use fastrand::Rng;

use super::Run;
use crate::try_run;

pub fn submit(run: &Run<'_>, options: &str) {
    let Run { namespace, dir, .. } = run;
    let own = format!("--job-name {namespace} --comment {namespace} --chdir {dir} --output /dev/null --no-requeue");
    // It fails while slurmctld is down, as it would for anyone.
    try_run(&format!(
        "runuser -u alice -- timeout 5 sbatch {own} {options} {dir}/batch.sh"
    ))
    .ok();
}

/// Keeps a batch job waiting for the GPUs that pods give up.
pub fn compete(run: &Run<'_>) {
    let mut rng = Rng::with_seed(run.plan.seed ^ 1);
    while run.pause(2) {
        let waiting = try_run(&format!(
            "timeout 2 squeue --noheader --states PENDING --name {}",
            run.namespace
        ));
        if waiting.is_ok_and(|rows| rows.is_empty()) {
            submit(run, &format!("--gres gpu:{}", rng.u32(1..=2)));
        }
    }
}
