//! Checks a request against what Slurm last showed, and gives names the letter case that Slurm uses.

use std::collections::BTreeSet;
use std::sync::Arc;

use common::api::keys::{Key, node as label};
use common::api::request::Request;
use common::k8s::Node;
use common::slurm::{self, ClusterInfo};
use common::text::count;
use common::units::{Gres, is_type};
use runtime::k8s::NodeMap;
use serde_json::Value;

use super::{AdmissionInputs, Denial};
use crate::podspec::json::entries;
use crate::podspec::keys::complaint;

/// Leaves Kubernetes' name for the node in `request.node`.
pub(crate) fn against_slurm(request: &mut Request, bound_to: &str, inputs: &AdmissionInputs<'_>) -> Result<(), Denial> {
    match inputs.cluster {
        Some(info) => check(request, bound_to, info, inputs).map_err(Denial::Unservable),
        None => {
            let found = request
                .node
                .as_deref()
                .and_then(|name| find_without_slurm(name, inputs));
            request.node = found.map(|node| node.name.clone()).or(request.node.take());
            Ok(())
        }
    }
}

/// It is no refusal, since a QOS can lift a partition's limit.
pub(crate) fn too_long(request: &Request, inputs: &AdmissionInputs<'_>) -> Option<String> {
    let partitions = inputs.partitions_for(request);
    let (asked, most) = (request.minutes?, partitions.map(|it| it.most_minutes).max()?);
    (u64::from(asked) > most).then(|| {
        format!(
            "the job asks for {asked} minutes, and no partition that it may use allows more than {most}: \
             lower {}, or it may wait for ever",
            Key::Time.qualified()
        )
    })
}

/// It is no refusal, since a site can let a job's shards span GPUs.
pub(crate) fn too_many_shards(request: &Request, inputs: &AdmissionInputs<'_>) -> Option<String> {
    let asked = Some(request.shard_count()).filter(|count| *count > 0)?;
    let most = inputs
        .cluster?
        .nodes
        .values()
        .flat_map(|node| &node.shards)
        .map(|gpu| gpu.all)
        .max()?;
    (asked > most).then(|| {
        format!(
            "the pod asks for {asked} shards, and no GPU has more than {most}: ask for fewer, or it waits for ever \
             unless Slurm has MULTIPLE_SHARING_GRES_PJ"
        )
    })
}

/// The shared nodes that the pod may use. Its affinity is not looked at.
pub(crate) fn usable_nodes<'a>(pod: &Value, request: &Request, inputs: &AdmissionInputs<'a>) -> Vec<&'a Arc<Node>> {
    let spec = &pod["spec"];
    let named = request.node.as_deref().or(spec["nodeName"].as_str());
    let is_selected = |node: &&Arc<Node>| {
        named.is_none_or(|name| name == node.name)
            && node.labels.contains_key(label::CPUS)
            && entries(&spec["nodeSelector"]).all(|(name, value)| node.labels.get(name).is_some_and(|it| value == it))
    };
    inputs.nodes.values().filter(is_selected).collect()
}

/// How many of those have the agent, and how many do not.
pub(crate) fn count_agents(pod: &Value, request: &Request, inputs: &AdmissionInputs<'_>) -> (usize, usize) {
    let nodes = usable_nodes(pod, request, inputs);
    let with = nodes.iter().filter(|node| node.has_agent()).count();
    (with, nodes.len() - with)
}

/// Only an agent passes signals on.
pub(crate) fn signal_without_agent(pod: &Value, request: &Request, inputs: &AdmissionInputs<'_>) -> Option<String> {
    request.signal?;
    let key = Key::Signal.qualified();
    match count_agents(pod, request, inputs) {
        (0, _) => Some(format!(
            "{key} does nothing: it needs the node agent, and no node that the pod may use has one"
        )),
        (_, 0) => None,
        _ => Some(format!(
            "{key} does nothing on a node without the agent: add the nodeSelector {}: \"true\"",
            label::AGENT
        )),
    }
}

