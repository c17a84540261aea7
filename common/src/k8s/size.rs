//! CPU and memory, as kube-scheduler counts them.

use std::collections::BTreeMap;
use std::ops::Add;

use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource;

use super::is_sidecar;
use crate::units::quantity::Quantity;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Size {
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

impl Size {
    pub(super) fn read(amounts: Option<&BTreeMap<String, resource::Quantity>>) -> Self {
        let amount = |name| Quantity::parse(&amounts?.get(name)?.0);
        let [cpu, memory] = ["cpu", "memory"].map(|name| amount(name).unwrap_or_default());
        Self {
            cpu_millis: cpu.thousandths().try_into().unwrap_or(u64::MAX),
            memory_bytes: memory.whole(),
        }
    }

    /// What the pod requests. A sidecar counts from the start, which can be a little more than kube-scheduler counts.
    pub fn of_pod(spec: &PodSpec) -> Self {
        let requests = |resources: &Option<ResourceRequirements>| {
            Self::read(resources.as_ref().and_then(|it| it.requests.as_ref()))
        };
        let (sidecars, inits): (Vec<_>, Vec<_>) = spec
            .init_containers
            .iter()
            .flatten()
            .partition(|init| is_sidecar(init.restart_policy.as_deref()));
        let together = spec
            .containers
            .iter()
            .map(|it| requests(&it.resources))
            .fold(Self::default(), Add::add);
        let largest = inits.iter().map(|it| requests(&it.resources)).fold(together, Self::max);
        let all = sidecars
            .iter()
            .map(|it| requests(&it.resources))
            .fold(largest, Add::add);
        all.max(requests(&spec.resources)) + Self::read(spec.overhead.as_ref())
    }

    /// The larger of each.
    pub fn max(self, other: Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.max(other.cpu_millis),
            memory_bytes: self.memory_bytes.max(other.memory_bytes),
        }
    }

    pub fn fits_in(self, room: Self) -> bool {
        self.max(room) == room
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.saturating_add(other.cpu_millis),
            memory_bytes: self.memory_bytes.saturating_add(other.memory_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_an_init_container_that_always_restarts_adds_to_the_apps() {
        let cpus = |policy: &str| {
            let resources = json!({ "requests": { "cpu": "1" } });
            let init = json!({ "name": "init", "restartPolicy": policy, "resources": resources });
            let spec = json!({ "initContainers": [init], "containers": [{ "name": "main", "resources": resources }] });
            Size::of_pod(&from_value(spec).unwrap()).cpu_millis
        };
        assert_eq!(["Always", "Never", "OnFailure"].map(cpus), [2000, 1000, 1000]);
    }
}
