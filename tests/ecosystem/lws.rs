//! LeaderWorkerSet.

use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;
use crate::objects::*;

const HEADING: &str = "vLLM as a LeaderWorkerSet";
const LEADER: &str = "/spec/leaderWorkerTemplate/leaderTemplate";
const WORKER: &str = "/spec/leaderWorkerTemplate/workerTemplate";

/// The members, and each group's job.
fn await_groups(lab: &Lab, groups: usize) -> (Vec<Member>, Vec<u32>) {
    let members = await_members(lab, 2 * groups);
    let job = |group| assert_gang(group, &[("0/2", 2), ("1/2", 2)]);
    let jobs = members.chunks(2).map(job).collect();
    (members, jobs)
}

#[test]
fn each_group_is_a_gang_that_comes_back_alone() {
    let lab = Lab::both_nodes();
    submit(&lab, &whole_recipe(HEADING));
    let (_, first) = await_groups(&lab, 2);
    assert_ne!(first[0], first[1]);
    await_condition(&lab, "lws/big-llm", "Available");

    scancel(first[0]);
    let (members, second) = await_groups(&lab, 2);
    assert_eq!(second[1], first[1]);

    // The controller then makes the whole group anew, the leader first.
    let (leader, worker) = (&members[2].pod, &members[3].pod);
    worker.delete();
    until(
        "the leader is replaced",
        || leader.field("/metadata/uid"),
        |uid| *uid != leader.uid,
    );
    assert_eq!(await_groups(&lab, 2).1[0], second[0]);

    set(&lab, "lws/big-llm", "/spec/replicas", 1);
    assert_eq!(await_groups(&lab, 1).1, [second[0]]);
    set(&lab, "lws/big-llm", "/spec/replicas", 2);
    assert_eq!(await_groups(&lab, 2).1[0], second[0]);
    lab.kubectl("delete lws big-llm");
    await_members(&lab, 0);
}

#[test]
fn with_the_leader_outside_the_gang_the_first_worker_is_rank_0() {
    let lab = Lab::both_nodes();
    let mut set = recipe(HEADING);
    set["spec"]["replicas"] = 1.into();
    set["spec"]["leaderWorkerTemplate"]["size"] = 3.into();
    let leader = set.pointer_mut(LEADER).unwrap();
    leader["metadata"].take();
    leader["spec"]["containers"][0]["resources"].take();
    set.pointer_mut(WORKER).unwrap()["metadata"]["labels"][format!("{NAME}/gang-size")] = "2".into();
    submit(&lab, &set);
    assert_gang(&await_members(&lab, 2), &[("0/2", 2), ("1/2", 2)]);
}

#[test]
fn labels_on_the_set_itself_reach_its_pods() {
    let lab = Lab::both_nodes();
    submit(&lab, &with_labels_on_top(recipe(HEADING), &[LEADER, WORKER]));
    let (_, jobs) = await_groups(&lab, 2);
    assert_ne!(jobs[0], jobs[1]);
}

#[test]
fn a_bad_time_and_too_few_nodes_are_told_at_apply() {
    let lab = Lab::shared();
    let mut set = recipe(HEADING);
    assert_bad_time_is_refused(&lab, set.clone(), &[LEADER, WORKER]);
    set["spec"]["leaderWorkerTemplate"]["size"] = 3.into();
    assert_too_few_nodes_are_told(&lab, &set);
}
