//! JobSet.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;
use crate::objects::*;

const TEMPLATE: &str = "/spec/replicatedJobs/0/template/spec/template";

fn await_gang(lab: &Lab) -> (Vec<Member>, u32) {
    let members = await_members(lab, 2);
    let job = assert_gang(&members, &[("0/2", 2), ("1/2", 2)]);
    (members, job)
}

#[test]
fn it_starts_again_after_scancel_and_after_a_member_is_deleted_and_then_completes() {
    let lab = Lab::both_nodes();
    submit(&lab, &recipe("A JobSet"));
    scancel(await_gang(&lab).1);
    let (members, second) = await_gang(&lab);
    members[1].pod.delete();
    let (members, third) = await_gang(&lab);
    assert_ne!(second, third);

    members.iter().for_each(|member| member.finish(&lab));
    await_condition(&lab, "jobset/train", "Completed");
    assert_eq!(final_state(third), "COMPLETED");
}

#[test]
fn jobs_that_wait_for_one_server_to_be_ready_and_to_complete_are_two_gangs() {
    let lab = Lab::both_nodes();
    let mut set = recipe("A JobSet");
    let job = |name: &str, after: Option<&str>| -> Value {
        let mut job = set["spec"]["replicatedJobs"][0].clone();
        job["name"] = name.into();
        job["template"]["spec"]["completions"] = 1.into();
        job["template"]["spec"]["parallelism"] = 1.into();
        if let Some(status) = after {
            job["dependsOn"] = json!([{ "name": "server", "status": status }]);
        }
        job
    };
    let jobs = [
        job("server", None),
        job("client", Some("Ready")),
        job("report", Some("Complete")),
    ];
    set["spec"]["replicatedJobs"] = json!(jobs);
    submit(&lab, &set);

    await_members(&lab, 2).iter().for_each(|member| member.finish(&lab));
    await_status(&lab, "job/train-server-0", "succeeded", "1");
    await_status(&lab, "job/train-client-0", "succeeded", "1");
    await_members(&lab, 1)[0].finish(&lab);
    await_condition(&lab, "jobset/train", "Completed");
}

#[test]
fn labels_on_the_set_itself_reach_its_pods() {
    let lab = Lab::both_nodes();
    submit(&lab, &with_labels_on_top(recipe("A JobSet"), &[TEMPLATE]));
    assert_eq!(lab.job_field(await_gang(&lab).1, "TimeLimit"), "01:00:00");
}

#[test]
fn a_bad_time_and_too_few_nodes_are_told_at_apply() {
    let lab = Lab::shared();
    let mut set = recipe("A JobSet");
    assert_bad_time_is_refused(&lab, set.clone(), &[TEMPLATE]);
    set["spec"]["replicatedJobs"][0]["replicas"] = 2.into();
    assert_too_few_nodes_are_told(&lab, &set);
}
