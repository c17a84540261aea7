//! The MPI operator.

use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;
use crate::objects::*;

/// The launcher, and then the workers.
fn await_gang(lab: &Lab) -> (Vec<Member>, u32) {
    let members = await_members(lab, 3);
    let job = assert_gang(&members, &[("2/3", 0), ("0/3", 2), ("1/3", 2)]);
    (members, job)
}

#[test]
fn a_job_that_succeeds_is_completed_in_sacct() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("An MPIJob"));
    let (members, job) = await_gang(&lab);
    members[0].finish(&lab);
    await_condition(&lab, "mpijob/solve", "Succeeded");
    assert_eq!(final_state(job), "COMPLETED");
}

#[test]
fn a_job_starts_again_after_scancel() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("An MPIJob"));
    scancel(await_gang(&lab).1);
    await_gang(&lab).0[0].finish(&lab);
    await_condition(&lab, "mpijob/solve", "Succeeded");
}

#[test]
fn a_job_that_may_not_start_again_fails_on_scancel() {
    let lab = Lab::both_nodes();
    let mut job = recipe("An MPIJob");
    job["spec"]["runPolicy"]["backoffLimit"] = 0.into();
    job["spec"]["launcherCreationPolicy"] = "WaitForWorkersReady".into();
    submit(&lab, &job);
    jobs(&await_members(&lab, 3)).into_iter().for_each(scancel);
    await_condition(&lab, "mpijob/solve", "Failed");
    await_members(&lab, 0);
}

#[test]
fn a_deleted_worker_is_replaced_in_the_same_job() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("An MPIJob"));
    let (members, job) = await_gang(&lab);
    members[2].pod.delete();
    assert_eq!(await_gang(&lab).1, job);
}

#[test]
fn a_worker_that_is_added_gets_a_job_of_its_own_and_replacements_go_on() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("An MPIJob"));
    let (members, job) = await_gang(&lab);
    set(&lab, "mpijob/solve", "/spec/mpiReplicaSpecs/Worker/replicas", 3);
    assert_ne!(await_members(&lab, 4)[3].job, job);
    members[1].pod.delete();
    assert_eq!(await_members(&lab, 4)[1].job, job);
}

#[test]
fn a_worker_with_a_job_of_its_own_is_made_anew_after_scancel() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("An MPIJob"));
    await_gang(&lab);
    set(&lab, "mpijob/solve", "/spec/mpiReplicaSpecs/Worker/replicas", 3);
    let first = await_members(&lab, 4)[3].job;
    scancel(first);
    assert_ne!(await_members(&lab, 4)[3].job, first);
}

#[test]
fn a_job_fails_if_slurm_refuses_the_workers_that_its_launcher_waits_for() {
    let lab = Lab::both_nodes();
    let mut job = recipe("An MPIJob");
    job["spec"]["launcherCreationPolicy"] = "WaitForWorkersReady".into();
    job["metadata"]["labels"]["k8s-slurm-injector/account"] = "typo".into();
    submit(&lab, &job);
    await_condition(&lab, "mpijob/solve", "Failed");
    assert!(run(&format!("kubectl slurm -n {} why solve-worker-0", lab.namespace)).contains("Invalid account"));
}
