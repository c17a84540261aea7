//! Labels that tell kube-scheduler what Slurm has on each node, and which nodes have an agent.

pub mod agent_block;
mod agent_status;
mod agents;
mod dra_drivers;
mod residents;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use common::api::keys::node as label;
use common::api::keys::node::{gres_label, partition_label};
use common::k8s::Node;
use common::slurm;
use common::units::{Gres, is_label_value};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::runtime::watcher;
use runtime::k8s::{Mirror, NodeMap, merge};
use serde_json::{Value, json};
use tokio::sync::watch;

use self::agent_status::Verdicts;
use self::agents::AgentPod;
use self::dra_drivers::Drivers;
use self::residents::{Labels, Resident};
use crate::context::Context;

/// For the changes that batch jobs make. Our own grants and stops cause a look at once.
const REFRESH: Duration = Duration::from_secs(30);

pub async fn run(context: Arc<Context>) {
    let (agents, residents) = (Mirror::default(), Mirror::default());
    let bound = watcher::Config::default().fields("spec.nodeName!=");
    let (verdicts, drivers) = (watch::Sender::default(), watch::Sender::default());
    let classes = context.settings.gpu_device_classes.names();
    let is_refused = watch::Sender::new(
        context
            .nodes
            .filled()
            .await
            .values()
            .any(|node| agent_block::was_refused(node)),
    );
    tokio::join!(
        agents::follow(&context, &agents),
        agent_status::follow(&context.client, &agents, &verdicts),
        agent_block::follow(&context.client, &is_refused),
        dra_drivers::follow(&context.client, &classes, &drivers),
        residents.follow(Api::all(context.client.clone()), bound, Resident::read),
        label_nodes(
            &context,
            &agents,
            &residents,
            verdicts.subscribe(),
            is_refused.subscribe(),
            drivers.subscribe()
        )
    );
}

async fn label_nodes(
    context: &Context,
    agents: &Mirror<AgentPod>,
    residents: &Mirror<Resident>,
    mut verdicts: watch::Receiver<Verdicts>,
    mut refusals: watch::Receiver<bool>,
    mut drivers: watch::Receiver<Drivers>,
) {
    let (mirror, cache) = (&context.nodes, &context.slurm.cache);
    let api = Api::<core::Node>::all(context.client.clone());
    let (mut nodes, mut snapshots) = (mirror.changes(), cache.changes());
    let (mut agent_changes, mut refresh) = (agents.changes(), tokio::time::interval(REFRESH));
    let mut resident_changes = residents.changes();
    loop {
        tokio::select! {
            _ = refresh.tick() => cache.refresh_nodes(),
            _ = nodes.changed() => {}
            _ = snapshots.changed() => {}
            _ = agent_changes.changed() => {}
            _ = resident_changes.changed() => {}
            _ = verdicts.changed() => {}
            _ = refusals.changed() => {}
            _ = drivers.changed() => {}
        }
        let Some(snapshot) = cache.last() else {
            continue;
        };
        let (known, agents, residents) = tokio::join!(mirror.filled(), agents.filled(), residents.filled());
        let mut by_node = HashMap::<_, Vec<&Resident>>::new();
        for resident in residents.values() {
            by_node.entry(&resident.node).or_default().push(resident);
        }
        let mut agents_by_node = HashMap::<_, Vec<&AgentPod>>::new();
        for agent in agents.values() {
            agents_by_node.entry(agent.node.as_ref()).or_default().push(agent);
        }
        let (verdicts, is_refused) = (verdicts.borrow().clone(), *refusals.borrow());
        let map = NodeMap::new(&known, &snapshot.info);
        for node in known.values() {
            let mut wanted = map
                .in_slurm(&node.name)
                .map(|node| labels(node, &snapshot.info.partitions))
                .unwrap_or_default();
            let is_shared = !wanted.is_empty() || map.conflict(&node.name).is_some();
            let agents = agents_by_node.get(&Some(&node.name)).map_or(&[][..], Vec::as_slice);
            let block = agent_block::reason(node, agents, is_refused).filter(|_| !wanted.is_empty());
            wanted.extend(block.map(|why| (label::AGENT_BLOCKED.to_owned(), why.to_owned())));
            let driver = drivers.borrow().label_of(node).filter(|_| !wanted.is_empty());
            wanted.extend(driver.map(|state| (label::DRA_DRIVER.to_owned(), state)));
            for (name, holds) in [
                (label::SHARED, is_shared),
                (label::AGENT, is_served(node, agents, &verdicts)),
            ] {
                wanted.extend(holds.then(|| (name.to_owned(), "true".to_owned())));
            }
            let Some(patch) = patch(node, &wanted, by_node.get(&node.name).map_or(&[], Vec::as_slice)) else {
                continue;
            };
            match merge(&api, &node.name, &patch).await {
                Ok(written) => mirror.catch_up_with(&written).await,
                Err(error) => tracing::warn!("Cannot label node {}: {error}", node.name),
            }
        }
    }
}

/// Until an agent has been asked, its node stays as it was, so that a new leader takes no label off.
fn is_served(node: &Node, agents: &[&AgentPod], verdicts: &Verdicts) -> bool {
    let works = |agent: &AgentPod| verdicts.get(&agent.name).copied().unwrap_or(node.has_agent());
    agents.iter().any(|agent| agent.is_ready && works(agent))
}

