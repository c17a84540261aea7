//! Kubeflow Trainer, with its stock runtimes.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;
use crate::objects::*;

pub fn await_gang(lab: &Lab) -> (Vec<Member>, u32) {
    let members = await_members(lab, 2);
    let job = assert_gang(&members, &[("0/2", 4), ("1/2", 4)]);
    (members, job)
}

#[test]
fn a_torch_job_outlives_a_deleted_member_and_scancel_and_then_completes() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("A TrainJob"));
    let (members, first) = await_gang(&lab);
    members[1].pod.delete();
    assert_eq!(await_gang(&lab).1, first);
    scancel(first);
    let (members, second) = await_gang(&lab);

    members.iter().for_each(|member| member.finish(&lab));
    await_condition(&lab, "trainjob/train", "Complete");
    assert_eq!(final_state(second), "COMPLETED");
}

/// The recipe, with our labels on the TrainJob itself and no patch.
pub fn labelled_on_top() -> Value {
    let mut train = recipe("A TrainJob");
    let patches = train["spec"].as_object_mut().unwrap().remove("runtimePatches").unwrap();
    let labels = "/0/trainingRuntimeSpec/template/spec/replicatedJobs/0/template/spec/template/metadata/labels";
    train["metadata"]["labels"] = patches.pointer(labels).unwrap().clone();
    train
}

#[test]
fn labels_on_the_job_itself_reach_its_pods_and_it_can_be_applied_again() {
    let lab = Lab::both_nodes();
    let mut train = labelled_on_top();
    // Kueue would rewrite the lab's `1024Mi` so, and Trainer would then refuse the manifest as a change.
    train["spec"]["trainer"]["resourcesPerNode"]["limits"]["memory"] = "1Gi".into();
    submit(&lab, &train);
    let job = await_gang(&lab).1;
    assert_eq!(lab.job_field(job, "TimeLimit"), "01:00:00");
    train["metadata"]["labels"]["colour"] = "red".into();
    submit(&lab, &train);
    assert_eq!(await_gang(&lab).1, job);
}

/// Copies a stock runtime to the test's namespace, with the stand-in for its images.
fn copy_runtime(lab: &Lab, name: &str) -> Value {
    let mut runtime = get(&format!(
        "/apis/trainer.kubeflow.org/v1alpha1/clustertrainingruntimes/{name}"
    ));
    fit_to_the_lab(&mut runtime);
    runtime["kind"] = "TrainingRuntime".into();
    runtime["metadata"] = json!({ "name": name });
    submit(lab, &runtime);
    json!({ "kind": "TrainingRuntime", "name": name })
}

#[test]
fn deepspeeds_launcher_has_a_place_in_its_workers_job() {
    let lab = Lab::both_nodes();
    let mut train = recipe("A TrainJob");
    train["spec"]["runtimeRef"] = copy_runtime(&lab, "deepspeed-distributed");
    train["spec"]["trainer"]["command"] = json!(["app"]);
    let patches = "/spec/runtimePatches/0/trainingRuntimeSpec/template/spec/replicatedJobs";
    let patches = train.pointer_mut(patches).unwrap().as_array_mut().unwrap();
    patches.push(json!({ "name": "launcher", "template": patches[0]["template"] }));
    // Trainer refuses a job until it has seen its runtime.
    eventually("the job is accepted", || lab.try_apply(&train));

    let mut members = await_members(&lab, 2);
    let launcher = members[0].clone();
    members.sort_by_key(|member| member.rank.clone());
    let job = assert_gang(&members, &[("0/2", 4), ("1/2", 4)]);
    launcher.finish(&lab);
    await_condition(&lab, "trainjob/train", "Complete");
    assert_eq!(final_state(job), "COMPLETED");
}
