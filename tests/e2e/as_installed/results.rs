//! What counts as done.

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::*;

pub fn a_cancelled_job_fails_though_the_webhook_is_down(lab: &Lab) {
    lab.apply(&exits_with_0("cancelled").job(json!({ "completions": 4, "parallelism": 4 })));
    let pods = lab.await_pods(4);
    let finisher = lab.create(&pod("finisher").script("echo started; until [ -e /tmp/go ]; do sleep 0.2; done"));
    pods.iter().chain([&finisher]).for_each(|pod| _ = pod.await_start());
    let jobs = Vec::from_iter(pods.iter().map(|pod| pod.job().to_string())).join(" ");
    webhook::scale(0);
    let passes = |gpus| lab.dry_run(&pod("plain").unlabelled().gpus(gpus)).is_ok();
    assert_eq!([0, 1].map(passes), [true, false]);
    run(&format!("scancel {jobs}"));
    lab.kubectl("exec finisher -c main -- touch /tmp/go");
    pods.iter().for_each(Pod::await_app_gone);
    finisher.await_phase("Succeeded");
    lab.await_no_jobs();
    webhook::scale(2);
    let status = || get(&lab.path("apis/batch/v1", "jobs/cancelled"))["status"].clone();
    let status = until("the Job has counted its pods", status, |status| {
        status["failed"] == 4 || !status["succeeded"].is_null()
    });
    assert!(status["succeeded"].is_null(), "{status}");
}
