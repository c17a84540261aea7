//! The pods whose GPUs Kueue's quota does not count. It reads them after admission has taken their GPUs out.

use common::k8s::Pod;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::api::ListParams;

use super::finding::{Finding, some_of};
use crate::cluster::{Cluster, describe};

const GROUP: &str = "kueue.x-k8s.io";

/// Nothing without Kueue.
pub async fn check(cluster: &Cluster) -> Option<Finding> {
    let groups = cluster.client.list_api_groups().await.ok()?.groups;
    groups.iter().find(|group| group.name == GROUP)?;
    // A Job's pods do not have this label.
    let managed = ListParams::default().labels(&format!("{},{GROUP}/managed=true", Pod::SELECTOR));
    Some(match cluster.all::<core::Pod>().list(&managed).await {
        Ok(pods) => judge(pods.into_iter().filter(is_counted_by_itself).filter_map(Pod::read)),
        Err(error) => Finding::skip(describe(error)),
    })
}

/// Of a StatefulSet, and so of a LeaderWorkerSet, Kueue counts the template.
fn is_counted_by_itself(pod: &core::Pod) -> bool {
    pod.owner_references().iter().all(|owner| owner.kind != "StatefulSet")
}

fn judge(managed: impl Iterator<Item = Pod>) -> Finding {
    let uncounted = managed.filter(|pod| pod.needs_its_job() && pod.request.gpus.is_some());
    match some_of(uncounted.map(|pod| format!("{}/{}", pod.namespace, pod.name))) {
        names if names.is_empty() => Finding::pass(
            "Kueue's quota on GPUs does not hold for bare pods and Deployments under Slurm, and it manages none that \
             has a GPU",
        ),
        names => Finding::warn(
            format!("Kueue's quota on GPUs does not hold for {names}, since it counts the pods after injection"),
            "Limit their GPUs by a ResourceQuota or in Slurm, or run them as Jobs.",
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::doctor::finding::Verdict;

    #[test]
    fn a_pod_that_kueue_manages_is_named_only_if_it_has_gpus() {
        let gpus = json!({ "gres": { "name": "gpu", "count": 1 }, "resource": "", "variable": "", "shares": {} });
        let [with, without] = [json!({ "gpus": gpus }), json!({})].map(|request| {
            let pod = Pod {
                name: "web".into(),
                request: from_value(request).unwrap(),
                ..Pod::default()
            };
            judge([pod].into_iter())
        });
        assert!(with.outcome == Verdict::Warn && with.message.contains("/web"));
        assert!(without.outcome == Verdict::Pass && without.message.contains("does not hold"));
    }
}
