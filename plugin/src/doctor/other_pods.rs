//! The pods that have a shared node's GPU and no job. They are older than the injector, or than their node's place in Slurm.

use common::api::inspection::Checkup;
use common::api::is_served;
use common::api::keys::{Key, annotation};
use common::k8s::bypass;
use common::k8s::claims::Known;
use common::k8s::json::text;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use regex::RegexSet;
use serde_json::json;

use super::finding::{Finding, some_of};
use crate::cluster::{Cluster, describe};

#[derive(Debug)]
pub struct Holder {
    /// `NAMESPACE/NAME`.
    pod: String,
    /// Nothing while it waits for one.
    node: Option<String>,
    way: String,
}

pub async fn gather(cluster: &Cluster, checkup: &Checkup, shared: &[&str]) -> Result<Vec<Holder>, String> {
    let exempt = RegexSet::new(&checkup.guard_exempt_namespaces).unwrap_or_default();
    let variables = Vec::from_iter(checkup.device_variables.iter().map(String::as_str));
    let live = ListParams::default()
        .labels(&format!("!{}", annotation::STATUS))
        .fields("status.phase!=Succeeded,status.phase!=Failed");
    let mut holders = Vec::new();
    for pod in Api::<Pod>::all(cluster.client.clone())
        .list(&live)
        .await
        .map_err(describe)?
    {
        let pod = json!(pod);
        let (namespace, node) = (text(&pod["metadata"]["namespace"]), pod["spec"]["nodeName"].as_str());
        // Admission gives a reason to each pod that it keeps off those nodes.
        let is_unchecked = pod["metadata"]["annotations"][annotation::REASON].is_null();
        let is_watched = is_served(namespace, &cluster.injector_namespace) && !exempt.is_match(namespace);
        if !is_watched || !node.map_or(is_unchecked, |node| shared.contains(&node)) {
            continue;
        }
        let claims = Known::look_up(&cluster.client, namespace, &pod)
            .await
            .map_err(describe)?;
        let ways = bypass::of_uninjected(
            &pod,
            |name| checkup.gpu_resources.iter().any(|it| it == name),
            &variables,
        );
        holders.extend(ways.into_iter().chain(claims.for_gpus(&pod)).next().map(|way| Holder {
            pod: format!("{namespace}/{}", text(&pod["metadata"]["name"])),
            node: node.map(str::to_owned),
            way,
        }));
    }
    Ok(holders)
}

pub fn judge(holders: &Result<Vec<Holder>, String>, checkup: &Checkup) -> Finding {
    let holders = match holders {
        Ok(holders) => holders,
        Err(why) => return Finding::skip(why),
    };
    if !checkup.guards_gpus {
        return Finding::warn(
            "a pod that is not injected can take a GPU that a job holds",
            "Run the webhook without --allow-uninjected-gpus.",
        );
    }
    if holders.is_empty() {
        let facts = checkup.slurm.iter().flatten();
        let open = facts.flat_map(|it| it.gpu_nodes.iter().filter(|node| !it.agent_nodes.contains(node)));
        let rest = match some_of(open.map(String::as_str)) {
            nodes if nodes.is_empty() => nodes,
            nodes => format!(". Only the agent hides them from a CUDA image, and there is none on {nodes}"),
        };
        return Finding::pass(format!("no pod outside Slurm asks for a GPU of the shared nodes{rest}"));
    }
    let line = |Holder { pod, node, way }: &Holder| match node {
        Some(node) => format!("{pod} has one on {node}, by {way}."),
        None => format!("{pod} waits for one, by {way}."),
    };
    let names = some_of(holders.iter().map(|holder| holder.pod.as_str()));
    Finding::fail(
        format!("Slurm does not know of the GPUs of {names}, and can give them to a job too"),
        format!(
            "Let these pods end, or make them anew with the label {}: enabled.\n{}",
            Key::Injection.qualified(),
            Vec::from_iter(holders.iter().map(line)).join("\n")
        ),
    )
}
