//! Keeps the guard's taint on the nodes that Slurm knows, and off all others.

mod plan;
mod tolerations;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use kube::Api;
use runtime::k8s::{Mirror, NodeMap, is_outdated, merge};

pub(crate) use self::plan::NodeTaints;
use crate::context::Context;

const RETRY: Duration = Duration::from_secs(2);

/// With the guard off, it returns once no node has a taint of ours.
pub async fn run(context: Arc<Context>) {
    // The replica's own copy of the nodes lacks their versions, which change too often for its other readers.
    let (api, nodes) = (Api::all(context.client.clone()), Mirror::default());
    let key = context.settings.rules.guard_taint.as_deref();
    tokio::select! {
        () = nodes.follow_all(&context.client, NodeTaints::read) => {}
        () = keep_taints(&context, key, &api, &nodes) => {}
        () = tolerations::run(&context.client, key) => {}
    }
}

async fn keep_taints(context: &Context, key: Option<&str>, api: &Api<core::Node>, nodes: &Mirror<NodeTaints>) {
    let (mut changes, mut names) = (nodes.changes(), context.nodes.changes());
    let mut snapshots = context.slurm.cache.changes();
    loop {
        let mut has_failed = false;
        for node in due(context, key, nodes).await {
            match merge(api, &node.name, &node.patch()).await {
                Ok(written) => nodes.catch_up_with(&written).await,
                Err(error) => {
                    has_failed = true;
                    if !is_outdated(&error) {
                        tracing::warn!("Cannot change the guard's taint on node {}: {error}", node.name);
                    }
                }
            }
        }
        if key.is_none() && !has_failed {
            return;
        }
        tokio::select! {
            _ = changes.changed() => {}
            _ = names.changed() => {}
            _ = snapshots.changed() => {}
            () = tokio::time::sleep(RETRY), if has_failed => {}
        }
    }
}

/// The nodes that must change, as they should be.
async fn due(context: &Context, key: Option<&str>, nodes: &Mirror<NodeTaints>) -> Vec<NodeTaints> {
    let (nodes, known) = tokio::join!(nodes.filled(), context.nodes.filled());
    let snapshot = context.slurm.cache.last();
    let map = snapshot.as_ref().map(|snapshot| NodeMap::new(&known, &snapshot.info));
    let wanted = |node: &NodeTaints| {
        if key.is_none() {
            return Some(node.guarded_by(None));
        }
        // Not knowing is no reason to take a taint off.
        let map = map.as_ref().filter(|_| known.contains_key(node.name.as_str()))?;
        // Of two Nodes that could be one of Slurm's, either may have its jobs.
        let is_shared = map.in_slurm(&node.name).is_some() || map.conflict(&node.name).is_some();
        Some(node.guarded_by(key.filter(|_| is_shared)))
    };
    let change = |node: &Arc<NodeTaints>| wanted(node).filter(|wanted| *wanted != **node);
    nodes.values().filter_map(change).collect()
}
