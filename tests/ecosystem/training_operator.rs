//! Kubeflow's training operator.

use serde_json::json;
use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;
use crate::objects::*;

fn await_gang(lab: &Lab) -> (Vec<Member>, u32) {
    let members = await_members(lab, 2);
    let job = assert_gang(&members, &[("0/2", 2), ("1/2", 2)]);
    (members, job)
}

#[test]
fn a_pytorch_job_outlives_a_deleted_worker_and_scancel_and_then_completes() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("A PyTorchJob"));
    let (members, first) = await_gang(&lab);
    members[1].pod.delete();
    assert_eq!(await_gang(&lab).1, first);
    scancel(first);
    let (members, second) = await_gang(&lab);

    members.iter().rev().for_each(|member| member.finish(&lab));
    await_condition(&lab, "pytorchjob/train", "Succeeded");
    assert_eq!(final_state(second), "COMPLETED");
}

#[test]
fn a_worker_that_an_elastic_job_adds_gets_a_job_of_its_own() {
    let lab = Lab::both_nodes();
    let mut job = recipe("A PyTorchJob");
    job["spec"]["elasticPolicy"] = json!({ "minReplicas": 1, "maxReplicas": 3 });
    submit(&lab, &job);
    let first = await_members(&lab, 2)[0].job;
    set(&lab, "pytorchjob/train", "/spec/pytorchReplicaSpecs/Worker/replicas", 2);
    let in_first: Vec<_> = await_members(&lab, 3).iter().map(|it| it.job == first).collect();
    assert_eq!(in_first, [true, true, false]);
}

#[test]
fn a_tensorflow_jobs_chief_is_rank_0_and_its_parameter_server_shares_a_node() {
    let lab = Lab::both_nodes();
    let mut worker = recipe("A PyTorchJob")["spec"]["pytorchReplicaSpecs"]["Worker"].take();
    worker["template"]["spec"]["containers"][0]["name"] = "tensorflow".into();
    let mut server = worker.clone();
    server["template"]["spec"]["containers"][0]["resources"] = json!({});
    let spec = json!({
        "runPolicy": { "cleanPodPolicy": "Running" },
        "tfReplicaSpecs": { "Chief": worker, "PS": server, "Worker": worker },
    });
    submit(
        &lab,
        &json!({ "apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": { "name": "train" }, "spec": spec }),
    );
    let members = await_members(&lab, 3);
    let job = assert_gang(&members, &[("0/3", 2), ("2/3", 0), ("1/3", 2)]);
    members[0].finish(&lab);
    await_condition(&lab, "tfjob/train", "Succeeded");
    assert_eq!(final_state(job), "COMPLETED");
}
