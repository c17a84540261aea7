use std::sync::Arc;

use common::Epoch;
use common::api::request::CappedGrace;
use common::k8s::{Annotations, Node, Pod, PodState};
use common::slurm::{ClusterInfo, Config};
use serde_json::{Value, json};

use super::history::History;
use super::inputs::RenewalInputs;
use super::objects::{Budget, Replica};
use super::plan::{RenewalPlan, plan};
use super::status::Status;

const HOUR: Epoch = 3600;

/// Its job starts 1 s after it is created, and it is Ready `start_time` after that creation.
fn replica(name: &str, created: Epoch, start_time: Epoch, limit: Epoch) -> Replica {
    let annotations = Annotations {
        granted: true,
        start: Some(created + 1),
        end: Some(created + 1 + limit),
        ..Annotations::default()
    };
    Replica {
        pod: Pod {
            name: name.into(),
            uid: name.into(),
            node: Some("node1".into()),
            controller: Some("set".into()),
            grace_seconds: 20,
            created,
            annotations,
            ..Pod::default()
        },
        ready_since: Some(created + start_time),
        ..Replica::default()
    }
}

fn queued(name: &str, created: Epoch) -> Replica {
    let mut replica = replica(name, created, 0, 0);
    (replica.pod.annotations, replica.ready_since) = (Annotations::default(), None);
    replica
}

fn budget(name: &str) -> Budget {
    Budget {
        name: name.into(),
        is_current: true,
        allows_eviction: true,
        ..Budget::default()
    }
}

struct Service {
    replicas: Vec<Replica>,
    budgets: Vec<Budget>,
    history: History,
    node: Node,
    config: Config,
}

impl Service {
    /// Created together, under one budget.
    fn new(count: usize, start_time: Epoch, limit: Epoch) -> Self {
        let replicas = (0..count).map(|number| replica(&number.to_string(), 0, start_time, limit));
        Self {
            replicas: replicas.collect(),
            budgets: vec![budget("web")],
            history: History::default(),
            node: Node::default(),
            config: Config {
                kill_wait_seconds: 30,
                ..Config::default()
            },
        }
    }

    /// Two replicas that are Ready after a minute, for an hour.
    fn pair() -> Self {
        Self::new(2, 60, HOUR)
    }

    fn plan(&mut self, now: Epoch) -> RenewalPlan {
        let as_seen = |replica: &Replica| Replica {
            ready_since: replica.ready_since.filter(|since| *since <= now),
            ..replica.clone()
        };
        let replicas: Vec<_> = self.replicas.iter().map(as_seen).map(Arc::new).collect();
        let budgets: Vec<_> = self.budgets.iter().cloned().map(Arc::new).collect();
        self.history.update(&replicas, &budgets);
        plan(&RenewalInputs {
            now,
            replicas: &replicas,
            budgets: &budgets,
            history: &self.history,
            nodes: &[("node1".into(), Arc::new(self.node.clone()))].into(),
            info: &ClusterInfo::default(),
            config: &self.config,
        })
    }

    fn evicted(&mut self, now: Epoch) -> Vec<String> {
        let evictions = self.plan(now).evictions.into_iter();
        evictions.map(|eviction| eviction.replica.pod.name.clone()).collect()
    }

    fn first_eviction(&mut self) -> Option<Epoch> {
        (0..2 * HOUR).find(|now| !self.evicted(*now).is_empty())
    }

    /// What the replicas are newly told. It is written to them.
    fn told(&mut self, now: Epoch) -> Vec<Option<Status>> {
        let updates = self.plan(now).updates;
        for (told, status) in &updates {
            let replica = self.replicas.iter_mut().find(|it| it.pod.uid == told.pod.uid);
            replica.unwrap().status = status.as_ref().map(Status::to_string);
        }
        updates.into_iter().map(|(_, status)| status).collect()
    }
}

/// Plays five time limits with room in Slurm, and returns for how long each evicted replica had been Ready.
fn served_seconds(count: usize, start_time: Epoch, limit: Epoch) -> Vec<Epoch> {
    let (mut service, mut served) = (Service::new(count, start_time, limit), Vec::new());
    for now in (start_time..5 * limit).step_by(usize::try_from(limit / 500).unwrap().max(2)) {
        for eviction in service.plan(now).evictions {
            service.replicas.retain(|it| it.pod.uid != eviction.replica.pod.uid);
            service
                .replicas
                .push(replica(&format!("at-{now}"), now, start_time, limit));
            service
                .history
                .record_eviction(&eviction.budget, eviction.newest_created);
            served.push(now - eviction.replica.ready_since.unwrap());
        }
        let starting = service.replicas.iter().filter(|it| it.ready_since > Some(now));
        assert!(starting.count() <= 1, "two replicas are missing at {now}");
        let ended = service.replicas.iter().find(|it| it.pod.annotations.end <= Some(now));
        assert_eq!(ended, None, "a replica reached its time limit at {now}");
    }
    served
}

