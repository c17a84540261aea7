//! Each row of the table in `decide.rs`.

use common::Epoch;
use common::api::StopReason;
use common::api::protocol::Report;
use common::budget::Budget;
use common::k8s::{Pod, PodState};
use common::slurm::JobState;

use super::*;

const COMPLETING: Row = Row::Completing { ended: 0, seen: 0 };

fn running() -> Pod {
    let mut pod = Pod {
        node: Some("node1".into()),
        grace_seconds: 20,
        ..Pod::default()
    };
    (pod.annotations.job, pod.annotations.granted) = (Some(7), true);
    pod
}

fn marked(reason: StopReason) -> Pod {
    let mut pod = running();
    pod.annotations.stopped = Some(reason.to_string());
    pod
}

fn row(row: Row, reason: StopReason, has_agent: bool) -> Evidence<'static> {
    Evidence::Queue {
        row,
        why: Some(Stop::ended(reason, 7)),
        has_agent,
    }
}

fn at<const N: usize>(pod: &Pod, evidence: &Evidence<'_>, times: [Epoch; N]) -> [String; N] {
    times.map(|now| match decide(pod, evidence, Budget::default(), now) {
        Decision::Take(Action {
            method: Method::Delete,
            grace: Some(grace),
            ..
        }) => format!("Delete in {grace}"),
        Decision::Take(action) => format!("{:?}", action.method),
        other => format!("{other:?}"),
    })
}

#[test]
fn a_shims_report_marks_the_pod_and_the_next_one_ends_it() {
    let (stopping, ending) = (Report::Stopping { job: 7 }, Report::Ending { job: 7, reason: None });
    let both = |pod: Pod| [&stopping, &ending].map(|report| at(&pod, &Evidence::Report(report), [25]).concat());
    assert_eq!(both(running()), ["MarkOnly", "Deadline"]);
    assert_eq!(both(marked(StopReason::Ended)), ["Nothing", "Deadline"]);
    assert_eq!(
        both(Pod {
            life: PodState::Ending,
            ..running()
        }),
        ["MarkOnly", "Nothing"]
    );
    assert_eq!(
        both(Pod {
            life: PodState::Finished,
            ..running()
        }),
        ["Nothing"; 2]
    );
    assert_eq!(
        both(Pod {
            has_stop_deadline: true,
            ..marked(StopReason::Ended)
        }),
        ["Nothing"; 2]
    );
    assert_eq!(
        both(Pod {
            restarts_always: true,
            ..running()
        }),
        ["Delete"; 2]
    );
}

#[test]
fn a_shim_cannot_name_a_reason_that_would_leave_its_pod_running() {
    let report = Report::Ending {
        job: 9,
        reason: Some("Refused".into()),
    };
    let decision = decide(&running(), &Evidence::Report(&report), Budget::default(), 0);
    assert!(matches!(decision, Decision::Take(action) if action.why == Stop::ended(StopReason::Ended, 7)));
}

#[test]
fn after_a_lost_agent_the_app_has_what_is_left_of_its_time() {
    let lost = |pod: &Pod, seconds| at(pod, &Evidence::Report(&Report::AgentLost { job: 7, seconds }), [100]).concat();
    let pod = marked(StopReason::Ended);
    assert_eq!(
        [5, 6, 19].map(|seconds| lost(&pod, seconds)),
        ["Deadline", "Delete in 12", "Delete in 3"]
    );
    assert_eq!(
        lost(
            &Pod {
                grace_seconds: 600,
                ..pod
            },
            1
        ),
        "Delete in 17"
    );
    let mut saving = marked(StopReason::TimeLimit);
    saving.annotations.state = Some(JobState::Running);
    assert_eq!(lost(&saving, 50), "Deadline");
}

#[test]
fn a_deadline_is_set_only_while_the_whole_grace_period_fits() {
    let preempted = row(COMPLETING, StopReason::Preempted, false);
    for grace_seconds in [20, 600] {
        let pod = Pod {
            grace_seconds,
            ..running()
        };
        assert_eq!(
            at(&pod, &preempted, [7, 8, 25]),
            ["Deadline", "Delete in 12", "Delete in 3"]
        );
    }
    assert_eq!(
        at(
            &Pod {
                grace_seconds: 5,
                ..running()
            },
            &preempted,
            [22]
        ),
        ["Deadline"]
    );
    assert_eq!(
        at(&marked(StopReason::Preempted), &preempted, [7, 8, 19, 20]),
        ["Deadline", "Wait", "Wait", "Delete in 3"]
    );
}

