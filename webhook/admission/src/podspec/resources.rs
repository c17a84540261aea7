//! What a pod's resources come to, by Kubernetes' rules.

use std::collections::{BTreeMap, BTreeSet};

use common::api::VENDORS_GPUS;
use common::api::request::Share;
use common::units::quantity::Quantity;
use serde_json::Value;

use super::json::{containers, entries, list, text};
use crate::settings::Settings;

/// A request defaults to the limit. The API server has applied that to a pod, but not to a template.
pub(crate) fn requested(holder: &Value, resource: &str) -> Option<Quantity> {
    ["requests", "limits"]
        .iter()
        .find_map(|kind| quantity(&holder["resources"][kind][resource]))
}

pub(crate) fn quantity(value: &Value) -> Option<Quantity> {
    match value {
        Value::String(text) => Quantity::parse(text),
        Value::Number(number) => Quantity::parse(&number.to_string()),
        _ => None,
    }
}

pub(crate) fn is_sidecar(init_container: &Value) -> bool {
    common::k8s::is_sidecar(init_container["restartPolicy"].as_str())
}

/// The most that the containers which run together come to.
fn at_once(spec: &Value, of: impl Fn(&Value) -> Quantity) -> Quantity {
    let (mut lasting, mut peak) = (Quantity::default(), Quantity::default());
    for container in list(&spec["initContainers"]) {
        peak = peak.max(lasting + of(container));
        if is_sidecar(container) {
            lasting = lasting + of(container);
        }
    }
    peak.max(
        list(&spec["containers"])
            .iter()
            .fold(lasting, |sum, container| sum + of(container)),
    )
}

/// The most that the pod says it may use: by its limits, and by its requests where it has none.
pub(crate) fn ceiling(spec: &Value, resource: &str) -> Quantity {
    let of = |holder: &Value| {
        let amounts = ["requests", "limits"].map(|kind| quantity(&holder["resources"][kind][resource]));
        amounts.into_iter().flatten().max().unwrap_or_default()
    };
    at_once(spec, of).max(of(spec))
}

/// What a pod's limits let it use.
pub(crate) struct Bound<'a> {
    pub amount: Quantity,
    /// A container that no limit binds. It counts with its request.
    pub unlimited: Option<&'a str>,
}

pub(crate) fn bound<'a>(spec: &'a Value, resource: &str) -> Bound<'a> {
    // To the kubelet, a limit of 0 is none.
    let limit = |holder: &Value| quantity(&holder["resources"]["limits"][resource]).filter(|it| it.thousandths() > 0);
    let mut all = list(&spec["containers"]).iter().chain(list(&spec["initContainers"]));
    let unlimited = all.find(|container| limit(container).is_none());
    let (amount, unlimited) = match (limit(spec), unlimited) {
        (Some(of_pod), Some(_)) => (of_pod, None),
        (Some(of_pod), None) => (at_once(spec, |it| limit(it).unwrap_or_default()).min(of_pod), None),
        (None, unlimited) => (ceiling(spec, resource), unlimited),
    };
    let overhead = quantity(&spec["overhead"][resource]).filter(|_| amount.thousandths() > 0);
    Bound {
        amount: amount + overhead.unwrap_or_default(),
        unlimited: unlimited.map(|container| text(&container["name"])),
    }
}

/// The most that the pod needs at any time.
pub(crate) fn effective(spec: &Value, resource: &str) -> Quantity {
    let containers = at_once(spec, |container| requested(container, resource).unwrap_or_default());
    let pod_level = quantity(&spec["resources"]["requests"][resource]);
    let pod_limit = quantity(&spec["resources"]["limits"][resource]).filter(|_| containers == Quantity::default());
    pod_level.or(pod_limit).unwrap_or(containers) + quantity(&spec["overhead"][resource]).unwrap_or_default()
}