fn check(
    request: &mut Request,
    bound_to: &str,
    info: &ClusterInfo,
    inputs: &AdmissionInputs<'_>,
) -> Result<(), String> {
    if let Some(list) = &mut request.partition {
        let known = || info.partitions.iter().map(|partition| partition.name.as_str());
        let names = list.split(',').map(|name| pick(Key::Partition, name, known()));
        *list = names.collect::<Result<Vec<_>, _>>()?.join(",");
    }
    let offered = || info.nodes.values().flat_map(|node| &node.gres);
    if request.shard_count() > 0 && !offered().any(Gres::is_shard) {
        return Err("the pod asks for shards, and Slurm has none: ask for a whole GPU".into());
    }
    if let Some(gpus) = &mut request.gpus
        && let Some(kind) = &mut gpus.gres.kind
    {
        let of_name = offered().filter(|gres| gres.name == gpus.gres.name);
        let picked = pick_type(kind, of_name.filter_map(|gres| gres.kind.as_deref()));
        *kind = picked.map_err(|why| {
            format!(
                "{why}. A MIG resource, a DeviceClass or {} can name it too",
                Key::Gres.qualified()
            )
        })?;
    }
    for gres in &mut request.gres {
        gres.name = pick(Key::Gres, &gres.name, offered().map(|gres| gres.name.as_str()))?;
    }
    match request.node.clone() {
        Some(name) => {
            let (node, slurm_node) = find_node(&name, info, inputs)?;
            request.node = Some(node.name.clone());
            keep_to_whole_gpus(request, [slurm_node].into_iter())?;
            can_serve(request, [slurm_node].into_iter(), &format!("node {name}"))
        }
        None => {
            let bound_to = inputs.nodes.get(bound_to).and_then(|node| node.in_slurm(info));
            let nodes = info
                .nodes
                .values()
                .filter(|node| bound_to.is_none_or(|it| it.name == node.name));
            keep_to_whole_gpus(request, nodes)?;
            can_serve(request, info.nodes.values(), "any node")
        }
    }
}

/// Only a type keeps Slurm from giving a MIG device for a GPU. Where the whole GPUs have several, the job avoids the
/// nodes that have MIG devices instead.
fn keep_to_whole_gpus<'a>(request: &mut Request, nodes: impl Iterator<Item = &'a slurm::Node>) -> Result<(), String> {
    let usable = nodes.filter(|node| node.partitions.iter().any(|name| request.may_use_partition(name)));
    let (sliced, others): (Vec<_>, Vec<_>) = usable.partition(|node| node.may_give_a_slice_for(request));
    if sliced.is_empty() {
        return Ok(());
    }
    let gpus = sliced.iter().chain(&others).flat_map(|node| &node.gres);
    let gpus = gpus.filter(|gres| gres.name == Gres::GPU);
    let whole = BTreeSet::from_iter(gpus.clone().filter(|gres| !gres.is_slice()).map(|gres| &gres.kind));
    let can_avoid_them = others.iter().any(|node| node.could_serve(request));
    match (&Vec::from_iter(whole)[..], &mut request.gpus) {
        ([Some(kind)], Some(asked)) => asked.gres.kind = Some(kind.clone()),
        _ if can_avoid_them => {}
        _ => {
            return Err(format!(
                "the pod asks for GPUs of no type, and Slurm could give it MIG devices for those: set {} to {}",
                Key::GpuType.qualified(),
                one_of(gpus.filter_map(|gres| gres.kind.as_deref()))
            ));
        }
    }
    Ok(())
}

fn pick_type<'a>(wanted: &str, known: impl Iterator<Item = &'a str> + Clone) -> Result<String, String> {
    let alike = BTreeSet::from_iter(known.clone().filter(|kind| is_type(kind, wanted)));
    match Vec::from_iter(alike)[..] {
        [] => pick(Key::GpuType, wanted, known),
        [only] => Ok(only.to_owned()),
        ref several => pick(Key::GpuType, wanted, several.iter().copied()),
    }
}

