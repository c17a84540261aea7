//! Which of the gangs of one name a pod is for, and who else has a say in it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::api::request::Request;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Origin {
    /// A gang's members all have the same.
    pub group: Option<String>,
    /// Its Deployment, and the hash of the template. A gang may span Deployments, and has one revision of each.
    pub revision: Option<(String, String)>,
    /// Kueue picks its node, for a ResourceFlavor that has a topology.
    pub is_placed_by_kueue: bool,
}

/// Whether this annotation asks Kueue to pick the pod's node. Kueue adds one itself for a flavor that has a topology.
pub fn is_kueue_topology(annotation: &str) -> bool {
    annotation.starts_with("kueue.x-k8s.io/podset-") && annotation.contains("-topology")
}

impl Origin {
    pub(super) fn read(
        labels: &BTreeMap<String, String>,
        annotations: &BTreeMap<String, String>,
        controller: Option<&OwnerReference>,
        request: &Request,
    ) -> Self {
        // LeaderWorkerSet's own webhook adds some of these, and may be called after ours.
        let of_set = |name: &str| {
            labels
                .get(&format!("leaderworkerset.sigs.k8s.io/{name}"))
                .map(String::as_str)
        };
        let size = annotations.get("leaderworkerset.sigs.k8s.io/size");
        let spans_groups = size
            .and_then(|size| size.parse().ok())
            .is_some_and(|size| request.gang_size() > size);
        let group = of_set("group-index")
            .or(of_set("group-key"))
            .filter(|_| !spans_groups)
            .map(|group| {
                let [name, revision] = ["name", "template-revision-hash"].map(|name| of_set(name).unwrap_or_default());
                format!("{name}/{group}/{revision}")
            });
        let revision = labels
            .get("pod-template-hash")
            .zip(controller)
            .and_then(|(hash, owner)| Some((owner.name.strip_suffix(hash)?.to_owned(), hash.clone())));
        Self {
            group: group.or_else(|| request.membership.group.clone()),
            revision,
            is_placed_by_kueue: annotations.keys().any(|name| is_kueue_topology(name)),
        }
    }
}
