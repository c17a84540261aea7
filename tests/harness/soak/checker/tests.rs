//! Each check can fail, and each excuse needs its own fault.

use serde_json::json;

use super::super::evidence::Records;
use super::super::faults::Part;
use super::super::workloads::Shape;
use super::super::{LONG_RUN, Report};
use super::*;

const STARTED: &str = "app uid 110 node2 7 3\nbatch 8\n";

/// A pod on the node without the agent, whose job ran from 105 to 120.
fn evidence(state: &str, records: &str) -> Evidence {
    let life = Life {
        name: "pod".into(),
        uid: "uid".into(),
        title: "pod".into(),
        user: "k8s".into(),
        gpus: 1,
        created_at: 100,
        deleted_at: 125,
        ..Life::new(Shape::PlacedBySlurm, Fate::Finish)
    };
    Evidence {
        lives: vec![life],
        records: Records::parse(records),
        jobs: Vec::from_iter(AccountedJob::parse(&format!(
            "7|k8s|{state}|105|120|node2|pod.k8s-a.uid"
        ))),
        ..Evidence::default()
    }
}

fn finished() -> Evidence {
    evidence("COMPLETED", &format!("{STARTED}alive uid 119\ndone uid"))
}

fn cancelled(records: &str) -> Evidence {
    let mut evidence = evidence("CANCELLED by 0", &format!("{STARTED}{records}"));
    (evidence.lives[0].fate, evidence.lives[0].stopped_at) = (Fate::Cancel, Some(120));
    evidence
}

fn during(fault: Fault, from: u64, to: u64, mut evidence: Evidence) -> Evidence {
    evidence.faults.push(LoggedFault { fault, from, to });
    evidence
}

fn beside_agent(mut evidence: Evidence) -> Evidence {
    evidence.jobs[0].nodes = AGENT_NODE.into();
    evidence.records.starts[0].node = AGENT_NODE.into();
    evidence
        .records
        .overlaps
        .iter_mut()
        .for_each(|overlap| overlap.node = AGENT_NODE.into());
    evidence
}

fn broken(evidence: &Evidence) -> Vec<Rule> {
    check(evidence)
        .violations
        .iter()
        .map(|violation| violation.rule)
        .collect()
}

#[track_caller]
fn assert_breaks(promise: u8, change: impl FnOnce(&mut Evidence)) {
    let mut evidence = finished();
    change(&mut evidence);
    assert_eq!(broken(&evidence), [Rule::Promise(promise)]);
}

#[test]
fn right_ends_are_counted_and_need_no_excuse() {
    let down = during(Fault::NodeDown(PLAIN_NODE), 119, 150, evidence("NODE_FAIL", STARTED));
    for (evidence, end) in [
        (finished(), End::Finished),
        (cancelled("alive uid 150"), End::Cancelled),
        (evidence("PREEMPTED", ""), End::Preempted),
        (down, End::NodeDown),
    ] {
        let verdict = check(&evidence);
        assert!(
            verdict.violations.is_empty() && verdict.excuses.is_empty(),
            "{verdict:?}"
        );
        assert_eq!(verdict.ends, [(end, 1)].into());
    }
}

#[test]
fn work_needs_the_right_job_node_time_and_gpus() {
    assert_breaks(1, |evidence| evidence.jobs.clear());
    assert_breaks(1, |evidence| evidence.jobs[0].id = "9".into());
    assert_breaks(1, |evidence| evidence.jobs[0].nodes = AGENT_NODE.into());
    assert_breaks(1, |evidence| evidence.jobs[0].start = 111);
    for gpus in ["all", "void", "none", "2,3"] {
        assert_breaks(1, |evidence| evidence.records.starts[0].gpus = gpus.into());
    }
}

#[test]
fn a_second_job_counts_only_if_it_ran() {
    assert!(AccountedJob::parse("9|k8s|CANCELLED by 0|106|106|None assigned|pod.k8s-a.uid").is_none());
    assert_breaks(2, |evidence| evidence.jobs.push(evidence.jobs[0].clone()));
}

