//! The pods that have a shared node's GPU and no job. They are older than the injector, or than their node's place in Slurm.

use common::api::inspection::Checkup;
use common::api::is_served;
use common::api::keys::{Key, annotation};
use common::k8s::bypass;
use common::k8s::claims::Known;
use common::k8s::json::text;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use regex::RegexSet;
use serde_json::json;

use super::agent::{self, Answers};
use super::finding::{Finding, some_of};
use crate::cluster::{Cluster, describe};

/// The error is why the pods are not known.
pub async fn check(cluster: &Cluster, checkup: &Checkup, agents: &Answers) -> Result<Finding, String> {
    let shared = checkup.shared_nodes();
    let exempt = RegexSet::new(&checkup.guard_exempt_namespaces).unwrap_or_default();
    let variables = Vec::from_iter(checkup.device_variables.iter().map(String::as_str));
    let live = ListParams::default()
        .labels(&format!("!{}", annotation::STATUS))
        .fields("status.phase!=Succeeded,status.phase!=Failed");
    let (mut names, mut lines) = (Vec::new(), Vec::new());
    for pod in cluster.all::<Pod>().list(&live).await.map_err(describe)? {
        let pod = json!(pod);
        let (namespace, node) = (text(&pod["metadata"]["namespace"]), pod["spec"]["nodeName"].as_str());
        // Admission gives a reason to each pod that it keeps off those nodes.
        let is_unchecked = pod["metadata"]["annotations"][annotation::REASON].is_null();
        let is_watched = is_served(namespace, &cluster.injector_namespace) && !exempt.is_match(namespace);
        if !is_watched || !node.map_or(is_unchecked, |node| shared.contains(&node)) {
            continue;
        }
        let claims = Known::look_up(&cluster.client, namespace, &pod, &[])
            .await
            .map_err(describe)?;
        let is_mapped = |name: &str| checkup.gpu_resources.iter().any(|it| it == name);
        let ways = bypass::of_uninjected(&pod, is_mapped, &variables);
        if let Some(way) = ways.into_iter().chain(claims.for_gpus(&pod)).next() {
            let name = format!("{namespace}/{}", text(&pod["metadata"]["name"]));
            lines.push(match node {
                Some(node) => format!("{name} has one on {node}, by {way}."),
                None => format!("{name} waits for one, by {way}."),
            });
            names.push(name);
        }
    }
    Ok(judge(&some_of(names), &lines, checkup, agents))
}

/// `lines` has one for each pod that holds a GPU or waits for one.
fn judge(names: &str, lines: &[String], checkup: &Checkup, agents: &Answers) -> Finding {
    if !checkup.guards_gpus {
        return Finding::warn(
            "a pod that is not injected can take a GPU that a job holds",
            "Run the webhook without --allow-uninjected-gpus.",
        );
    }
    if lines.is_empty() {
        let gpu_nodes = checkup.facts().into_iter().flat_map(|facts| &facts.gpu_nodes);
        let rest = match some_of(gpu_nodes.filter(|node| !agent::has_nri(agents, node))) {
            nodes if nodes.is_empty() => nodes,
            nodes => format!(". Only an agent with NRI hides them from a CUDA image, and none was found on {nodes}"),
        };
        return Finding::pass(format!("no pod outside Slurm asks for a GPU of the shared nodes{rest}"));
    }
    Finding::fail(
        format!("Slurm does not know of the GPUs of {names}, and can give them to a job too"),
        format!(
            "Let these pods end, or make them anew with the label {}: enabled.\n{}",
            Key::Injection.qualified(),
            lines.join("\n")
        ),
    )
}
