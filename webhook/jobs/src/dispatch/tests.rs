//! Who picks the node, on two nodes of four GPUs.

use std::sync::Arc;

use common::api::request::{Mode, Request, SlurmOption};
use common::api::{Reason, ReasonCode};
use common::k8s::{Constraints, Items, Node, Pod, Size};
use common::slurm::ClusterInfo;
use serde_json::json;

use super::decide::{Cluster, Decision, Undecided};
use crate::submit::{Taken, Topology};

const GIB: u64 = 1 << 30;

fn pod(gpus: u64) -> Pod {
    let gres = json!({ "gres": { "name": "gpu", "count": gpus }, "resource": "", "variable": "", "shares": {} });
    let request: Request = serde_json::from_value(json!({ "tasks": 1, "cpusPerTask": 1, "gpus": gres })).unwrap();
    Pod {
        request: Request {
            gpus: request.gpus.filter(|_| gpus > 0),
            ..request
        },
        gated: Some(Box::default()),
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
            |(name, rest)| format!("NodeName={name} CPUTot=8 RealMemory=9000 Gres=gpu:4 Partitions=main {rest}\n");
        let lines = String::from_iter(["a", "b"].into_iter().zip(self.states).map(line));
        let info = ClusterInfo::parse(&lines, "PartitionName=main Default=YES DefMemPerCPU=100");
        let size = |memory_bytes| Size {
            cpu_millis: 0,
            memory_bytes,
        };
        let node = |name: &str| Node {
            name: name.into(),
            labels: [(Node::HOSTNAME.into(), name.into())].into(),
            open: true,
            allocatable: size(8 * GIB),
            ..Node::default()
        };
        let names = ["a", "b"].into_iter().chain(self.has_node_outside.then_some("out"));
        let nodes: Items<Node> = names.map(|name| (name.into(), node(name).into())).collect();
        let mut used = Taken::default();
        self.full.iter().for_each(|name| used.add(&node(name), size(8 * GIB)));
        let mut cluster = Cluster::new(&info, &nodes, self.rivals, used);
        for pod in self.counted {
            pod.node.iter().for_each(|node| cluster.count_on(pod, node));
            cluster.count_waiting(pod);
        }
        let decide = |pod: Pod| {
            let undecided = Undecided {
                pod: Arc::new(Pod { size: size(GIB), ..pod }),
                volumes: Ok(Topology::default()),
                has_quota: false,
            };
            match cluster.decide(&undecided) {
                Decision::Offer(it) if it.is_inverse => format!("not({})", it.nodes.concat()),
                Decision::Offer(it) if it.vacant != it.nodes => {
                    format!("{}({})", it.nodes.concat(), it.vacant.concat())
                }
                Decision::Offer(it) => it.nodes.concat(),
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
fn a_pod_with_one_possible_node_waits_there_if_kubernetes_has_room() {
    assert_eq!(site([FULL, IDLE]).decides([on("a", pod(1))]), "a()");
    let no_room = |states| {
        Site {
            full: &["a"],
            ..site(states)
        }
        .decides([on("a", pod(1))])
    };
    assert_eq!([no_room([FULL, IDLE]), no_room([IDLE; 2])], ["Queue", "NoRoom"]);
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
        "b() ba()"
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
        "ab Queue"
    );
}
