//! The ResourceQuota of the pods' namespace. No fake counts plain pods, so a test says how many GPUs they have.

use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::json;

use crate::{Cluster, NAMESPACE};

const NAME: &str = "gpus";

impl Cluster {
    fn quotas(&self) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "ResourceQuota"));
        Api::namespaced_with(self.api.client(), NAMESPACE, &resource)
    }

    /// Makes or changes it.
    pub async fn set_gpu_quota(&self, hard: u32, used_by_plain_pods: u32) {
        let amount = |count: u32| json!({ "requests.nvidia.com/gpu": count.to_string() });
        let quota = json!({
            "metadata": { "namespace": NAMESPACE, "name": NAME },
            "spec": { "hard": amount(hard) }, "status": { "used": amount(used_by_plain_pods) },
        });
        if self
            .quotas()
            .patch(NAME, &PatchParams::default(), &Patch::Merge(&quota))
            .await
            .is_err()
        {
            self.api.create("resourcequotas", quota);
        }
    }

    pub async fn delete_gpu_quota(&self) {
        self.quotas().delete(NAME, &Default::default()).await.unwrap();
    }
}
