//! The plan and the reaper in the corners that the lab cannot hold still.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use common::Epoch;
use common::api::keys::node::AGENT;
use common::api::request::{CappedGrace, Gang, Mode};
use common::api::{Reason, ReasonCode};
use common::budget::Budget;
use common::k8s::{Annotations, Node, Pod, PodState};
use common::slurm::{ClusterInfo, Config, Job, JobName};

use super::flags::OnSuspend;
use super::inputs::PlanInputs;
use super::plan::plan;
use super::poll::{shortest_pause, steady_period};
use super::queue::Queue;
use super::reaper::orphans;
use super::step::Step;
use common::k8s::Items;
use runtime::k8s::NodeMap;

fn job(id: u32, state: &str) -> Job {
    Job {
        id,
        name: JobName::new("a", "site", "uid"),
        renamed: false,
        user: "k8s".into(),
        state: state.into(),
        reason: None,
        nodes: "node[1-2]".into(),
        start: None,
        end: None,
        preempted: false,
        is_held: false,
        restarts: 0,
        limit: None,
        partition: None,
    }
}

fn bound() -> Pod {
    Pod {
        name: "a".into(),
        uid: "uid".into(),
        node: Some("node1".into()),
        ..Pod::default()
    }
}

fn granted() -> Pod {
    Pod {
        annotations: Annotations {
            job: Some(7),
            granted: true,
            end: Some(1000),
            ..Annotations::default()
        },
        ..bound()
    }
}

fn member(rank: u32, ip: Option<&str>) -> Pod {
    let mut pod = Pod {
        name: format!("m{rank}"),
        node: Some(format!("node{}", rank + 1)),
        ip: ip.map(Into::into),
        ..bound()
    };
    (pod.request.mode, pod.request.gang) = (
        Mode::Slurm,
        Some(Gang {
            name: "g".into(),
            size: 2,
        }),
    );
    pod.annotations = Annotations {
        gang_id: Some("uid".into()),
        rank: Some(rank),
        pinned_at: Some(0),
        ..Annotations::default()
    };
    pod
}

/// The queue as it was first seen at time 0.
fn queue(jobs: Result<&[Job], &str>) -> Queue {
    Queue::default().next([("k8s".into(), jobs.map(<[Job]>::to_vec).map_err(Into::into))], 0)
}

fn planned(pods: &[Pod], jobs: Result<&[Job], &str>, now: Epoch) -> Vec<Step> {
    let config = Config {
        kill_wait_seconds: 30,
        ..Config::default()
    };
    planned_with(Some(&config), pods, jobs, now)
}

/// A leader that has not read the configuration has not read Slurm's nodes either.
fn planned_with(config: Option<&Config>, pods: &[Pod], jobs: Result<&[Job], &str>, now: Epoch) -> Vec<Step> {
    let listed = ["node1", "node2"].map(|n| format!("NodeName={n} CPUTot=1 RealMemory=1 State=IDLE\n"));
    let info = config.map_or_else(ClusterInfo::default, |_| ClusterInfo::parse(&listed.concat(), ""));
    let nodes: Items<Node> = ["node1", "node2"]
        .map(|name| {
            (
                name.into(),
                Arc::new(Node {
                    name: name.into(),
                    labels: (name == "node1")
                        .then(|| (AGENT.into(), "true".into()))
                        .into_iter()
                        .collect(),
                    ..Node::default()
                }),
            )
        })
        .into();
    let inputs = PlanInputs {
        now,
        pods: &pods.iter().cloned().map(Arc::new).collect::<Vec<_>>(),
        queue: &queue(jobs),
        users: &[(String::new(), Ok("k8s".into()))].into(),
        nodes: &NodeMap::new(&nodes, &info),
        on_suspend: OnSuspend::Freeze,
        placement_seconds: 60,
        info: &info,
        config,
        without_room: &[].into(),
        used: &Default::default(),
    };
    plan(&inputs).steps
}

/// The steps that change a pod's fate, in words.
fn steps(pods: &[Pod], jobs: Result<&[Job], &str>, now: Epoch) -> Vec<String> {
    let words = |step| match step {
        Step::Grant(grant) => Some(format!(
            "grant {} job {} {}",
            grant.pod.name, grant.job.id, grant.master
        )),
        Step::Stop(pod, stop) => Some(format!("stop {} {}", pod.name, stop.why.reason)),
        _ => None,
    };
    planned(pods, jobs, now)
        .into_iter()
        .filter_map(words)
        .map(|words| words.trim().to_owned())
        .collect()
}

