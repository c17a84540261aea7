//! Each node's GPUs, and the pod or batch job that holds each.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Context as _;
use common::keys::mark;
use common::slurm::{Holder, Occupancy, Picture};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{ListParams, ObjectMeta};
use serde::{Deserialize, Serialize};

use crate::cluster::{NodeMap, Pod, is_served, timestamp};
use crate::context::Context;

const PATIENCE: Duration = Duration::from_secs(30);

/// The plugin may be of another release, so a field may be added with a default, and never renamed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeView {
    /// Slurm's.
    pub name: String,
    pub kubernetes_name: Option<String>,
    pub state: String,
    pub reason: Option<String>,
    /// Whether it takes new jobs.
    pub available: bool,
    pub partitions: Vec<String>,
    pub cpus: u64,
    pub used_cpus: u64,
    pub memory_mib: u64,
    pub used_memory_mib: u64,
    pub gpus: Vec<GpuView>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GpuView {
    pub index: u32,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub in_use: bool,
    /// Absent from a GPU in use where Slurm hides the job from our account.
    pub holder: Option<HolderView>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HolderView {
    pub job: u32,
    pub user: String,
    pub name: String,
    pub end: Option<String>,
    /// `NAMESPACE/NAME`.
    pub pod: Option<String>,
}

/// `NAMESPACE/NAME` by job and Slurm's node. A job's name and comment are anyone's to imitate, and a pod's marks not.
type Pods = HashMap<(u32, String), String>;

pub async fn look(context: &Context) -> anyhow::Result<Vec<NodeView>> {
    let slurm = &context.slurm;
    let script = slurm.script().ask("nodes", ["scontrol", "--all", "--oneliner", "--details", "show", "node"]);
    let both = async {
        let answers = slurm.site_shell()?.run(script.list_holders()).await?;
        anyhow::Ok((answers, granted_pods(context).await.context("cannot list the pods")?))
    };
    let (answers, pods) = tokio::time::timeout(PATIENCE, both).await.context("Slurm is slow to answer")??;
    let get = |tag| answers.get(tag).map_err(anyhow::Error::msg);
    let found = Occupancy::parse(get("nodes")?, get("holders")?, get("devices")?);
    let (nodes, picture) = (context.nodes.now().unwrap_or_default(), Picture::parse(get("nodes")?, ""));
    let map = NodeMap::new(&nodes, &picture);
    Ok(found.into_iter().map(|node| view(node, &map, &pods)).collect())
}

/// Only the leader watches pods, and any replica may be asked.
async fn granted_pods(context: &Context) -> kube::Result<Pods> {
    let api = Api::<core::Pod>::all(context.client.clone());
    let placed = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
    let (mut page, mut pods) = (ListParams::default().labels(Pod::SELECTOR).fields(placed).limit(500), Pods::new());
    loop {
        let list = api.list_metadata(&page).await?;
        let served =
            |meta: &ObjectMeta| meta.namespace.as_deref().is_some_and(|name| is_served(name, context.namespace()));
        pods.extend(list.items.into_iter().map(|pod| pod.metadata).filter(served).filter_map(place_of));
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(pods);
        }
    }
}

fn place_of(pod: ObjectMeta) -> Option<((u32, String), String)> {
    let mut marks: BTreeMap<_, _> = pod.annotations?;
    let node = marks.remove(&format!("{}SLURMD_NODENAME", mark::ENV))?;
    Some(((marks.get(mark::JOB_ID)?.parse().ok()?, node), format!("{}/{}", pod.namespace?, pod.name?)))
}

fn view(Occupancy { node, state, reason, gpus }: Occupancy, map: &NodeMap<'_>, pods: &Pods) -> NodeView {
    let holder = |Holder { job, user, name, end }| {
        let pod = pods.get(&(job, node.name.clone())).cloned();
        HolderView { job, user, name, end: end.and_then(timestamp), pod }
    };
    let gpus = (0..).zip(gpus);
    NodeView {
        gpus: gpus
            .map(|(index, gpu)| GpuView { index, kind: gpu.kind, in_use: gpu.in_use, holder: gpu.holder.map(holder) })
            .collect(),
        kubernetes_name: map.in_kubernetes(&node.name).map(|twin| twin.name.clone()),
        name: node.name,
        state,
        reason,
        available: node.available,
        partitions: node.partitions,
        cpus: node.cpus,
        used_cpus: node.used_cpus,
        memory_mib: node.memory_mib,
        used_memory_mib: node.used_memory_mib,
    }
}
