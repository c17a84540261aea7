//! Sizes a job's memory where an agent would hold the pod to it. Kubernetes lets a pod use more than it requests, and a
//! site with `ConstrainRAMSpace` does not.

use common::api::keys::Key;
use common::api::request::{Mode, Request};
use common::k8s::{Constraints, Node, fit};
use common::slurm::{self, ClusterInfo, Partition};
use common::text::one_line;
use k8s_openapi::api::core::v1::Toleration;
use runtime::k8s::NodeMap;
use serde::Deserialize;
use serde_json::Value;

use crate::AdmissionInputs;
use crate::podspec::json::{self, text};
use crate::podspec::keys::Keys;
use crate::podspec::resources::{self, Bound};

/// A node on which the pod could run with the memory that it requests.
struct Place<'a> {
    node: &'a Node,
    /// Those that the job could get there.
    partitions: Vec<&'a Partition>,
    /// The most memory that the job could ask for there.
    most_mib: u64,
    /// How many things keep the pod from the node just now, such as a drain or a taint.
    obstacles: usize,
}

/// Raises the request to the pod's limits, as far as it can still be served. Returns a warning if the pod could want more.
///
/// Only the warning goes by the agent's label. That comes and goes, as in a rollout, and the request is for good.
pub(crate) fn cover_limits(
    pod: &Value,
    keys: &Keys,
    request: &mut Request,
    inputs: &AdmissionInputs<'_>,
) -> Option<String> {
    let places = places(pod, request, inputs.constraining_cluster?, inputs);
    let Bound { amount, unlimited } = resources::bound(&pod["spec"], "memory");
    let (wanted, settings, key) = (amount.mebibytes(), inputs.settings, Key::Mem.qualified());
    let is_enforced = request.is_enforced(Key::Mem);
    // `--enforce-memory` lowers the limits to the job's memory instead, on every node.
    let may_raise = !is_enforced && !settings.enforce_memory;
    if let Some(requested) = request.memory_mib.filter(|_| may_raise) {
        let raised = wanted.min(room(&places, request));
        if raised > requested {
            request.memory_mib = Some(raised);
            request.membership.requested_mib = request.gang.is_some().then_some(requested);
        }
    }
    if !places.iter().any(|place| place.node.has_agent()) {
        return None;
    }
    // With no default, the job has the whole node's memory.
    let held = request.memory_mib.or_else(|| default_mib(&places, request))?;
    let has_key = keys.get(Key::Mem).is_some();
    let why = match unlimited {
        _ if settings.omit_memory && (unlimited.is_some() || wanted > held) => {
            "that is Slurm's default, and under --omit-memory no job asks for more".to_owned()
        }
        _ if wanted == 0 && !has_key => format!("it names no memory, so give it a limit or set {key}"),
        _ if settings.enforce_memory => return None,
        _ if wanted > held && is_enforced => format!("its limits come to {wanted} MiB, but a PodRule sets {key}"),
        _ if wanted > held => format!("its limits come to {wanted} MiB, which no node that it may use could give it"),
        Some(name) if !has_key => {
            format!(
                "container {} has no memory limit, so give it one or set {key}",
                one_line(name)
            )
        }
        _ => return None,
    };
    Some(format!(
        "on a node with the agent the pod is held to {held} MiB of memory, and killed if it uses more: {why}"
    ))
}

/// A part that cannot be read is left out, and the API server refuses the pod for it.
fn constraints(spec: &Value) -> Constraints {
    let required = [
        "affinity",
        "nodeAffinity",
        "requiredDuringSchedulingIgnoredDuringExecution",
        "nodeSelectorTerms",
    ];
    Constraints {
        selector: Deserialize::deserialize(&spec["nodeSelector"]).unwrap_or_default(),
        terms: Deserialize::deserialize(json::at(spec, &required)).unwrap_or_default(),
        tolerations: Deserialize::deserialize(&spec["tolerations"]).unwrap_or_default(),
        ..Constraints::default()
    }
}

fn places<'a>(pod: &Value, request: &Request, info: &'a ClusterInfo, inputs: &AdmissionInputs<'a>) -> Vec<Place<'a>> {
    let (mut constraints, map) = (constraints(&pod["spec"]), NodeMap::new(inputs.nodes, info));
    // The pod is about to get this one.
    constraints
        .tolerations
        .extend(inputs.settings.rules.guard_taint.iter().map(|key| Toleration {
            key: Some(key.clone()),
            operator: Some("Exists".into()),
            ..Toleration::default()
        }));
    let bound_to = Some(text(&pod["spec"]["nodeName"])).filter(|name| !name.is_empty());
    let named = bound_to.or(request.node.as_deref().filter(|_| request.mode == Mode::Manual));
    let member = Request {
        gang: None,
        ..request.clone()
    };
    let place = |node: &'a Node| {
        let own = map.in_slurm(&node.name)?;
        let is_possible = named.is_none_or(|name| name == node.name)
            && own.could_serve(request)
            && own.has_features_for(request)
            && fit::selects(&constraints, node);
        let partitions = is_possible.then(|| partitions(&member, own, info))?;
        let allowed = partitions.iter().map(|partition| partition.most_memory.mib_on(own));
        let obstacles = [
            !own.available,
            !fit::allows(&constraints, node),
            !info.has_partition_for(&member, own),
        ];
        Some(Place {
            node,
            most_mib: allowed.min().unwrap_or(own.memory_mib),
            partitions,
            obstacles: obstacles.into_iter().filter(|is| *is).count(),
        })
    };
    inputs.nodes.values().filter_map(|node| place(node)).collect()
}

fn partitions<'a>(request: &Request, node: &slurm::Node, info: &'a ClusterInfo) -> Vec<&'a Partition> {
    let is_named = |it: &&Partition| node.is_in(&it.name) && request.may_use_partition(&it.name);
    match request.partition {
        Some(_) => info.partitions.iter().filter(is_named).collect(),
        None => Vec::from_iter(info.partition_for_request(request, &[node])),
    }
}

/// The most that one pod can ask for, and still find as many nodes as its job needs among those that it would get now.
fn room(places: &[Place<'_>], request: &Request) -> u64 {
    let mut best = Vec::from_iter(places);
    best.sort_by_key(|place| (place.obstacles, std::cmp::Reverse(place.most_mib)));
    let sizes = best.iter().take(request.nodes() as usize).map(|place| place.most_mib);
    let node = sizes.min().unwrap_or(0);
    let sharers = u64::from(request.pods_per_node().min(request.gang_size()).max(1));
    // An operator's head or launcher has no GPU, and shares a node with workers whose size we do not know.
    match request.membership.group {
        Some(_) if request.membership.is_head && request.gpus.is_none() => node / 4,
        Some(_) => (node - node / 4) / sharers,
        None => node / sharers,
    }
}

/// The smallest that the pod could be held to.
fn default_mib(places: &[Place<'_>], request: &Request) -> Option<u64> {
    let held = places.iter().filter(|place| place.node.has_agent());
    held.flat_map(|place| &place.partitions)
        .filter_map(|partition| partition.default_memory.mib_for(request))
        .min()
}
