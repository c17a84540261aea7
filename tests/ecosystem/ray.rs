//! KubeRay.

use serde_json::json;
use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;
use crate::objects::*;

const TEMPLATES: [&str; 2] = ["/spec/headGroupSpec/template", "/spec/workerGroupSpecs/0/template"];
const WORKERS: &str = "/spec/workerGroupSpecs/0/replicas";

/// The head and then the workers, whose names do not tell their ranks.
fn await_cluster(lab: &Lab) -> (Vec<Member>, u32) {
    let mut members = await_members(lab, 3);
    members.sort_by_key(|member| member.rank.clone());
    let job = assert_gang(&members, &[("0/3", 0), ("1/3", 4), ("2/3", 4)]);
    (members, job)
}

#[test]
fn a_cluster_outlives_a_deleted_worker_a_resize_and_scancel() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("Ray"));
    let (members, job) = await_cluster(&lab);
    await_status(&lab, "raycluster/ray", "state", "ready");

    members[1].pod.delete();
    assert_eq!(await_cluster(&lab).1, job);
    set(&lab, "raycluster/ray", WORKERS, 1);
    assert_eq!(jobs(&await_members(&lab, 2)), [job].into());
    set(&lab, "raycluster/ray", WORKERS, 2);
    assert_eq!(await_cluster(&lab).1, job);

    scancel(job);
    assert_ne!(await_cluster(&lab).1, job);
    lab.kubectl("delete raycluster ray");
    await_members(&lab, 0);
}

#[test]
fn a_worker_that_is_added_gets_a_job_of_its_own() {
    let lab = Lab::both_nodes();
    let mut cluster = recipe("Ray");
    *cluster.pointer_mut(WORKERS).unwrap() = 1.into();
    submit(&lab, &cluster);
    let job = await_members(&lab, 2)[0].job;
    set(&lab, "raycluster/ray", WORKERS, 2);
    let members = await_members(&lab, 3);
    assert_eq!(members.iter().filter(|member| member.job == job).count(), 2);
}

#[test]
fn a_queued_cluster_that_loses_a_worker_starts_with_the_rest() {
    let lab = Lab::both_nodes();
    lab.occupy("node2", 1);
    submit(&lab, &recipe("Ray"));
    await_queued(&lab);
    set(&lab, "raycluster/ray", WORKERS, 1);
    let mut members = await_members(&lab, 2);
    members.sort_by_key(|member| member.rank.clone());
    assert_gang(&members, &[("0/2", 0), ("1/2", 4)]);
}

#[test]
fn a_ray_job_that_succeeds_is_completed_in_sacct() {
    let lab = Lab::both_nodes();
    let spec =
        json!({ "entrypoint": "app", "shutdownAfterJobFinishes": true, "rayClusterSpec": recipe("Ray")["spec"] });
    submit(
        &lab,
        &json!({ "apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": { "name": "ray" }, "spec": spec }),
    );
    let (members, job) = await_cluster(&lab);
    await_status(&lab, "rayjob/ray", "jobStatus", "RUNNING");
    members[0].finish(&lab);
    await_status(&lab, "rayjob/ray", "jobDeploymentStatus", "Complete");
    assert_eq!(final_state(job), "COMPLETED");
}

#[test]
fn labels_on_the_cluster_itself_reach_its_pods() {
    let lab = Lab::both_nodes();
    submit(&lab, &with_labels_on_top(recipe("Ray"), &TEMPLATES));
    assert_eq!(lab.job_field(await_cluster(&lab).1, "TimeLimit"), "04:00:00");
}

#[test]
fn a_bad_time_and_too_few_nodes_are_told_at_apply() {
    let lab = Lab::shared();
    let mut cluster = recipe("Ray");
    assert_bad_time_is_refused(&lab, cluster.clone(), &TEMPLATES);
    *cluster.pointer_mut(WORKERS).unwrap() = 3.into();
    assert_too_few_nodes_are_told(&lab, &cluster);
}
