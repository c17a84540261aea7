//! The resources that every node has, as kube-scheduler counts them.

use std::array;
use std::collections::BTreeMap;
use std::ops::Add;

use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource;

use super::is_sidecar;
use crate::units::quantity::Quantity;

/// In thousandths, each a resource of [`RESOURCES`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Size([u64; RESOURCES.len()]);

const RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pods"];

impl Size {
    const ONE_POD: Self = Self([0, 0, 0, 1000]);

    pub fn read(amounts: Option<&BTreeMap<String, resource::Quantity>>) -> Self {
        let amount = |name| Quantity::parse(&amounts?.get(name)?.0);
        Self(RESOURCES.map(|name| {
            amount(name)
                .unwrap_or_default()
                .thousandths()
                .try_into()
                .unwrap_or(u64::MAX)
        }))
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
        all.max(requests(&spec.resources)) + Self::read(spec.overhead.as_ref()) + Self::ONE_POD
    }

    /// The larger of each.
    pub fn max(self, other: Self) -> Self {
        Self(array::from_fn(|it| self.0[it].max(other.0[it])))
    }

    /// What it asks nothing of may be overdrawn.
    pub fn fits_beside(self, taken: Self, all: Self) -> bool {
        let mut each = self.0.into_iter().zip(taken.0).zip(all.0);
        each.all(|((own, taken), all)| own <= all.saturating_sub(taken))
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(array::from_fn(|it| self.0[it].saturating_add(other.0[it])))
    }
}
