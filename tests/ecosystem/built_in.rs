//! The recipes that need only Kubernetes' own controllers.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;
use crate::objects::*;

fn start_pytorch(lab: &Lab) -> (Vec<Member>, u32) {
    submit(lab, &whole_recipe("PyTorch on several nodes"));
    let members = await_members(lab, 2);
    let job = assert_gang(&members, &[("0/2", 2), ("1/2", 2)]);
    (members, job)
}

#[test]
fn the_pytorch_job_completes_with_its_slurm_job() {
    let lab = Lab::both_nodes();
    let (members, job) = start_pytorch(&lab);
    members.iter().for_each(|member| member.finish(&lab));
    await_condition(&lab, "job/train", "Complete");
    assert_eq!(final_state(job), "COMPLETED");
}

#[test]
fn the_pytorch_job_fails_on_scancel() {
    let lab = Lab::both_nodes();
    scancel(start_pytorch(&lab).1);
    await_condition(&lab, "job/train", "Failed");
    await_members(&lab, 0);
}

#[test]
fn the_pytorch_job_fails_and_frees_its_gpus_when_a_member_is_deleted() {
    let lab = Lab::both_nodes();
    start_pytorch(&lab).0[1].pod.delete();
    await_condition(&lab, "job/train", "Failed");
    await_members(&lab, 0);
}

#[test]
fn the_sweep_runs_each_trial_in_a_job_of_its_own() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("A sweep"));
    await_condition(&lab, "job/sweep", "Complete");
    let pods = lab.await_pods(20);
    for pod in &pods {
        let log = pod.log("main");
        assert!(log.trim().ends_with(['0', '1', '2', '3']), "{log}");
    }
    let jobs: std::collections::BTreeSet<_> = pods.iter().map(Pod::job).collect();
    assert_eq!(jobs.len(), 20);
}

/// A sweep of one trial, which works until it is told to end.
fn lasting_sweep() -> Value {
    let mut sweep = recipe("A sweep");
    sweep["spec"]["completions"] = 1.into();
    sweep["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["app"]);
    sweep
}

#[test]
fn a_trial_of_the_sweep_that_hangs_counts_as_failed() {
    let lab = Lab::both_nodes();
    let mut sweep = lasting_sweep();
    sweep["spec"]["backoffLimitPerIndex"] = 0.into();
    *sweep.pointer_mut("/spec/template/spec/activeDeadlineSeconds").unwrap() = 10.into();
    submit(&lab, &sweep);
    await_status(&lab, "job/sweep", "failedIndexes", "0");
    await_members(&lab, 0);
}

#[test]
fn a_trial_of_the_sweep_runs_again_after_three_preemptions() {
    let lab = Lab::alone();
    submit(&lab, &lasting_sweep());
    for _ in 0..3 {
        let trial = await_members(&lab, 1).remove(0);
        let node = trial.pod.node();
        lab.submit(&format!("--partition urgent --nodelist {node} --gres gpu:4"), "true");
        assert_eq!(final_state(trial.job), "PREEMPTED");
    }
    await_members(&lab, 1)[0].finish(&lab);
    await_condition(&lab, "job/sweep", "Complete");
}

#[test]
fn the_vllm_deployment_keeps_one_job_for_each_replica() {
    let lab = Lab::both_nodes();
    submit(&lab, &whole_recipe("vLLM as a Deployment"));
    await_status(&lab, "deployment/llm", "readyReplicas", "2");
    let first = await_members(&lab, 2);

    scancel(first[0].job);
    assert!(jobs(&await_members(&lab, 2)).contains(&first[1].job));
    first[1].pod.delete();
    assert!(jobs(&await_members(&lab, 2)).is_disjoint(&jobs(&first)));
    set(&lab, "deployment/llm", "/spec/replicas", 3);
    assert_eq!(jobs(&await_members(&lab, 3)).len(), 3);
    lab.kubectl("delete deployment llm");
    await_members(&lab, 0);
}
