//! Who picks the node, on two nodes of four GPUs.

use std::sync::Arc;

use common::api::request::{Mode, Request, SlurmOption};
use common::api::{Reason, ReasonCode};
use common::k8s::{Constraints, Footprint, Items, Node, Pod, Size};
use common::slurm::ClusterInfo;
use serde_json::json;

use super::decide::{Cluster, Decision, Offer, Undecided};
use super::vacancy::Vacancies;
use crate::submit::{Taken, Topology};

fn size(memory: &str) -> Size {
    Size::read(Some(&serde_json::from_value(json!({ "memory": memory })).unwrap()))
}

fn of_size(memory: &str) -> Footprint {
    Footprint {
        size: size(memory),
        ..Footprint::default()
    }
}

fn pod(gpus: u64) -> Pod {
    let gres = json!({ "gres": { "name": "gpu", "count": gpus }, "resource": "", "variable": "", "shares": {} });
    let request: Request = serde_json::from_value(json!({ "tasks": 1, "cpusPerTask": 1, "gpus": gres })).unwrap();
    Pod {
        request: Request {
            gpus: request.gpus.filter(|_| gpus > 0),
            ..request
        },
        gated: Some(Box::default()),
        footprint: of_size("1Gi"),
        ..Pod::default()
    }
}

fn with(mut pod: Pod, change: impl FnOnce(&mut Request, &mut Constraints)) -> Pod {
    change(&mut pod.request, pod.gated.as_mut().unwrap());
    pod
}

fn on(node: &str, pod: Pod) -> Pod {
    with(pod, |_, it| _ = it.selector.insert(Node::HOSTNAME.into(), node.into()))
}

#[derive(Default)]
struct Site<'a> {
    /// The end of each node's line in `scontrol`.
    states: [&'a str; 2],
    rivals: Option<&'a str>,
    /// The nodes whose memory is all taken in Kubernetes.
    full: &'a [&'a str],
    /// Those that are not Ready.
    closed: &'a [&'a str],
    on_a: Footprint,
    has_node_outside: bool,
    counted: &'a [Pod],
}

const IDLE: &str = "State=IDLE";
const FULL: &str = "State=ALLOCATED GresUsed=gpu:4";

fn site(states: [&str; 2]) -> Site<'_> {
    Site {
        states,
        rivals: Some(""),
        ..Site::default()
    }
}

impl Site<'_> {
    fn decides(&self, pods: impl IntoIterator<Item = Pod>) -> String {
        let line =
            |(name, rest)| format!("NodeName={name} CPUTot=8 RealMemory=9000 Gres=gpu:4 {rest} Partitions=main\n");
        let lines = String::from_iter(["a", "b"].into_iter().zip(self.states).map(line));
        let info = ClusterInfo::parse(
            &lines,
            "PartitionName=main Default=YES DefMemPerCPU=100\nPartitionName=cpu DefMemPerCPU=100",
        );
        let node = |name: &str| Node {
            name: name.into(),
            labels: [(Node::HOSTNAME.into(), name.into())].into(),
            open: !self.closed.contains(&name),
            allocatable: size("8Gi"),
            ..Node::default()
        };
        let names = ["a", "b"].into_iter().chain(self.has_node_outside.then_some("out"));
        let nodes: Items<Node> = names.map(|name| (name.into(), node(name).into())).collect();
        let mut used = Taken::default();
        self.full.iter().for_each(|name| used.add(&node(name), &of_size("8Gi")));
        used.add(&node("a"), &self.on_a);
        let mut cluster = Cluster::new(&info, &nodes, self.rivals, used);
        for pod in self.counted {
            if pod.annotations.granted {
                cluster.count_started(pod);
            } else {
                let offer = Offer {
                    vacant: Vec::from_iter(pod.node.clone()),
                    ..Offer::default()
                };
                pod.node.iter().for_each(|node| cluster.count_on(pod, &offer, node));
                cluster.count_waiting(pod);
            }
        }
        let decide = |pod: Pod| {
            let undecided = Undecided {
                pod: Arc::new(pod),
                volumes: Ok(Topology::default()),
                has_quota: false,
            };
            match cluster.decide(&undecided) {
                Decision::Offer(it) if it.is_inverse => format!("not({})", it.nodes.concat()),
                Decision::Offer(it) if it.vacant != it.nodes => {
                    format!("{}({})", it.nodes.concat(), it.vacant.concat())
                }
                Decision::Offer(it) if it.best.as_ref() != it.nodes.first() => format!("{}>", it.best.unwrap()),
                Decision::Offer(it) => it.nodes.concat(),
                Decision::Queue { crowded } => format!("Queue{}", crowded.concat()),
                Decision::Wait(why) => why.code.to_string(),
                other => format!("{other:?}"),
            }
        };
        Vec::from_iter(pods.into_iter().map(decide)).join(" ")
    }
}

