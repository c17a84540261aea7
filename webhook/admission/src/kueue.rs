//! Warns of what Kueue cannot do for a pod that runs under Slurm.

use common::api::request::Request;
use common::k8s::is_kueue_topology;
use serde_json::Value;

use crate::podspec::json::entries;

const QUEUE: &str = "kueue.x-k8s.io/queue-name";
/// Of other kinds Kueue counts the templates. Of these it counts the pods, whose GPUs we have taken out.
const COUNTED_BY_POD: [&str; 2] = ["Pod", "Deployment"];

/// `template` is the object's, or the pod itself.
pub(crate) fn warnings(kind: &str, object: &Value, template: &Value, request: &Request) -> Vec<String> {
    let is_queued = [object, template]
        .iter()
        .any(|it| !it["metadata"]["labels"][QUEUE].is_null());
    let is_uncounted = is_queued && request.gpus.is_some() && COUNTED_BY_POD.contains(&kind);
    let quota = is_uncounted.then(|| {
        format!(
            "Kueue's quota does not count the GPUs of a {kind} that runs under Slurm: limit them by a ResourceQuota, \
             or use a Job"
        )
    });
    let mut annotations = entries(&template["metadata"]["annotations"]).map(|(name, _)| name);
    let topology = annotations.find(|name| request.nodes() > 1 && is_kueue_topology(name));
    let topology = topology.map(|name| {
        format!(
            "Slurm must pick a gang's nodes, so its pods are refused if Kueue picks them: remove the annotation {name}"
        )
    });
    let by_claim = (is_uncounted && !request.claims().is_empty())
        .then(|| format!("Kueue does not take the pods of a {kind} whose GPUs come by a claim: use a Job"));
    by_claim.or(quota).into_iter().chain(topology).collect()
}