#[test]
fn a_leader_that_has_yet_to_read_the_configuration_stops_no_pod_for_its_time() {
    let pods = [Pod {
        grace_seconds: 5,
        ..granted()
    }];
    let near_its_end = Job {
        start: Some(0),
        end: Some(1000),
        ..job(7, "RUNNING")
    };
    for (jobs, now) in [(Ok(slice::from_ref(&near_its_end)), 995), (Err("down"), 1100)] {
        let steps = planned_with(None, &pods, jobs, now);
        assert!(
            !steps
                .iter()
                .any(|step| matches!(step, Step::Stop(..) | Step::WarnAndStop(..))),
            "{steps:?}"
        );
    }
}

#[test]
fn could_not_ask_stops_a_pod_only_past_its_time_limit() {
    assert!(steps(&[granted()], Err("no answer"), 1000).is_empty());
    assert_eq!(steps(&[granted()], Err("no answer"), 1006), ["stop a TimeLimit"]);
    assert_eq!(steps(&[granted()], Ok(&[]), 0), ["stop a Gone"]);
}

#[test]
fn could_not_ask_stops_no_pod_that_an_agent_holds_since_its_job_may_have_been_suspended() {
    let mut pod = granted();
    pod.annotations.agent = Some(true);
    assert_eq!(steps(&[pod], Err("no answer"), 2000), [""; 0]);
}

#[test]
fn a_pod_that_has_just_cancelled_its_own_job_is_not_failed_for_that() {
    let cancelled = [job(7, "COMPLETING")];
    let watched = || Pod {
        shim_runs: true,
        ..granted()
    };
    assert!(steps(&[watched()], Ok(&cancelled), 13).is_empty());
    assert!(
        steps(
            &[Pod {
                life: PodState::Ending,
                ..watched()
            }],
            Ok(&cancelled),
            99
        )
        .is_empty()
    );
    assert_eq!(steps(&[watched()], Ok(&cancelled), 14), ["stop a Ended"]);
    assert_eq!(steps(&[granted()], Ok(&cancelled), 0), ["stop a Ended"]);
    assert_eq!(steps(&[granted()], Ok(&[job(7, "PREEMPTED")]), 0), ["stop a Preempted"]);
}

#[test]
fn a_kubelet_that_is_late_with_its_status_costs_a_finished_pod_nothing() {
    let (unreported, released) = (
        [Pod {
            shim_runs: true,
            ..granted()
        }],
        [job(7, "CANCELLED")],
    );
    assert!(steps(&unreported, Ok(&released), 119).is_empty());
    assert_eq!(steps(&unreported, Ok(&released), 120), ["stop a Cancelled"]);
}

#[test]
fn a_job_in_its_prolog_is_not_granted_yet_and_its_pod_says_so() {
    let in_prolog = Job {
        reason: Some("Prolog".into()),
        ..job(7, "RUNNING")
    };
    let planned = planned(&[bound()], Ok(&[in_prolog]), 0);
    assert!(
        matches!(&planned[..], [Step::Update(_, update)] if update.reason == Some(Reason::new(ReasonCode::Slurm, "Prolog")))
    );
}

#[test]
fn a_requeue_stops_only_a_pod_that_had_its_grant_and_is_named_as_the_cause() {
    let mut started = granted();
    started.annotations.restarts = Some(0);
    let after = |pod: &Pod, state| {
        let requeued = Job {
            restarts: 1,
            ..job(7, state)
        };
        steps(slice::from_ref(pod), Ok(&[requeued]), 0)
    };
    for state in ["COMPLETING", "PENDING", "REQUEUE_HOLD"] {
        assert_eq!(after(&bound(), state), [""; 0], "{state}");
        assert_eq!(after(&started, state), ["stop a Requeued"], "{state}");
    }
    assert_eq!(after(&started, "RUNNING"), ["stop a Requeued"]);
    assert_eq!(after(&bound(), "CANCELLED"), ["stop a Cancelled"]);
    assert_eq!(orphans(&[], &queue(Ok(&[job(7, "REQUEUE_HOLD")]))).len(), 1);
}