#[test]
fn a_stop_is_left_to_the_agent_but_not_until_kill_wait_is_over() {
    let (pod, preempted) = (
        marked(StopReason::Preempted),
        row(COMPLETING, StopReason::Preempted, true),
    );
    assert_eq!(at(&running(), &preempted, [0]), ["MarkOnly"]);
    assert_eq!(at(&pod, &preempted, [23, 24]), ["Wait", "Delete in 3"]);
    assert_eq!(
        at(&pod, &row(Row::Over { seen: 0 }, StopReason::Preempted, true), [1]),
        ["Deadline"]
    );
    assert_eq!(
        at(
            &Pod {
                life: PodState::Ending,
                ..pod
            },
            &preempted,
            [1]
        ),
        ["Deadline"]
    );
}

#[test]
fn a_new_leader_counts_from_the_end_that_is_on_the_pod() {
    let stopping = decide(
        &running(),
        &Evidence::Report(&Report::Stopping { job: 7 }),
        Budget::default(),
        100,
    );
    let Decision::Take(Action { ended_at, .. }) = stopping else {
        panic!("{stopping:?}")
    };
    let mut pod = marked(StopReason::Ended);
    pod.annotations.ended_at = ended_at;
    let first_look = row(Row::Completing { ended: 120, seen: 120 }, StopReason::Ended, true);
    assert_eq!(at(&pod, &first_look, [123, 124]), ["Wait", "Delete in 3"]);
}

#[test]
fn a_pod_that_may_have_ended_its_own_job_is_given_time_to_say_so() {
    let pod = Pod {
        shim_runs: true,
        ..running()
    };
    let cancelled = |state| row(state, StopReason::Cancelled, false);
    assert_eq!(at(&pod, &cancelled(COMPLETING), [13, 14]), ["Wait", "Delete in 6"]);
    assert_eq!(
        at(&pod, &cancelled(Row::Over { seen: 0 }), [119, 120]),
        ["Nothing", "Deadline"]
    );
    let uncapped = Pod {
        grace_seconds: 600,
        ..pod
    };
    let decision = decide(&uncapped, &cancelled(COMPLETING), Budget { kill_wait: 20 }, 4);
    assert!(matches!(decision, Decision::Take(action) if action.grace == Some(6)));
}

#[test]
fn an_early_stop_gives_the_grace_period_that_was_asked_for() {
    let near = |state, has_agent| row(state, StopReason::TimeLimit, has_agent);
    let long = || Pod {
        grace_seconds: 600,
        ..running()
    };
    assert_eq!(at(&long(), &near(Row::MayRun, true), [0]), ["MarkOnly"]);
    assert_eq!(at(&long(), &near(Row::MayRun, false), [0]), ["Deadline"]);
    assert_eq!(
        at(
            &Pod {
                restarts_always: true,
                ..long()
            },
            &near(Row::MayRun, true),
            [0]
        ),
        ["Delete in 600"]
    );
    for state in [Row::MayRun, Row::Stale] {
        assert_eq!(at(&marked(StopReason::TimeLimit), &near(state, true), [500]), ["Wait"]);
    }
    assert_eq!(
        at(&marked(StopReason::IdleTimeout), &near(Row::MayRun, true), [0]),
        ["Deadline"]
    );
}

#[test]
fn an_agent_keeps_its_time_when_slurm_can_no_longer_be_asked() {
    let mut pod = marked(StopReason::Cancelled);
    pod.annotations.ended_at = Some(0);
    let unasked = |has_agent| at(&pod, &row(Row::MayRun, StopReason::Cancelled, has_agent), [23, 24]);
    assert_eq!(unasked(true), ["Wait", "Delete in 3"]);
    assert_eq!(unasked(false), ["Deadline"; 2]);
}