fn labels(node: &slurm::Node, partitions: &[slurm::Partition]) -> BTreeMap<String, String> {
    let gpus = |list: &[Gres]| {
        Gres {
            name: Gres::GPU.into(),
            kind: None,
            count: 0,
        }
        .count_in(list)
    };
    let is_up = |partition: &slurm::Partition| partition.is_up && node.is_in(&partition.name);
    let is_available = node.available && !node.is_reserved && partitions.iter().any(is_up);
    let free = |all: u64, used: u64| if is_available { all.saturating_sub(used) } else { 0 };
    let counts = [
        (label::CPUS, node.cpus),
        (label::MEMORY, node.memory_mib),
        (label::GPUS, 0),
        (label::FREE_CPUS, free(node.cpus, node.used_cpus)),
        (label::FREE_MEMORY, free(node.memory_mib, node.used_memory_mib)),
        (
            label::FREE_GPUS,
            free(
                gpus(&node.gres),
                gpus(&node.used_gres).saturating_add(node.shared_gpus()),
            ),
        ),
    ];
    let mut counts: BTreeMap<_, _> = counts
        .into_iter()
        .map(|(label, count)| (label.to_owned(), count))
        .collect();
    if !node.shards.is_empty() {
        let open = node
            .open_shards()
            .fold(0, |sum, (_, gpu)| gpu.free().saturating_add(sum));
        counts.insert(label::FREE_SHARDS.to_owned(), free(open, 0));
    }
    for gres in &node.gres {
        let typed = gres.kind.as_deref().and_then(|kind| gres_label(&gres.name, Some(kind)));
        for label in gres_label(&gres.name, None).into_iter().chain(typed) {
            let count = counts.entry(label).or_default();
            *count = count.saturating_add(gres.count);
        }
    }
    let partitions = node
        .partitions
        .iter()
        .filter_map(|name| Some((partition_label(name)?, "true".to_owned())));
    let names = [Some(label::NAME), (!is_available).then_some(label::UNAVAILABLE)]
        .into_iter()
        .flatten();
    let names = names.filter(|_| is_label_value(&node.name));
    counts
        .into_iter()
        .map(|(label, count)| (label, count.to_string()))
        .chain(partitions)
        .chain(names.map(|label| (label.to_owned(), node.name.clone())))
        .collect()
}

fn patch(node: &Node, wanted: &Labels, residents: &[&Resident]) -> Option<Value> {
    let labels = residents::reachable(&node.labels, wanted, residents);
    let stale = BTreeSet::from_iter(residents::differences(&labels, wanted));
    let listed = (!stale.is_empty()).then(|| Vec::from_iter(stale.iter().map(String::as_str)).join(","));
    let changes = changes(&node.labels, labels);
    (!changes.is_empty() || stale != node.stale_labels)
        .then(|| json!({ "metadata": { "labels": changes, "annotations": { label::STALE_LABELS: listed } } }))
}

/// A merge patch from the labels that are there to those that should be.
fn changes(present: &BTreeMap<String, String>, wanted: BTreeMap<String, String>) -> BTreeMap<String, Option<String>> {
    let stale = present
        .keys()
        .filter(|name| name.starts_with(label::LABEL_PREFIX) && !wanted.contains_key(*name));
    let mut changes: BTreeMap<_, _> = stale.map(|name| (name.clone(), None)).collect();
    let differing = wanted
        .into_iter()
        .filter(|(name, value)| present.get(name) != Some(value));
    changes.extend(differing.map(|(name, value)| (name, Some(value))));
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(node: &slurm::Node) -> BTreeMap<String, String> {
        let partitions = "PartitionName=main State=UP\nPartitionName=old State=DOWN";
        super::labels(node, &slurm::ClusterInfo::parse("", partitions).partitions)
    }

    #[test]
    fn only_what_slurm_would_give_us_is_free() {
        let free = |node: slurm::Node| {
            (
                labels(&node)[label::FREE_GPUS].clone(),
                labels(&node).contains_key(label::UNAVAILABLE),
            )
        };
        assert_eq!(
            free(slurm::Node {
                shards: vec![slurm::Shards {
                    kind: None,
                    used: 1,
                    all: 4
                }],
                ..node(true)
            }),
            ("1".into(), false)
        );
        assert_eq!(
            free(slurm::Node {
                is_reserved: true,
                ..node(true)
            }),
            ("0".into(), true)
        );
        assert_eq!(
            free(slurm::Node {
                partitions: vec!["old".into()],
                ..node(true)
            }),
            ("0".into(), true)
        );
    }

    fn node(available: bool) -> slurm::Node {
        let gres = |list| Gres::parse_printed(list).map(|(gres, _)| gres).collect();
        slurm::Node {
            available,
            cpus: 8,
            gres: gres("gpu:a100:2,gpu:v100:1,fpga:1"),
            used_gres: gres("gpu:a100:1"),
            partitions: vec!["main".into(), "odd+".into()],
            ..slurm::Node::default()
        }
    }

    #[test]
    fn a_drained_node_has_nothing_free_and_keeps_its_totals() {
        assert_eq!(labels(&node(true))[label::FREE_GPUS], "2");
        let drained = labels(&node(false));
        assert_eq!([&drained[label::FREE_GPUS], &drained[label::GPUS]], ["0", "3"]);
        assert!(drained.keys().all(|name| !name.contains('+')));
    }

    #[test]
    fn only_our_labels_that_differ_are_patched() {
        let mut present = labels(&node(true));
        present.insert("zone".into(), "a".into());
        assert!(changes(&present, labels(&node(true))).is_empty());
        assert_eq!(changes(&present, labels(&node(false))).len(), 3);
        assert_eq!(changes(&present, BTreeMap::new()).len(), present.len() - 1);
    }
}