#[test]
fn a_second_job_never_stands_in_for_the_first() {
    let jobs = [job(7, "TIMEOUT"), job(8, "RUNNING")];
    assert_eq!(steps(&[bound()], Ok(&jobs), 0), ["stop a TimeLimit"]);
    let orphans = orphans(&[Arc::new(granted())], &queue(Ok(&jobs)));
    assert_eq!(
        orphans
            .iter()
            .map(|orphan| (orphan.job.id, orphan.is_duplicate))
            .collect::<Vec<_>>(),
        [(8, true)]
    );
}

#[test]
fn a_job_on_another_node_is_no_grant() {
    assert_eq!(
        steps(
            &[Pod {
                node: Some("node2".into()),
                ..bound()
            }],
            Ok(&[job(7, "RUNNING")]),
            0
        ),
        ["stop a Unplaceable"]
    );
}

#[test]
fn a_pod_that_is_on_its_way_out_keeps_its_job_until_it_has_finished() {
    let count = |life| orphans(&[Arc::new(Pod { life, ..granted() })], &queue(Ok(&[job(7, "RUNNING")]))).len();
    assert_eq!(
        [PodState::Live, PodState::Ending, PodState::Finished].map(count),
        [0, 0, 1]
    );
}

#[test]
fn a_gang_is_granted_whole_or_stopped_whole() {
    let running = [job(7, "RUNNING")];
    assert!(steps(&[member(0, Some("a")), member(1, None)], Ok(&running), 0).is_empty());
    assert_eq!(
        steps(&[member(0, Some("a")), member(1, Some("b"))], Ok(&running), 0),
        ["grant m0 job 7 a", "grant m1 job 7 a"]
    );
    let unplaced = [
        member(0, Some("a")),
        Pod {
            node: None,
            ..member(1, None)
        },
    ];
    assert_eq!(
        steps(&unplaced, Ok(&running), 60),
        ["stop m0 Unplaceable", "stop m1 Unplaceable"]
    );
}

#[test]
fn a_pod_that_was_bound_while_it_was_being_failed_is_stopped_again() {
    let stopped = || Pod {
        annotations: Annotations {
            stopped: Some("Ended".into()),
            ..Annotations::default()
        },
        ..bound()
    };
    assert_eq!(steps(&[stopped()], Ok(&[]), 0), ["stop a Ended"]);
    assert!(
        steps(
            &[Pod {
                has_stop_deadline: true,
                ..stopped()
            }],
            Ok(&[]),
            0
        )
        .is_empty()
    );
}

#[test]
fn a_wait_for_slurms_first_look_is_not_written_to_the_pod() {
    let is_noted = |reason: Option<&str>, now| {
        let waiting = [Job {
            reason: reason.map(Into::into),
            ..job(7, "PENDING")
        }];
        planned(&[bound()], Ok(&waiting), now)
            .iter()
            .any(|step| matches!(step, Step::Update(..)))
    };
    assert!(!is_noted(None, 4) && !is_noted(Some("Priority"), 4));
    assert!(is_noted(None, 5) && is_noted(Some("Priority"), 5) && is_noted(Some("Resources"), 0));
}

#[test]
fn a_crowd_of_starting_pods_is_looked_after_in_batches_and_a_long_queue_slows_no_start() {
    let millis = |pod: Pod, count| {
        let pod = Arc::new(pod);
        shortest_pause(&vec![pod; count]).as_millis()
    };
    assert_eq!([1, 10, 100].map(|count| millis(bound(), count)), [200, 500, 1000]);
    let queued = Pod {
        annotations: Annotations {
            reason: Some(Reason::new(ReasonCode::Slurm, "Resources")),
            ..Annotations::default()
        },
        ..bound()
    };
    assert_eq!([millis(queued, 100), millis(granted(), 100)], [200, 200]);
}

#[test]
fn a_quiet_queue_is_read_less_often_as_far_as_kill_wait_allows() {
    let seconds =
        |(quiet_for, kill_wait)| steady_period(Duration::from_secs(quiet_for), Budget { kill_wait }).as_secs();
    assert_eq!(
        [(0, 30), (99, 30), (99, 300), (99, 22), (99, 5)].map(seconds),
        [7, 18, 18, 10, 7]
    );
}