#[test]
fn with_room_in_slurm_no_replica_reaches_its_limit_and_one_at_most_is_missing() {
    for (count, start_time, limit) in [(2, 6, 120), (3, 25, 120), (2, 300, 4 * HOUR), (40, 180, 4 * HOUR)] {
        assert!(served_seconds(count, start_time, limit).len() >= 4 * count);
    }
}

#[test]
fn a_replica_that_starts_quickly_keeps_most_of_its_time() {
    let served = served_seconds(2, 60, 24 * HOUR);
    assert!(served.iter().all(|seconds| *seconds > 23 * HOUR), "{served:?}");
}

#[test]
fn replicas_that_are_slow_to_start_serve_a_quarter_of_their_time_at_least() {
    assert_eq!(Service::new(2, 2001, HOUR).first_eviction(), Some(2001 + 1600 / 4));
}

#[test]
fn more_replicas_and_slower_starts_bring_the_first_eviction_forward() {
    // The reserve is 180 s, and a renewal 20 s, one and a half starts and 15 s.
    let end = HOUR + 1 - 180;
    assert_eq!(Service::pair().first_eviction(), Some(end - 2 * 125));
    assert_eq!(Service::new(5, 60, HOUR).first_eviction(), Some(end - 5 * 125));
    assert_eq!(Service::new(2, 200, HOUR).first_eviction(), Some(end - 2 * 335));
}

#[test]
fn an_only_replica_is_kept_until_near_its_end_however_slow_its_start() {
    assert_eq!(Service::new(1, 2000, HOUR).first_eviction(), Some(HOUR + 1 - 180 - 35));
}

#[test]
fn a_probe_that_fails_for_a_while_is_not_taken_for_a_slow_start() {
    let mut service = Service::pair();
    service.plan(100);
    service.replicas[0].ready_since = Some(1500);
    assert_eq!(service.first_eviction(), Service::pair().first_eviction());
}

#[test]
fn a_limit_that_is_raised_puts_the_renewal_off() {
    let mut service = Service::pair();
    service.replicas[0].pod.annotations.end = Some(10 * HOUR);
    assert_eq!(service.evicted(HOUR - 60), ["1"]);
    service.config.over_time_minutes = 120;
    assert_eq!(service.first_eviction(), None);
}

#[test]
fn a_pod_that_would_be_stopped_early_is_renewed_before_that_and_keeps_its_grace_period() {
    let mut service = Service::pair();
    for replica in &mut service.replicas {
        replica.pod.request.grace = Some(CappedGrace { asked: 300, cap: 20 });
    }
    assert_eq!(service.first_eviction(), Service::pair().first_eviction());
    assert_eq!(service.plan(HOUR).evictions[0].grace_seconds, None);

    service.node.labels = [(common::api::keys::node::AGENT.into(), "true".into())].into();
    assert_eq!(service.first_eviction(), Some(HOUR + 1 - 306 - 180 - 2 * 405));
    assert_eq!(service.plan(HOUR).evictions[0].grace_seconds, Some(300));
}

#[test]
fn while_a_replacement_waits_in_the_queue_even_a_new_leader_evicts_no_other() {
    let mut service = Service::new(3, 60, HOUR);
    service.replicas[0] = queued("new", 3100);
    assert!(service.evicted(3500).is_empty());
    assert_eq!(service.told(3500)[0], Some(Status::Waiting("web".into())));
    service.replicas[0] = replica("new", 3100, 400, HOUR);
    assert_eq!(service.evicted(3500), ["1"]);
}

#[test]
fn no_other_is_evicted_before_the_replacement_is_created() {
    let mut service = Service::new(3, 60, HOUR);
    (service.replicas[0].pod.life, service.replicas[0].deleted_at) = (PodState::Ending, Some(3100));
    assert!(service.evicted(3500).is_empty());
    service.history.record_eviction(&budget("web"), 0);
    service.replicas.remove(0);
    assert!(service.evicted(3500).is_empty());
}

#[test]
fn a_pod_that_never_starts_or_never_goes_does_not_hold_up_the_others() {
    let mut service = Service::new(3, 60, HOUR);
    (service.replicas[0].pod.life, service.replicas[0].deleted_at) = (PodState::Ending, Some(3100));
    service
        .replicas
        .extend([queued("stuck", 0), replica("new", 3100, 60, HOUR)]);
    assert_eq!(service.evicted(3500), ["1"]);
}

#[test]
fn another_workload_under_the_budget_does_not_stand_in_for_a_replacement() {
    let mut service = Service::pair();
    service.replicas[0] = queued("new", 3100);
    service.replicas.push(replica("other", 3200, 60, HOUR));
    service.replicas[2].pod.controller = Some("other".into());
    assert!(service.evicted(3500).is_empty());
}

#[test]
fn with_no_budget_or_no_time_limit_nothing_changes() {
    let (mut elsewhere, mut unmatched) = (Service::pair(), Service::pair());
    elsewhere.budgets[0].namespace = "other".into();
    unmatched.budgets[0].selector = [("app", "other")].into_iter().collect();
    for mut service in [elsewhere, unmatched, Service::new(2, 60, 365 * 24 * HOUR)] {
        assert_eq!((service.first_eviction(), service.told(HOUR)), (None, vec![]));
    }
}

