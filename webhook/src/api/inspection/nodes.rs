//! Each node's GPUs, and the pod or batch job that holds each.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Context as _;
use common::api::inspection::{GpuView, HolderView, NodeView, ShardsView, SharerView};
use common::api::is_served;
use common::api::keys::annotation;
use common::clock::timestamp;
use common::k8s::Pod;
use common::slurm::{ClusterInfo, Holder, Occupancy, Shards};
use k8s_openapi::api::core::v1 as core;
use kube::api::{ListParams, ObjectMeta, PartialObjectMeta};
use kube::{Api, Client};
use runtime::k8s::{self, Mirror, NodeMap};
use runtime::slurm::Slurm;

const TIMEOUT: Duration = Duration::from_secs(30);

/// `NAMESPACE/NAME` by job and Slurm's node. A job's name and comment are anyone's to imitate, and a pod's annotations are not.
type Pods = HashMap<(u32, String), String>;

pub async fn list(client: &Client, slurm: &Slurm, known: &Mirror<common::k8s::Node>) -> anyhow::Result<Vec<NodeView>> {
    let script = slurm.script().ask(
        "nodes",
        ["scontrol", "--all", "--oneliner", "--details", "show", "node"],
    );
    let both = async {
        let answers = slurm.site_pool()?.run(script.list_holders()).await?;
        anyhow::Ok((answers, granted_pods(client).await.context("cannot list the pods")?))
    };
    let (answers, pods) = tokio::time::timeout(TIMEOUT, both)
        .await
        .context("Slurm is slow to answer")??;
    let get = |tag| answers.get(tag).map_err(anyhow::Error::msg);
    let found = Occupancy::parse(get("nodes")?, get("holders")?, get("devices")?);
    let (nodes, info) = (known.now().unwrap_or_default(), ClusterInfo::parse(get("nodes")?, ""));
    let map = NodeMap::new(&nodes, &info);
    Ok(found.into_iter().map(|node| view(node, &map, &pods)).collect())
}

/// Only the leader watches pods, and any replica may be asked.
async fn granted_pods(client: &Client) -> kube::Result<Pods> {
    let api = Api::<PartialObjectMeta<core::Pod>>::all(client.clone());
    let placed = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
    let params = ListParams::default().labels(Pod::SELECTOR).fields(placed).limit(500);
    let places = k8s::list(&api, params, |pod| place_of(pod.metadata, client.default_namespace())).await?;
    Ok(places.into_iter().collect())
}

fn place_of(pod: ObjectMeta, own_namespace: &str) -> Option<((u32, String), String)> {
    let namespace = pod.namespace.filter(|name| is_served(name, own_namespace))?;
    let mut stored: BTreeMap<_, _> = pod.annotations?;
    let node = stored.remove(&format!("{}SLURMD_NODENAME", annotation::ENV))?;
    Some((
        (stored.get(annotation::JOB_ID)?.parse().ok()?, node),
        format!("{namespace}/{}", pod.name?),
    ))
}

fn view(found: Occupancy, map: &NodeMap<'_>, pods: &Pods) -> NodeView {
    let node = found.node;
    let holder = |Holder { job, user, name, end }| {
        let pod = pods.get(&(job, node.name.clone())).cloned();
        HolderView {
            job,
            user,
            name,
            end: end.and_then(timestamp),
            pod,
        }
    };
    let sharer = |(job, shards)| SharerView {
        shards,
        holder: holder(job),
    };
    let gpus = (0..).zip(found.gpus);
    NodeView {
        gpus: gpus
            .map(|(index, gpu)| GpuView {
                index,
                kind: gpu.kind,
                in_use: gpu.in_use,
                holder: gpu.holder.map(holder),
                shards: gpu.shards.map(|Shards { all, used, .. }| ShardsView {
                    all,
                    used,
                    holders: gpu.sharers.into_iter().map(sharer).collect(),
                }),
            })
            .collect(),
        kubernetes_name: map.in_kubernetes(&node.name).map(|slurm_node| slurm_node.name.clone()),
        agent: map.in_kubernetes(&node.name).is_some_and(|node| node.has_agent()),
        name: node.name,
        state: found.state,
        reason: found.reason,
        available: node.available,
        partitions: node.partitions,
        cpus: node.cpus,
        used_cpus: node.used_cpus,
        memory_mib: node.memory_mib,
        used_memory_mib: node.used_memory_mib,
    }
}