#[test]
fn a_new_leader_leaves_a_checkpoint_to_the_agent_whether_or_not_slurm_answers() {
    let mut pod = granted();
    (pod.annotations.stopped, pod.annotations.user) = (Some("TimeLimit".into()), Some("k8s".into()));
    for jobs in [Ok(&[job(7, "RUNNING")][..]), Err("no login host answers")] {
        let steps = planned_with(None, slice::from_ref(&pod), jobs, 0);
        assert!(!steps.iter().any(|step| matches!(step, Step::Stop(..))), "{steps:?}");
    }
}

#[test]
fn a_checkpoint_stays_the_agents_while_its_job_is_suspended_or_in_a_passing_state() {
    let mut pod = granted();
    (pod.annotations.stopped, pod.annotations.user) = (Some("TimeLimit".into()), Some("k8s".into()));
    for state in ["SUSPENDED", "SIGNALING"] {
        assert_eq!(steps(slice::from_ref(&pod), Ok(&[job(7, state)]), 60), [""; 0]);
    }
}

/// What a pod that asked for this grace period is told at each time, by a job that runs from 0 to 1000.
fn notices(asked: u32, has_agent: bool, preempted: bool, times: &[Epoch]) -> Vec<String> {
    let job = Job {
        start: Some(0),
        end: (!preempted).then_some(1000),
        preempted,
        ..job(7, "RUNNING")
    };
    notices_of(&job, asked, has_agent, times)
}

fn notices_of(job: &Job, asked: u32, has_agent: bool, times: &[Epoch]) -> Vec<String> {
    let mut pod = Pod {
        node: Some(if has_agent { "node1" } else { "node2" }.into()),
        grace_seconds: 20,
        ..granted()
    };
    pod.request.grace = (asked != 30).then_some(CappedGrace { asked, cap: 20 });
    let word = |step| match step {
        Step::Warn(_, warning) => Some(warning?.event_reason.to_owned()),
        Step::Stop(_, stop) | Step::WarnAndStop(_, _, stop) => Some(stop.why.reason.to_string()),
        _ => None,
    };
    let at = |now: &Epoch| {
        planned(slice::from_ref(&pod), Ok(slice::from_ref(job)), *now)
            .into_iter()
            .filter_map(word)
            .collect()
    };
    times.iter().map(at).collect()
}

#[test]
fn only_a_pod_that_asked_for_time_and_can_have_it_is_stopped_early() {
    let (near, preempting) = ("SlurmTimeLimitWarning", "SlurmPreemptionWarning");
    assert_eq!(
        notices(50, true, false, &[649, 650, 943, 944]),
        ["", near, near, "TimeLimit"]
    );
    assert_eq!(notices(86_400, true, false, &[249, 499, 500]), ["", near, "TimeLimit"]);
    assert_eq!(notices(50, true, true, &[1]), ["Preempted"]);
    for (asked, has_agent) in [(30, true), (50, false)] {
        assert_eq!(notices(asked, has_agent, false, &[699, 700, 999]), ["", near, near]);
        assert_eq!(notices(asked, has_agent, true, &[1]), [preempting]);
    }
}

#[test]
fn time_spent_suspended_brings_neither_the_warning_nor_the_early_stop_forward() {
    let resumed = Job {
        start: Some(0),
        end: Some(10_000),
        limit: Some("20m".into()),
        ..job(7, "RUNNING")
    };
    assert_eq!(
        notices_of(&resumed, 86_400, true, &[9099, 9399, 9400]),
        ["", "SlurmTimeLimitWarning", "TimeLimit"]
    );
}

#[test]
fn a_gang_stops_when_its_job_has_lost_a_node() {
    let members = [0, 1].map(|rank| {
        let mut pod = member(rank, Some("10.0.0.1"));
        (pod.annotations.job, pod.annotations.granted) = (Some(7), true);
        pod
    });
    let shrunk = Job {
        nodes: "node1".into(),
        ..job(7, "RUNNING")
    };
    assert_eq!(steps(&members, Ok(&[job(7, "RUNNING")]), 1), [""; 0]);
    assert_eq!(
        steps(&members, Ok(&[shrunk]), 1),
        ["stop m0 NodeFailure", "stop m1 NodeFailure"]
    );
}