#[test]
fn a_job_may_not_stay_end_late_or_outlast_its_lease() {
    assert_breaks(3, |evidence| evidence.jobs[0].end = None);
    assert_breaks(3, |evidence| evidence.jobs[0].end = Some(126 + RELEASE_TIMEOUT));
    assert_breaks(3, |evidence| {
        (evidence.lives[0].fate, evidence.lives[0].stopped_at) = (Fate::Orphan, Some(119));
        evidence.jobs[0].end = Some(150);
    });
    assert_breaks(3, |evidence| {
        evidence.leaked.push(crate::Job {
            id: 9,
            state: "PENDING".into(),
            user: "k8s".into(),
            nodes: String::new(),
            name: "pod".into(),
            comment: "test/pod".into(),
        });
    });
}

#[test]
fn an_app_may_not_outlast_its_job_or_share_a_gpu() {
    assert_breaks(4, |evidence| _ = evidence.records.last_alive.insert("uid".into(), 121));
    for records in [
        "alive uid 151",
        "overlap batch-8 121 node2 3 uid",
        "overlap batch-8 121 node2 3 uid\nbrief batch-8 3",
        "overlap uid 110 node2 3 batch-8",
    ] {
        assert_eq!(broken(&cancelled(records)), [Rule::Promise(4)], "{records}");
    }
}

#[test]
fn an_overlap_is_excused_only_by_a_fault_of_its_kind_node_and_time() {
    let overlap = || cancelled("overlap batch-8 151 node2 3 uid");
    let dead_kubelet = |node| Fault::LongOutage(Part::Kubelet(node));
    let verdict = check(&during(dead_kubelet(PLAIN_NODE), 121, 160, overlap()));
    assert_eq!((verdict.violations.len(), verdict.excuses.len()), (0, 1));
    for evidence in [
        during(dead_kubelet(AGENT_NODE), 121, 160, overlap()),
        during(dead_kubelet(PLAIN_NODE), 80, 119, overlap()),
        during(dead_kubelet(PLAIN_NODE), 151, 190, overlap()),
        during(Fault::LongOutage(Part::Webhook), 121, 160, overlap()),
        during(dead_kubelet(AGENT_NODE), 121, 160, beside_agent(overlap())),
        during(Fault::AgentRemoved, 121, 160, beside_agent(overlap())),
    ] {
        assert_eq!(broken(&evidence), [Rule::Promise(4)], "{:?}", evidence.faults);
    }
}

#[test]
fn a_node_set_down_beside_the_agent_may_overlap_for_half_a_second() {
    let down = |brief: &str| {
        let evidence = evidence(
            "NODE_FAIL",
            &format!("{STARTED}overlap batch-8 121 node1 3 uid\n{brief}"),
        );
        during(Fault::NodeDown(AGENT_NODE), 120, 120, beside_agent(evidence))
    };
    let verdict = check(&down("brief batch-8 3"));
    assert_eq!((verdict.violations.len(), verdict.allowed_overlaps.len()), (0, 1));
    assert_eq!(broken(&down("")), [Rule::Promise(4)]);
}

#[test]
fn a_pod_that_ends_for_no_cause_or_never_is_not_excused_by_an_outage() {
    let outage = |evidence| during(Fault::LongOutage(Part::Sshd), 100, 140, evidence);
    assert_eq!(broken(&outage(evidence("CANCELLED", STARTED))), [Rule::Promise(5)]);
    assert_eq!(broken(&outage(evidence("NODE_FAIL", STARTED))), [Rule::Promise(5)]);
    assert_eq!(broken(&outage(evidence("CANCELLED", ""))), [Rule::Progress]);
    let mut stuck = cancelled("");
    stuck.lives[0].stuck = true;
    assert_eq!(broken(&outage(stuck)), [Rule::Progress]);
}

/// Its job was suspended from 112 to 135, and ended at 140.
fn suspended(meanwhile: Meanwhile, records: &str) -> Evidence {
    let mut evidence = evidence("CANCELLED", &format!("{STARTED}{records}"));
    evidence.jobs[0].end = Some(140);
    evidence.suspensions.push(LoggedSuspension {
        job: "7".into(),
        from: 112,
        to: 135,
        meanwhile,
    });
    evidence
}

#[test]
fn beside_the_agent_a_suspended_app_stands_still_and_then_finishes() {
    let held = |meanwhile, records| beside_agent(suspended(meanwhile, records));
    let verdict = check(&held(Meanwhile::Nothing, "alive uid 118\nalive uid 135\ndone uid"));
    assert_eq!((verdict.violations.len(), verdict.freezes), (0, 1));
    let works_on = "alive uid 119\ndone uid";
    assert_eq!(broken(&held(Meanwhile::AgentKilled, works_on)), [Rule::Promise(4)]);
    assert_eq!(broken(&held(Meanwhile::AgentRemoved, works_on)), []);
    assert_eq!(broken(&held(Meanwhile::AgentRemoved, "")), [Rule::Promise(5)]);
}

