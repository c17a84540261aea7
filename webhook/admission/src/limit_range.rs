//! What a namespace's LimitRanges allow a container, and a whole pod.

use std::collections::BTreeMap;

use common::k8s::Items;
use common::units::quantity::Quantity;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::api::resource;

/// By resource. A resource that has only a default is there too.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LimitRange(pub BTreeMap<String, Bounds>);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Bounds {
    pub min: Quantity,
    pub max: Option<Quantity>,
    /// For the sum over the pod.
    pub pod_max: Option<Quantity>,
    /// Of limit to request. A container that keeps to the pod's ratio cannot take the pod above it.
    pub ratio: Option<Quantity>,
}

impl LimitRange {
    pub fn read(range: core::LimitRange) -> Option<Self> {
        let mut read = Self::default();
        for item in range
            .spec?
            .limits
            .iter()
            .filter(|item| ["Container", "Pod"].contains(&item.type_.as_str()))
        {
            let maps = [
                &item.min,
                &item.max,
                &item.max_limit_request_ratio,
                &item.default,
                &item.default_request,
            ];
            for name in maps.into_iter().flatten().flat_map(BTreeMap::keys) {
                let of =
                    |map: &Option<BTreeMap<String, resource::Quantity>>| Quantity::parse(&map.as_ref()?.get(name)?.0);
                let mut bounds = Bounds {
                    ratio: of(&item.max_limit_request_ratio),
                    ..Bounds::default()
                };
                match item.type_.as_str() {
                    "Pod" => bounds.pod_max = of(&item.max),
                    _ => (bounds.min, bounds.max) = (of(&item.min).unwrap_or_default(), of(&item.max)),
                }
                read.narrow(name, bounds);
            }
        }
        Some(read)
    }

    /// What all of the namespace's ranges allow together.
    pub fn of_namespace(all: &Items<Self>, namespace: &str) -> Self {
        let (start, mut merged) = (format!("{namespace}/"), Self::default());
        let ranges = all
            .range(std::sync::Arc::from(start.as_str())..)
            .take_while(|(key, _)| key.starts_with(&start));
        ranges
            .flat_map(|(_, range)| &range.0)
            .for_each(|(name, bounds)| merged.narrow(name, *bounds));
        merged
    }

    fn narrow(&mut self, name: &str, other: Bounds) {
        let lower = |a: Option<Quantity>, b: Option<Quantity>| a.into_iter().chain(b).min();
        let own = self.0.entry(name.to_owned()).or_default();
        *own = Bounds {
            min: own.min.max(other.min),
            max: lower(own.max, other.max),
            pod_max: lower(own.pod_max, other.pod_max),
            ratio: lower(own.ratio, other.ratio),
        };
    }
}