fn pick<'a>(key: Key, wanted: &str, known: impl Iterator<Item = &'a str> + Clone) -> Result<String, String> {
    let exact = known.clone().find(|name| *name == wanted);
    let found = exact.or_else(|| known.clone().find(|name| name.eq_ignore_ascii_case(wanted)));
    found
        .map(str::to_owned)
        .ok_or_else(|| complaint(key, wanted, &one_of(known)))
}

fn one_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MOST: usize = 12;
    let names: Vec<_> = names.collect::<BTreeSet<_>>().into_iter().collect();
    match names.len() {
        0 => "none, since Slurm has none".to_owned(),
        1..=MOST => format!("one of {}", names.join(", ")),
        all => format!("one of {} and {} more", names[..MOST].join(", "), all - MOST),
    }
}

fn find_without_slurm<'a>(name: &str, inputs: &AdmissionInputs<'a>) -> Option<&'a Node> {
    let short = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let alike = |node: &&Node| node.slurm_name.as_deref() == Some(name) || short(&node.name) == short(name);
    inputs
        .nodes
        .get(name)
        .map(AsRef::as_ref)
        .or_else(|| inputs.nodes.values().map(AsRef::as_ref).find(alike))
}

/// Takes the name that either system has for the node.
fn find_node<'a>(
    name: &str,
    info: &'a ClusterInfo,
    inputs: &AdmissionInputs<'a>,
) -> Result<(&'a Node, &'a slurm::Node), String> {
    let map = NodeMap::new(inputs.nodes, info);
    if let Some(conflict) = map.conflict(name) {
        return Err(conflict.to_owned());
    }
    let shared = inputs
        .nodes
        .values()
        .filter_map(|node| Some((node.as_ref(), map.in_slurm(&node.name)?)));
    let by_kubernetes = shared.clone().find(|(node, _)| node.name.eq_ignore_ascii_case(name));
    let in_slurm = info.find_node(name).map(|node| &node.name);
    let found = by_kubernetes.or_else(|| {
        shared
            .clone()
            .find(|(_, slurm_node)| Some(&slurm_node.name) == in_slurm)
    });
    found.ok_or_else(|| complaint(Key::Node, name, &one_of(shared.map(|(node, _)| node.name.as_str()))))
}

fn can_serve<'a>(
    request: &Request,
    nodes: impl Iterator<Item = &'a slurm::Node> + Clone,
    place: &str,
) -> Result<(), String> {
    if nodes.clone().any(|node| node.could_serve(request)) {
        return Ok(());
    }
    let too_much = |key: Key, what: String, asked: u64, has: &dyn Fn(&slurm::Node) -> u64| {
        let most = nodes.clone().map(has).max().unwrap_or(0);
        let by = match key {
            Key::Ngpus if !request.claims().is_empty() => "claims".to_owned(),
            key => format!("resources or {}", key.qualified()),
        };
        (asked > most).then(|| {
            format!("the pod asks for {what}, by its {by}, which is more than {place} has: use at most {most}")
        })
    };
    let mib = request.memory_mib.unwrap_or(0);
    let mut excesses = vec![
        too_much(Key::Ncpus, count(request.cpus(), "CPU"), request.cpus(), &|node| {
            node.cpus
        }),
        too_much(Key::Mem, format!("{mib} MiB"), mib, &|node| node.memory_mib),
    ];
    let gpus = request.gpus.iter().map(|gpus| {
        (
            if gpus.gres.is_shard() { Key::Gres } else { Key::Ngpus },
            count(gpus.gres.count, gpus.noun()),
            &gpus.gres,
        )
    });
    for (key, what, gres) in gpus.chain(request.gres.iter().map(|gres| (Key::Gres, gres.to_string(), gres))) {
        excesses.push(too_much(key, what, gres.count, &|node| gres.count_in(&node.gres)));
    }
    let excesses: Vec<_> = excesses.into_iter().flatten().collect();
    Err(if excesses.is_empty() {
        format!("the pod asks for {request}, and Slurm cannot give all of that on {place}: see `sinfo --Node --long`")
    } else {
        excesses.join("; ")
    })
}
