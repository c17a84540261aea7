//! Finds where each of a batch of jobs may run. A search looks at every node, so pods that are alike share one.

use std::sync::Arc;

use anyhow::Context as _;
use common::k8s::Pod;
use common::k8s::fit::Terms;

use super::due::{Candidate, digest};
use super::fit::{self, Placement};
use super::room::Need;
use super::volumes;
use crate::Reconciler;
use runtime::k8s::NodeMap;

#[derive(Default)]
pub(super) struct Searches(Vec<Search>);

struct Search {
    /// The digest of the nodes at the time.
    nodes: u64,
    members: Vec<Arc<Pod>>,
    volumes: Vec<Terms>,
    need: Need,
    found: Result<Arc<Placement>, String>,
}

fn are_alike(these: &[Arc<Pod>], those: &[Arc<Pod>]) -> bool {
    let is_alike = |(a, b): (&Arc<Pod>, &Arc<Pod>)| a.request == b.request && a.gated == b.gated;
    these.len() == those.len() && these.iter().zip(those).all(is_alike)
}

impl Searches {
    /// Also records the look, and tells whether the excluded nodes have changed since the last one.
    pub(super) async fn find(
        &mut self,
        reconciler: &Reconciler,
        candidate: &Candidate,
    ) -> anyhow::Result<(Arc<Placement>, bool)> {
        let nodes = reconciler.checks.lock().nodes;
        let placement = self.search(reconciler, candidate, nodes).await;
        let mut checks = reconciler.checks.lock();
        let check = checks.of(candidate);
        (check.at, check.nodes) = (common::now(), nodes);
        let placement = placement?;
        check.lacks_room = !placement.has_room;
        let excluded = digest(&placement.excluded);
        // A new leader takes an empty list for unchanged, and so spares slurmctld a call for every job.
        let has_changed = check
            .excluded
            .replace(excluded)
            .map_or(!placement.excluded.is_empty(), |before| before != excluded);
        Ok((placement, has_changed))
    }

    async fn search(
        &mut self,
        reconciler: &Reconciler,
        candidate: &Candidate,
        nodes: u64,
    ) -> anyhow::Result<Arc<Placement>> {
        let (context, members) = (&*reconciler.context, candidate.pods());
        let taken = reconciler.checks.lock().taken.clone();
        let volumes = volumes::topology(&context.client, &members).await?.limits;
        let taken = taken.from(members.first().context("the gang has no member")?);
        let need = taken.need(&members, fit::size_on_a_node(&members));
        let is_same = |it: &&Search| {
            (it.nodes, &it.volumes, &it.need) == (nodes, &volumes, &need) && are_alike(&it.members, &candidate.members)
        };
        if let Some(earlier) = self.0.iter().find(is_same) {
            return earlier.found.clone().map_err(anyhow::Error::msg);
        }
        let known = context.nodes.filled().await;
        let snapshot = context.slurm.cache.last().context("Slurm's nodes are not known yet")?;
        let map = NodeMap::new(&known, &snapshot.info);
        let found = fit::find_with_room(&members, &volumes, &snapshot.info, &map, (taken, &need)).map(Arc::new);
        self.0.push(Search {
            nodes,
            members: candidate.members.clone(),
            volumes,
            need,
            found: found.clone(),
        });
        found.map_err(anyhow::Error::msg)
    }
}