#[test]
fn a_pod_goes_where_it_can_start_now_and_else_to_slurms_queue() {
    for (other, expected) in [
        (IDLE, "b"),
        (FULL, "Queue"),
        ("State=IDLE+DRAIN", "Queue"),
        ("State=IDLE+RESERVED ReservationName=class", "Queue"),
        ("State=MIXED+PLANNED", "Queue"),
        ("State=MIXED CPUAlloc=8", "Queue"),
        ("State=MIXED AllocMem=8950", "Queue"),
    ] {
        assert_eq!(site([FULL, other]).decides([pod(1)]), expected, "{other}");
    }
}

#[test]
fn a_free_gpu_is_left_to_slurm_while_a_job_waits_for_its_node_or_that_is_not_known() {
    for (rivals, expected) in [
        (Some("other|"), "ab"),
        (Some("main|a"), "b"),
        (Some("x,main|"), "Queue"),
        (None, "Queue"),
    ] {
        assert_eq!(
            Site {
                rivals,
                ..site([IDLE; 2])
            }
            .decides([pod(1)]),
            expected
        );
    }
    let three_used = site(["State=MIXED GresUsed=gpu:3", FULL]);
    assert_eq!(three_used.decides([pod(4), pod(1)]), "Queue Queue");
}

#[test]
fn a_burst_is_never_offered_more_than_is_free() {
    assert_eq!(site([IDLE; 2]).decides([2, 2, 2].map(pod)), "ab ab Later");
    assert_eq!(site([IDLE, FULL]).decides([2, 2, 2].map(pod)), "a a Later");
    let bound = |node: &str| Pod {
        node: Some(node.into()),
        ..pod(3)
    };
    let counted = &[bound("a"), bound("b")];
    assert_eq!(
        Site {
            counted,
            ..site([IDLE; 2])
        }
        .decides([1, 2].map(pod)),
        "ab Later"
    );
}

#[test]
fn a_pod_in_doubt_does_not_queue_ahead_of_one_whose_shim_has_yet_to_submit() {
    let mut bound = Pod {
        node: Some("a".into()),
        ..pod(4)
    };
    for (job, decision) in [(None, "Later"), (Some(7), "Queue")] {
        bound.annotations.job = job;
        let counted = &[bound.clone()];
        assert_eq!(
            Site {
                counted,
                rivals: None,
                ..site([IDLE, FULL])
            }
            .decides([pod(1)]),
            decision
        );
    }
}

#[test]
fn a_pod_with_one_possible_node_waits_there_if_kubernetes_has_room() {
    assert_eq!(site([FULL, IDLE]).decides([on("a", pod(1))]), "a()");
    let no_room = |states| {
        Site {
            full: &["a"],
            ..site(states)
        }
        .decides([on("a", pod(1))])
    };
    assert_eq!([no_room([FULL, IDLE]), no_room([IDLE; 2])], ["Queue", "Queuea"]);
    assert_eq!(
        site([IDLE; 2]).decides([on("c", pod(1)), pod(5)]),
        "NoPlacement NoPlacement"
    );
}

#[test]
fn only_the_nodes_with_the_feature_count() {
    let linked = with(pod(1), |it, _| {
        _ = it.options.insert(SlurmOption::Constraint, "nvlink".into())
    });
    let busy = format!("{FULL} AvailableFeatures=nvlink");
    assert_eq!(site([IDLE, &busy]).decides([linked]), "b()");
}

#[test]
fn kube_scheduler_gets_every_able_node_where_the_mode_or_the_pod_demands_it() {
    let by_mode = || with(pod(1), |it, _| it.mode = Mode::Kubernetes);
    let by_affinity = || with(pod(1), |_, it| it.needs_scheduler = true);
    assert_eq!(site([FULL, IDLE]).decides([by_mode(), by_affinity()]), "ab(b) ab(b)");
    assert_eq!(
        site(["State=DOWN", FULL]).decides([by_mode(), by_affinity()]),
        "b() ab()"
    );
}