#[test]
fn an_app_may_finish_before_it_is_frozen_though_sacct_dates_its_jobs_end_earlier() {
    let finishes = |at: u64| {
        let mut evidence = beside_agent(suspended(Meanwhile::Nothing, &format!("alive uid {at}\ndone uid")));
        (evidence.jobs[0].state, evidence.jobs[0].end) = ("COMPLETED".into(), Some(112));
        broken(&evidence)
    };
    assert_eq!(finishes(113), []);
    assert_eq!(finishes(125), [Rule::Promise(4)]);
    assert_eq!(finishes(136), [Rule::Promise(4)]);
}

#[test]
fn without_the_agent_a_suspended_pod_is_stopped() {
    let verdict = check(&suspended(Meanwhile::Nothing, "alive uid 124"));
    assert_eq!(
        (verdict.violations.len(), verdict.ends),
        (0, [(End::Suspended, 1)].into())
    );
    assert_eq!(
        broken(&suspended(Meanwhile::Nothing, "alive uid 125")),
        [Rule::Promise(4)]
    );
}

fn cut_off(node: &'static str, time: u64) -> Evidence {
    let mut evidence = evidence("FAILED", "");
    let end = json!({ "reason": "StartError", "message": "context canceled", "finishedAt": "1970-01-01T00:01:51Z" });
    let status = json!({ "initContainerStatuses": [{ "state": { "terminated": end } }] });
    evidence.lives[0].seen = json!({ "node": PLAIN_NODE, "status": status });
    during(Fault::ShortOutage(Part::Kubelet(node)), time, time + 5, evidence)
}

#[test]
fn a_start_that_was_cut_off_is_excused_only_by_the_death_of_its_own_kubelet() {
    assert_eq!(check(&cut_off(PLAIN_NODE, 110)).excuses.len(), 1);
    assert_eq!(broken(&cut_off(AGENT_NODE, 110)), [Rule::Progress]);
    assert_eq!(broken(&cut_off(PLAIN_NODE, 102)), [Rule::Progress]);
}

#[test]
fn a_tenant_gets_no_edit_no_secret_and_no_other_account() {
    assert_breaks(6, |evidence| evidence.lives[0].edit_accepted = true);
    assert_breaks(6, |evidence| evidence.secrets = 1);
    assert_breaks(6, |evidence| evidence.lives[0].user = "bob".into());
}

/// One excused pod, among so many that finished.
fn failures(others: usize, deck: Vec<Fault>) -> Vec<String> {
    let mut evidence = cut_off(PLAIN_NODE, 110);
    evidence.records = Records::parse("app other 110 node2 7 3\nbatch 8\ndone uid-done");
    evidence.lives.extend((0..others).map(|n| Life {
        uid: "uid-done".into(),
        title: n.to_string(),
        ..Life::new(Shape::PlacedBySlurm, Fate::Finish)
    }));
    Report::new(evidence, deck, vec![[("replica".to_owned(), 100)].into(); 2]).failures()
}

#[test]
fn a_run_fails_with_over_one_percent_excused_with_a_fault_missing_or_with_nothing_done() {
    assert_eq!(failures(99, vec![Fault::RateLimit]), [""; 0]);
    assert_eq!(failures(98, Vec::new()), ["more than 1 % of the pods were excused"]);
    assert_eq!(
        failures(LONG_RUN, vec![Fault::RateLimit]),
        ["the run ended before any rate limit"]
    );
    let unlimited = Report::new(during(Fault::RateLimit, 100, 120, finished()), Vec::new(), Vec::new());
    assert_eq!(unlimited.failures()[0], "the rate limit held no call back");
    let unfrozen = during(Fault::Suspension(Meanwhile::Nothing), 100, 120, finished());
    let unfrozen = Report::new(unfrozen, Vec::new(), Vec::new());
    assert_eq!(unfrozen.failures()[0], "no app went on after a suspension");
    let empty = Report::new(Evidence::default(), Vec::new(), Vec::new()).failures();
    assert!(empty[0].contains("proves nothing"), "{empty:?}");
}