#[test]
fn the_annotation_goes_with_the_budget() {
    let mut service = Service::pair();
    assert_eq!(service.told(100), vec![Some(Status::Planned("web".into())); 2]);
    service.budgets.clear();
    assert_eq!(service.told(100), [None, None]);
}

#[test]
fn a_budget_that_needs_every_pod_is_named_once_and_long_before_the_limit() {
    let mut service = Service::pair();
    (service.budgets[0].allows_eviction, service.budgets[0].needs_every_pod) = (false, true);
    assert_eq!(service.told(61), []);
    assert_eq!(service.told(70), vec![Some(Status::NeverAllowed("web".into())); 2]);
    assert_eq!((service.told(HOUR), service.first_eviction()), (vec![], None));
}

#[test]
fn a_budget_that_is_used_up_is_named_when_a_replica_is_due() {
    let mut service = Service::pair();
    service.budgets[0].allows_eviction = false;
    service.told(100);
    assert_eq!(service.told(3500), [Some(Status::NotAllowed("web".into()))]);
    assert_eq!((service.told(3502), service.first_eviction()), (vec![], None));
}

#[test]
fn a_pod_with_several_budgets_is_told_so_once_and_not_evicted() {
    let mut service = Service::pair();
    service.budgets.push(budget("all"));
    let status = Status::SeveralBudgets(vec!["web".into(), "all".into()]);
    assert_eq!(service.told(100), vec![Some(status); 2]);
    assert_eq!((service.told(HOUR), service.first_eviction()), (vec![], None));
}

#[test]
fn an_eviction_that_fails_is_told_and_tried_again_later() {
    let mut service = Service::pair();
    service
        .history
        .record_failure(&service.replicas[0], 3400, "forbidden".into());
    assert_eq!(service.told(3402)[0], Some(Status::Failed("forbidden".into())));
    assert!(service.evicted(3409).is_empty());
    assert_eq!(service.evicted(3410), ["0"]);
}

#[test]
fn absurd_times_and_grace_periods_cause_no_panic() {
    let far = jiff::Timestamp::MAX.as_second();
    for (created, start_time, limit) in [(far, -far, HOUR), (-far, 2 * far, HOUR), (0, 0, -far), (0, 0, far)] {
        for grace in [0, Epoch::MAX] {
            let mut service = Service::pair();
            service.replicas[0] = replica("odd", created, start_time, limit);
            service.replicas[0].pod.grace_seconds = grace;
            service.plan(far);
        }
    }
}

#[test]
fn only_the_pods_of_deployments_and_stateful_sets_that_are_no_gang_are_replicas() {
    let is_replica = |owner: Option<[&str; 3]>, gang: Value| {
        let owner = owner.map(|[version, kind, name]| {
            json!([{ "apiVersion": version, "kind": kind, "name": name, "uid": "o", "controller": true }])
        });
        let request = json!({ "tasks": 1, "cpusPerTask": 1, "gang": gang }).to_string();
        let env = json!([
            { "name": common::api::protocol::env::REQUEST, "value": request },
            { "name": common::api::protocol::env::WEBHOOK, "value": "webhook.ours.svc" },
        ]);
        let labels = json!({ "k8s-slurm-injector/status": "injected", "pod-template-hash": "5d4f" });
        let pod = json!({
            "metadata": { "name": "a", "namespace": "ml", "uid": "u", "labels": labels, "ownerReferences": owner },
            "spec": { "initContainers": [{ "name": "slurm-shim", "env": env }], "containers": [] },
        });
        Replica::read(serde_json::from_value(pod).unwrap(), "ours").is_some()
    };
    for (owner, expected) in [
        (Some(["apps/v1", "ReplicaSet", "web-5d4f"]), true),
        (Some(["apps/v1", "StatefulSet", "web"]), true),
        (Some(["apps/v1", "ReplicaSet", "web"]), false),
        (Some(["apps/v1", "DaemonSet", "web"]), false),
        (Some(["batch/v1", "Job", "web"]), false),
        (Some(["example.org/v1", "StatefulSet", "web"]), false),
        (None, false),
    ] {
        assert_eq!(is_replica(owner, Value::Null), expected, "{owner:?}");
        assert!(!is_replica(owner, json!({ "name": "g", "size": 2 })));
    }
}

#[test]
fn neither_a_scale_down_nor_a_stuck_rollout_ends_renewal() {
    let (mut service, late) = (Service::pair(), HOUR - 200);
    service.history.record_eviction(&service.budgets[0], 0);
    service.replicas.push(replica("replacement", 100, 60, HOUR));
    service.plan(200);
    service.replicas.pop();
    assert_eq!(service.plan(late).evictions.len(), 1);

    service.replicas.push(queued("surge", 300));
    assert!(service.plan(late).evictions.is_empty());
    service.replicas[2].pod.controller = Some("next revision".into());
    assert_eq!(service.plan(late).evictions.len(), 1);
}
