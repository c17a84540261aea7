//! Finds another partition for a job that names none, when Slurm will not have it in the one that we chose.

use common::Epoch;
use common::k8s::fit::allows;
use common::slurm::{self, ClusterInfo};
use runtime::k8s::NodeMap;

use super::due::{Candidate, digest};
use super::search::Searches;
use crate::Reconciler;

/// For how long like jobs go straight to a partition that took one. A burst then costs few refusals.
const LIKELY_SECONDS: Epoch = 300;

/// Jobs are alike if they are of one namespace, and ask for the same.
fn likeness(candidate: &Candidate) -> u64 {
    let first = candidate.members.first();
    digest(first.map(|pod| (&pod.namespace, pod.job_request().to_string())))
}

fn likely(reconciler: &Reconciler, candidate: &Candidate) -> Option<String> {
    let mut checks = reconciler.checks.lock();
    let now = common::now();
    checks.likely.retain(|_, (_, at)| now < *at + LIKELY_SECONDS);
    Some(checks.likely.get(&likeness(candidate))?.0.clone())
}

/// Notes that a partition has taken the job.
pub(super) fn taken(reconciler: &Reconciler, candidate: &Candidate, partition: &str) {
    let mut checks = reconciler.checks.lock();
    if !checks.of(candidate).tried.is_empty() {
        checks
            .likely
            .insert(likeness(candidate), (partition.to_owned(), common::now()));
    }
}

/// The partition to submit to. Nothing means the one that the pods name, or our first choice.
pub(super) async fn for_submission(
    reconciler: &Reconciler,
    candidate: &Candidate,
    searches: &mut Searches,
) -> Option<String> {
    let is_first_try = reconciler.checks.lock().of(candidate).tried.is_empty();
    if is_first_try && likely(reconciler, candidate).is_none() {
        return None;
    }
    next(reconciler, candidate, searches).await
}

/// The best one that has not been tried, and in which the pods could run.
pub(super) async fn next(reconciler: &Reconciler, candidate: &Candidate, searches: &mut Searches) -> Option<String> {
    if candidate.names_a_partition() {
        return None;
    }
    let (nodes, snapshot) = (reconciler.context.nodes.now()?, reconciler.context.slurm.cache.last()?);
    let ranked = ranked(candidate, &snapshot.info, &NodeMap::new(&nodes, &snapshot.info))?;
    let likely = likely(reconciler, candidate);
    let left = reconciler
        .checks
        .lock()
        .of(candidate)
        .tried
        .left(ranked, likely.as_deref());
    for name in left {
        if candidate.node().is_some() || searches.find(reconciler, &candidate.in_partition(&name)).await.is_ok() {
            return Some(name);
        }
    }
    None
}

fn ranked(candidate: &Candidate, info: &ClusterInfo, map: &NodeMap<'_>) -> Option<Vec<String>> {
    let edited = candidate.edited().map(|(pod, _)| pod);
    let request = edited.or(candidate.pods().first().copied())?.job_request();
    let constraints = candidate.members.iter().filter_map(|pod| pod.gated.as_deref());
    let suits = |node| constraints.clone().all(|it| allows(it, node));
    let is_able = |node: &&slurm::Node| node.could_serve(&request) && map.in_kubernetes(&node.name).is_some_and(suits);
    let nodes = match candidate.node() {
        Some(node) => vec![map.in_slurm(node)?],
        None => info.nodes.values().filter(is_able).collect(),
    };
    Some(info.partition_lists(&request, &nodes))
}
