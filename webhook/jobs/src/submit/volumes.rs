//! Where a pod's volumes can be mounted.

use anyhow::{Context, ensure};
use common::k8s::Pod;
use common::k8s::fit::Terms;
use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim, TopologySelectorTerm,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Api, Client, ResourceExt};

/// What kube-scheduler goes by. A claim can name its volume long before it has this.
const BOUND: &str = "pv.kubernetes.io/bind-completed";

/// Such a class has only the volumes that someone has made, each on its own node.
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

#[derive(Debug, Default)]
pub struct Topology {
    /// One entry for each claim that limits the nodes.
    pub limits: Vec<Terms>,
    /// Whether kube-scheduler has yet to find a volume that is free.
    pub needs_scheduler: bool,
}

/// An error says what the pods must wait for.
pub async fn topology(client: &Client, members: &[&Pod]) -> anyhow::Result<Topology> {
    let mut topology = Topology::default();
    for pod in members {
        for claim in pod.gated.iter().flat_map(|constraints| &constraints.claims) {
            let (terms, needs_scheduler) = of_claim(client, &pod.namespace, claim)
                .await
                .with_context(|| format!("volume claim {claim}"))?;
            topology.needs_scheduler |= needs_scheduler;
            topology.limits.extend(Some(terms).filter(|terms| !terms.is_empty()));
        }
    }
    Ok(topology)
}

async fn of_claim(client: &Client, namespace: &str, name: &str) -> anyhow::Result<(Terms, bool)> {
    let claim = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace)
        .get_opt(name)
        .await?;
    let claim = claim.context("it does not exist")?;
    let (is_bound, spec) = (claim.annotations().contains_key(BOUND), claim.spec.unwrap_or_default());
    if let Some(volume) = spec.volume_name.filter(|name| !name.is_empty()) {
        ensure!(is_bound, "it is not bound yet");
        let volume = Api::<PersistentVolume>::all(client.clone()).get(&volume).await?;
        let required = volume.spec.and_then(|spec| spec.node_affinity?.required);
        return Ok((required.unwrap_or_default().node_selector_terms, false));
    }
    let class = match spec.storage_class_name.filter(|name| !name.is_empty()) {
        Some(class) => Api::<StorageClass>::all(client.clone()).get_opt(&class).await?,
        None => None,
    };
    let class = class.filter(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"));
    let class = class.context("it is not bound yet")?;
    let terms = class.allowed_topologies.into_iter().flatten().map(as_node_term);
    Ok((terms.collect(), class.provisioner == NO_PROVISIONER))
}

fn as_node_term(term: TopologySelectorTerm) -> NodeSelectorTerm {
    let labels = term.match_label_expressions.into_iter().flatten();
    let requirements = labels.map(|label| NodeSelectorRequirement {
        key: label.key,
        operator: "In".into(),
        values: Some(label.values),
    });
    NodeSelectorTerm {
        match_expressions: Some(requirements.collect()),
        match_fields: None,
    }
}