#[test]
fn a_pod_without_gpus_waits_for_no_job_while_a_node_outside_slurm_has_room() {
    let decides = |full| {
        let busy = site(["State=MIXED CPUAlloc=8"; 2]);
        Site {
            has_node_outside: true,
            full,
            ..busy
        }
        .decides([pod(0), pod(1)])
    };
    assert_eq!([decides(&[]), decides(&["out"])], ["not(ab) Queue", "Queue Queue"]);
}

#[test]
fn a_limit_that_keeps_one_pod_waiting_keeps_the_next_off_the_nodes() {
    let mut waiting = pod(1);
    waiting.annotations.reason = Some(Reason::new(ReasonCode::Slurm, "AssocGrpGRES"));
    let elsewhere = with(pod(1), |it, _| {
        _ = it.options.insert(SlurmOption::Account, "other".into())
    });
    let counted = &[waiting];
    assert_eq!(
        Site {
            counted,
            ..site([IDLE; 2])
        }
        .decides([elsewhere, pod(1)]),
        "ab Later"
    );
}

#[test]
fn a_pod_prefers_the_node_that_slurm_would_pick() {
    let decides = |states| site(states).decides([pod(1)]);
    assert_eq!(decides([IDLE, "State=MIXED GresUsed=gpu:3"]), "b>");
    assert_eq!(decides([IDLE, "State=MIXED GresUsed=gpu:3 Weight=9"]), "ab");
}

#[test]
fn of_like_nodes_a_pod_prefers_the_one_that_slurm_lists_first() {
    let lines = ["node2", "node10"].map(|name| format!("NodeName={name} CPUTot=8 RealMemory=9000 {IDLE}"));
    let info = ClusterInfo::parse(&lines.join("\n"), "");
    let rank = |name: &str| Vacancies::new(&info, Some("")).rank(&info.nodes[name]);
    assert!(rank("node2") < rank("node10"));
}

#[test]
fn a_pod_is_bound_only_where_it_loses_no_partition_or_a_like_pod_has_started() {
    let split = [IDLE, "State=IDLE Partitions=cpu"];
    let named = with(pod(1), |it, _| it.partition = Some("main,cpu".into()));
    assert_eq!(site(split).decides([named, pod(1)]), "ab Later");
    assert_eq!(site([IDLE, "State=IDLE Partitions=main,cpu"]).decides([pod(1)]), "b");
    let mut started = pod(1);
    (started.node, started.annotations.granted) = (Some("b".into()), true);
    let counted = &[started];
    assert_eq!(Site { counted, ..site(split) }.decides([pod(1), pod(2)]), "b Later");
}

#[test]
fn a_node_that_is_not_ready_is_offered_to_a_pod_that_may_have_to_wait_for_it() {
    let by_affinity = with(pod(1), |_, it| it.needs_scheduler = true);
    let closed = &["b"];
    assert_eq!(
        Site {
            closed,
            ..site([IDLE; 2])
        }
        .decides([by_affinity]),
        "ab(a)"
    );
}

#[test]
fn another_pods_anti_affinity_takes_a_node_unless_kubernetes_would_evict_that_pod() {
    let term = json!({ "topologyKey": Node::HOSTNAME, "labelSelector": { "matchLabels": { "loud": "yes" } } });
    let affinity = json!({ "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [term] } });
    let spec = serde_json::from_value(json!({ "containers": [], "affinity": affinity })).unwrap();
    let site = Site {
        on_a: Footprint::of("", &spec),
        full: &["b"],
        ..site([IDLE; 2])
    };
    let loud = |priority, may_preempt| {
        let mut pod = with(pod(1), |_, it| it.may_preempt = may_preempt);
        (pod.labels, pod.footprint.priority) = ([("loud".into(), "yes".into())].into(), priority);
        site.decides([pod])
    };
    assert_eq!(site.decides([pod(1)]), "a");
    assert_eq!(
        [loud(0, true), loud(1, false), loud(1, true)],
        ["Queueab", "Queueab", "ab"]
    );
}
