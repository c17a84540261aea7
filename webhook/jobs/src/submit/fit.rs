//! Picks the partition for a gated pod's job, and the nodes that it must avoid.

use std::collections::BTreeMap;

use common::api::request::Request;
use common::k8s::fit::{Terms, allows, matches_any};
use common::k8s::{Node, Pod, Size};
use common::slurm::{self, ClusterInfo};

use super::room::{Need, Taken};
use runtime::k8s::NodeMap;

/// Where a job may run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    pub partition: String,
    /// The partition's nodes that the pods could not run on.
    pub excluded: Vec<String>,
    /// Whether enough of the rest have room in Kubernetes now.
    pub has_room: bool,
}

/// Slurm picks which member gets which node, so each node must suit them all. It also avoids the nodes with no room,
/// unless that leaves too few.
pub(super) fn find_with_room(
    members: &[&Pod],
    volumes: &[Terms],
    info: &ClusterInfo,
    map: &NodeMap<'_>,
    (taken, need): (&Taken, &Need),
) -> Result<Placement, String> {
    let mut request = members.first().ok_or("the gang has no member")?.job_request();
    let has_claims = members.iter().any(|pod| !pod.request.claims().is_empty());
    let has_driver = |node: &Node| !has_claims || node.serves_claims();
    let anywhere = find_among(members, &request, volumes, info, map, has_driver).map_err(|why| {
        match has_claims && find_among(members, &request, volumes, info, map, |_| true).is_ok() {
            true => "its GPUs come by a claim, and too few of the nodes that suit it have a working DRA driver: \
                     `kubectl slurm doctor` tells which have one"
                .to_owned(),
            false => why,
        }
    })?;
    // Room comes and goes, so it has no say in the partition.
    request.partition = Some(anywhere.partition.clone());
    let with_room = find_among(members, &request, volumes, info, map, |node| {
        has_driver(node) && taken.leaves_room(node, need)
    });
    Ok(with_room.unwrap_or(Placement {
        has_room: false,
        ..anywhere
    }))
}

/// The most that the members of any one node take in Kubernetes.
pub(super) fn size_on_a_node(members: &[&Pod]) -> Size {
    let slots = members.first().map(|first| first.layout().slots()).unwrap_or_default();
    let mut by_node = BTreeMap::<_, Size>::new();
    for pod in members {
        let slot = slots.get(pod.annotations.rank.unwrap_or(0) as usize);
        let size = by_node.entry(slot.map(|slot| slot.node)).or_default();
        *size = *size + pod.footprint.size;
    }
    by_node.into_values().fold(Size::default(), Size::max)
}

fn find_among(
    members: &[&Pod],
    request: &Request,
    volumes: &[Terms],
    info: &ClusterInfo,
    map: &NodeMap<'_>,
    is_usable: impl Fn(&Node) -> bool,
) -> Result<Placement, String> {
    let suits = |node: &Node| {
        members
            .iter()
            .filter_map(|pod| pod.gated.as_deref())
            .all(|constraints| allows(constraints, node))
            && is_usable(node)
            && volumes.iter().all(|terms| matches_any(terms, node))
    };
    let is_open =
        |node: &slurm::Node| map.in_kubernetes(&node.name).is_some_and(suits) && !node.may_give_a_slice_for(request);
    let mut able: Vec<_> = info
        .nodes
        .values()
        .filter(|node| is_open(node) && node.could_serve(request))
        .collect();
    // Where no node has the features, Slurm's own refusal says it best.
    if able.iter().any(|node| node.has_features_for(request)) {
        able.retain(|node| node.has_features_for(request));
    }
    let needed = request.nodes() as usize;
    let holds = |name: &str| able.iter().filter(|node| node.is_in(name)).count() >= needed;
    let partition = match &request.partition {
        Some(names) => names.split(',').any(holds).then(|| names.clone()),
        None => {
            let unfit = || Some(info.partition_for_request(request, &able)?.name.clone());
            info.partition_lists(request, &able).into_iter().next().or_else(unfit)
        }
    };
    let partition = partition.ok_or_else(|| {
        let (what, advice) = match request.gang {
            Some(_) => (
                Request {
                    gang: None,
                    ..request.clone()
                }
                .to_string(),
                ". Each node must suit every member of the gang, and gang-pods-per-node sets how many share one",
            ),
            None => ("the request".to_owned(), ""),
        };
        format!(
            "no partition has {} that can give {what} and that Kubernetes would allow \
             (selector, affinity, taints, cordons, readiness, volumes); {} in all{advice}",
            common::text::count(request.nodes(), "node"),
            able.len()
        )
    })?;
    let in_partition = |node: &&slurm::Node| partition.split(',').any(|name| node.is_in(name));
    let excluded = info.nodes.values().filter(in_partition).filter(|node| !is_open(node));
    Ok(Placement {
        excluded: excluded.map(|node| node.name.clone()).collect(),
        partition,
        has_room: true,
    })
}
