//! A ResourceQuota that limits GPUs. Kubernetes counts the plain pods in it, and we count those whose GPUs we took out.

use std::collections::BTreeSet;
use std::sync::Arc;

use common::api::keys::quota::{RESERVED, USED};
use common::api::request::Gpus;
use common::k8s::{Items, QuotaScopes};
use common::units::quantity::Quantity;
use common::units::{Gres, is_type};
use k8s_openapi::api::core::v1::{ResourceQuota, ScopedResourceSelectorRequirement};
use k8s_openapi::apimachinery::pkg::api::resource;
use serde_json::{Value, json};

use crate::settings::Settings;

#[derive(Debug, Clone, PartialEq)]
pub struct GpuQuota {
    pub namespace: String,
    pub name: String,
    pub resource_version: String,
    pub limits: Vec<GpuLimit>,
    pub ledger: Ledger,
    /// A pod must be in all of them.
    scopes: Vec<ScopedResourceSelectorRequirement>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuLimit {
    /// An extended resource, a DeviceClass, or the name under which claims are counted.
    pub resource: String,
    pub unit: QuotaUnit,
    pub hard: u64,
    /// By plain pods. Nothing until Kubernetes has counted them.
    pub used: Option<u64>,
}

/// What a limit counts. Kubernetes itself counts our claims, once they are made.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum QuotaUnit {
    /// An extended resource, with what Slurm calls it.
    Gpus(Gres),
    DevicesOfClass,
    Claims,
}

/// What the leader has recorded on a quota: see [`USED`] and [`RESERVED`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ledger {
    pub used: String,
    pub reserved: BTreeSet<String>,
}

impl GpuQuota {
    pub fn read(quota: ResourceQuota, settings: &Settings) -> Option<Self> {
        let (spec, used) = (
            quota.spec?,
            quota.status.and_then(|status| status.used).unwrap_or_default(),
        );
        let limit = |(name, hard): (&String, &resource::Quantity)| {
            let (resource, unit) = match name.strip_suffix(".deviceclass.resource.k8s.io/devices") {
                Some(class) => (class.to_owned(), QuotaUnit::DevicesOfClass),
                None if name == "count/resourceclaims.resource.k8s.io" => (name.clone(), QuotaUnit::Claims),
                None => {
                    let mapped = settings.gpu_resource(name.strip_prefix("requests.")?)?;
                    (mapped.resource, QuotaUnit::Gpus(mapped.gres))
                }
            };
            let hard = Quantity::parse(&hard.0)?;
            Some(GpuLimit {
                resource,
                unit,
                hard: (hard.thousandths() / 1000).try_into().unwrap_or(u64::MAX),
                used: used
                    .get(name)
                    .and_then(|used| Quantity::parse(&used.0))
                    .map(Quantity::whole),
            })
        };
        let limits: Vec<_> = spec.hard.iter().flatten().filter_map(limit).collect();
        let mut annotations = quota.metadata.annotations.unwrap_or_default();
        let [used, reserved] = [USED, RESERVED].map(|name| annotations.remove(name).unwrap_or_default());
        let reserved = reserved.split_terminator(',').map(str::to_owned).collect();
        let ledger = Ledger { used, reserved };
        let named = spec
            .scopes
            .into_iter()
            .flatten()
            .map(|scope_name| ScopedResourceSelectorRequirement {
                scope_name,
                operator: "Exists".into(),
                values: None,
            });
        let selected = spec.scope_selector.and_then(|selector| selector.match_expressions);
        // One that no longer limits GPUs is kept until our annotations are off it.
        (!limits.is_empty() || ledger != Ledger::default()).then(|| Self {
            namespace: quota.metadata.namespace.unwrap_or_default(),
            name: quota.metadata.name.unwrap_or_default(),
            resource_version: quota.metadata.resource_version.unwrap_or_default(),
            limits,
            ledger,
            scopes: named.chain(selected.into_iter().flatten()).collect(),
        })
    }

    pub fn of_namespace(all: &Items<Self>, namespace: &str) -> Vec<Arc<Self>> {
        let from_here = all.range(Arc::from(format!("{namespace}/"))..).map(|(_, quota)| quota);
        from_here
            .take_while(|quota| quota.namespace == namespace)
            .cloned()
            .collect()
    }

    pub fn covers(&self, pod: &QuotaScopes) -> bool {
        self.scopes.iter().all(|scope| pod.meet(scope))
    }

    /// The limits that a pod's GPUs count against.
    pub fn limits_on(&self, pod: &QuotaScopes, gpus: &Gpus) -> impl Iterator<Item = &GpuLimit> {
        let is_covered = self.covers(pod);
        self.limits
            .iter()
            .filter(move |limit| is_covered && limit.taken_by(gpus) > 0)
    }

    /// The start of each message about one of its limits.
    pub fn allows(&self, limit: &GpuLimit) -> String {
        format!(
            "the ResourceQuota {} allows {} of {}",
            self.name, limit.hard, limit.resource
        )
    }

    /// A merge patch that fails if the quota has changed, as when a plain pod has just been counted.
    pub fn patch(&self, ledger: &Ledger) -> Value {
        let reserved = Vec::from_iter(ledger.reserved.iter().map(String::as_str)).join(",");
        let [used, reserved] = [&ledger.used, &reserved].map(|text| Some(text).filter(|text| !text.is_empty()));
        json!({ "metadata": { "resourceVersion": self.resource_version, "annotations": { USED: used, RESERVED: reserved } } })
    }
}

impl GpuLimit {
    /// How much of it one pod's GPUs take.
    pub fn taken_by(&self, gpus: &Gpus) -> u64 {
        let counts = match &self.unit {
            QuotaUnit::Claims => return gpus.claims.len() as u64,
            QuotaUnit::DevicesOfClass => gpus.claims.iter().any(|claim| claim.class == self.resource),
            QuotaUnit::Gpus(own) => {
                // A key can ask for the type that another resource stands for, such as a MIG profile.
                let kinds = gpus.gres.kind.as_ref().zip(own.kind.as_ref());
                let is_its_type = own.name == gpus.gres.name && kinds.is_some_and(|(asked, own)| is_type(asked, own));
                gpus.resource == self.resource || is_its_type
            }
        };
        if counts { gpus.gres.count } else { 0 }
    }
}