#[test]
fn only_a_hold_that_we_have_marked_is_released_and_no_other_is_taken_over() {
    // Whether the job is held or released, and whether its pods are left with our mark.
    let outcome = |members: u32, held: bool, pods_reason: ReasonCode, slurms_reason: &str| {
        let pods = Vec::from_iter((0..members).map(|rank| {
            let mut pod = member(rank, None);
            (pod.annotations.job, pod.annotations.held, pod.annotations.reason) =
                (Some(7), held, Some(Reason::new(pods_reason, "")));
            pod
        }));
        let waiting = Job {
            reason: Some(slurms_reason.into()),
            ..job(7, "PENDING")
        };
        let steps = planned(&pods, Ok(&[waiting]), 0);
        let change = steps.iter().find_map(|step| match step {
            Step::Hold(_, held) => Some(*held),
            _ => None,
        });
        (
            change,
            steps
                .iter()
                .any(|step| matches!(step, Step::Update(_, update) if update.held)),
        )
    };
    for members in [1, 2] {
        assert_eq!(outcome(members, false, ReasonCode::Slurm, "JobHeldUser"), (None, false));
        assert_eq!(outcome(members, true, ReasonCode::Slurm, "JobHeldAdmin"), (None, false));
    }
    assert_eq!(outcome(1, false, ReasonCode::Slurm, "Resources"), (None, true));
    assert_eq!(outcome(1, true, ReasonCode::Slurm, "Resources"), (Some(true), true));
    assert_eq!(outcome(2, true, ReasonCode::Slurm, "JobHeldUser"), (Some(false), true));
    assert_eq!(outcome(2, true, ReasonCode::Slurm, "Resources"), (None, false));
    for of_the_last_release in [ReasonCode::GangIncomplete, ReasonCode::NoRoom] {
        assert_eq!(
            outcome(2, false, of_the_last_release, "JobHeldUser"),
            (Some(false), true)
        );
    }
}

#[test]
fn the_pods_own_word_on_the_agent_outweighs_its_nodes_label() {
    let is_stopped_early = |node: &str, agent| {
        let mut pod = Pod {
            node: Some(node.into()),
            ..granted()
        };
        (pod.annotations.agent, pod.request.grace) = (agent, Some(CappedGrace { asked: 100, cap: 20 }));
        let job = Job {
            preempted: true,
            ..job(7, "RUNNING")
        };
        let steps = planned(&[pod], Ok(&[job]), 1);
        steps.iter().any(|step| matches!(step, Step::WarnAndStop(..)))
    };
    assert!(is_stopped_early("node2", Some(true)) && is_stopped_early("node1", None));
    assert!(!is_stopped_early("node1", Some(false)));
}

#[test]
fn a_suspended_gang_is_stopped_whole_unless_an_agent_holds_every_member() {
    let stops = |holds: [Option<bool>; 2]| {
        let members = [0, 1].map(|rank| {
            let mut pod = member(rank, Some("10.0.0.1"));
            (pod.annotations.job, pod.annotations.granted) = (Some(7), true);
            pod.annotations.agent = holds[rank as usize];
            pod
        });
        steps(&members, Ok(&[job(7, "SUSPENDED")]), 1)
    };
    assert_eq!(stops([Some(true); 2]), [""; 0]);
    for other in [Some(false), None] {
        assert_eq!(stops([Some(true), other]), ["stop m0 Suspended", "stop m1 Suspended"]);
    }
}

#[test]
fn a_frozen_member_follows_one_that_was_stopped_for_the_suspension_and_not_one_that_did_its_work() {
    let stops = |stopped: Option<&str>| {
        let mut members = [0, 1].map(|rank| {
            let mut pod = member(rank, Some("10.0.0.1"));
            (pod.annotations.job, pod.annotations.granted) = (Some(7), true);
            pod.annotations.agent = Some(rank == 0);
            pod
        });
        (members[1].life, members[1].annotations.stopped) = (PodState::Finished, stopped.map(Into::into));
        steps(&members, Ok(&[job(7, "SUSPENDED")]), 1)
    };
    assert_eq!(stops(Some("Suspended")), ["stop m0 Suspended"]);
    assert_eq!(stops(None), [""; 0]);
}
