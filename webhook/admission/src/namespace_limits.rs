//! Holds a pod's GPUs to its namespace's LimitRanges and ResourceQuotas, which do not see them.

use std::sync::Arc;

use common::api::request::Request;
use common::k8s::QuotaScopes;
use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;
use serde_json::Value;

use crate::podspec::gpu_amounts;
use crate::settings::Settings;
use crate::{Denial, GpuQuota, LimitRange};

#[derive(Debug, Clone, Default)]
pub struct NamespaceLimits {
    pub range: LimitRange,
    pub quotas: Vec<Arc<GpuQuota>>,
}

impl NamespaceLimits {
    /// No replica knows of all the pods that are being admitted, so only the leader can tell what fits beside others.
    pub(super) fn check(&self, pod: &Value, request: &Request, settings: &Settings) -> Result<(), Denial> {
        let known = settings.gpu_resources_with(self.range.0.keys().map(String::as_str));
        gpu_amounts::check_range(request, &self.range, &known).map_err(Denial::Forbidden)?;
        let Some(gpus) = request.gpus.as_ref().filter(|_| !self.quotas.is_empty()) else {
            return Ok(());
        };
        let scopes = QuotaScopes::of(&PodSpec::deserialize(&pod["spec"]).unwrap_or_default());
        for quota in &self.quotas {
            if let Some(limit) = quota.limits_on(&scopes, gpus).find(|it| it.taken_by(gpus) > it.hard) {
                let count = limit.taken_by(gpus);
                return Err(Denial::Forbidden(format!(
                    "{}, and the pod asks for {count}: ask for fewer, or have the quota raised",
                    quota.allows(limit)
                )));
            }
        }
        Ok(())
    }
}