/// Gives each container its slice of the job's GPUs, and tells how many the job needs.
///
/// Containers that run together get different GPUs. If the keys ask for more than the containers do, the first
/// container that asked gets the rest. If only the keys ask, `by_key` or else all containers share them.
pub(crate) fn share_gpus(
    spec: &Value,
    resource: &str,
    at_least: u32,
    by_key: &[String],
) -> (u32, BTreeMap<String, Share>) {
    let init = list(&spec["initContainers"])
        .iter()
        .map(|container| (container, is_sidecar(container)));
    let all: Vec<_> = init
        .chain(list(&spec["containers"]).iter().map(|container| (container, true)))
        .collect();
    let asked = |container| requested(container, resource).map_or(0, |q| u32::try_from(q.whole()).unwrap_or(u32::MAX));
    let lay_out = |favourite: &str, extra: u32| {
        let (mut first, mut total, mut shares) = (0u32, 0, BTreeMap::new());
        for (container, lasts) in all.iter().filter(|(container, _)| asked(container) > 0) {
            let (name, asked) = (text(&container["name"]), asked(container));
            let count = if name == favourite {
                asked.saturating_add(extra)
            } else {
                asked
            };
            shares.insert(name.to_owned(), Share { first, count, asked });
            total = first.saturating_add(count).max(total);
            first = if *lasts { first.saturating_add(count) } else { first };
        }
        (total, shares, first)
    };
    let (total, shares, lasting) = lay_out("", 0);
    if total >= at_least {
        return (total, shares);
    }
    let apps_first = list(&spec["containers"]).iter().chain(list(&spec["initContainers"]));
    match apps_first
        .clone()
        .find(|container| asked(container) > 0)
        .map(|container| text(&container["name"]))
    {
        Some(favourite) => {
            let end = shares
                .get(favourite)
                .map_or(0, |share| share.first.saturating_add(share.count));
            let (total, shares, _) = lay_out(favourite, at_least - lasting.max(end));
            (total, shares)
        }
        None => {
            let names = apps_first.map(|container| text(&container["name"]).to_owned());
            let sharers = names.filter(|name| by_key.is_empty() || by_key.contains(name));
            let all = Share {
                first: 0,
                count: at_least,
                asked: 0,
            };
            (at_least, sharers.map(|name| (name, all)).collect())
        }
    }
}

/// Whether the pod's QoS class rests on every container having equal requests and limits.
pub(crate) fn is_guaranteed(container: &Value) -> bool {
    ["cpu", "memory"].iter().all(|resource| {
        let limit = quantity(&container["resources"]["limits"][resource]);
        limit > Some(Quantity::default()) && limit == requested(container, resource)
    })
}

/// The GPUs of every kind that the containers ask for.
pub(crate) fn gpus_of(pod: &Value, settings: &Settings) -> u64 {
    let is_gpu = |name: &&str| VENDORS_GPUS.iter().any(|start| name.starts_with(start)) || settings.maps(name);
    let amounts =
        containers(pod).flat_map(|container| ["requests", "limits"].map(|kind| &container["resources"][kind]));
    let names: BTreeSet<_> = amounts
        .flat_map(entries)
        .map(|(name, _)| name.as_str())
        .filter(is_gpu)
        .collect();
    // No real pod has as many kinds, and each costs a pass over the containers.
    let counted = names.iter().take(16).map(|name| ceiling(&pod["spec"], name).whole());
    counted.fold(names.len().saturating_sub(16) as u64, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn container(name: &str, amount: &str) -> Value {
        let policy = name.starts_with("sidecar").then_some("Always");
        json!({ "name": name, "restartPolicy": policy, "resources": { "limits": { "x": amount } } })
    }

    fn spec() -> Value {
        json!({
            "initContainers": [container("early", "3"), container("sidecar", "1"), container("late", "4")],
            "containers": [container("a", "1"), container("b", "2"), container("none", "0")],
        })
    }

    #[test]
    fn an_init_container_counts_with_the_sidecars_before_it() {
        assert_eq!(effective(&spec(), "x").whole(), 5);
    }

    #[test]
    fn the_sum_is_rounded_once() {
        let spec =
            json!({ "containers": [container("a", "400m"), container("b", "400m")], "overhead": { "x": "200m" } });
        assert_eq!(effective(&spec, "x").whole(), 1);
    }

    #[test]
    fn a_pod_level_request_replaces_the_containers() {
        let mut spec = spec();
        spec["resources"] = json!({ "requests": { "x": "8" } });
        spec["overhead"] = json!({ "x": "1" });
        assert_eq!(effective(&spec, "x").whole(), 9);
    }

    fn slices(at_least: u32) -> (u32, String) {
        let (total, shares) = share_gpus(&spec(), "x", at_least, &[]);
        (
            total,
            shares
                .iter()
                .map(|(name, share)| format!("{name}:{}+{} ", share.first, share.count))
                .collect(),
        )
    }

    #[test]
    fn containers_that_run_together_get_different_gpus() {
        assert_eq!(slices(2), (5, "a:1+1 b:2+2 early:0+3 late:1+4 sidecar:0+1 ".into()));
    }

    #[test]
    fn what_a_key_adds_goes_to_the_first_app_that_asked() {
        assert_eq!(slices(7), (7, "a:1+4 b:5+2 early:0+3 late:1+4 sidecar:0+1 ".into()));
    }
}
