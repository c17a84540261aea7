//! `--enforce-memory`: gives the containers limits that come to the job's memory.

use common::api::keys::Key;
use common::api::request::Request;
use common::units::quantity::Quantity;
use serde_json::Value;

use crate::AdmissionInputs;
use crate::podspec::json::{self, list};
use crate::podspec::resources::{self, is_sidecar};

const LIMIT: [&str; 3] = ["resources", "limits", "memory"];
const REQUEST: [&str; 3] = ["resources", "requests", "memory"];
const MIB: u64 = 1 << 20;
/// For a container that requests nothing, where the others leave nothing. To the kubelet, 0 is no limit.
const SMALLEST: u64 = 32 * MIB;

/// A pod that asks for no memory asks for Slurm's default by number, so that the grant is known now.
pub(crate) fn enforce(
    pod: &mut Value,
    request: &mut Request,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) {
    if !inputs.settings.enforce_memory || inputs.settings.omit_memory {
        return;
    }
    let Some(mib) = request.memory_mib.or_else(|| default_mib(request, inputs)) else {
        let key = Key::Mem.qualified();
        return warnings.push(format!(
            "the pod gets no memory limit, since Slurm's default is the whole node or is not known: set {key}"
        ));
    };
    let overhead = bytes(&pod["spec"]["overhead"]["memory"]).unwrap_or(0);
    let granted = mib.saturating_mul(MIB).saturating_sub(overhead);
    if json::entries(&pod["spec"]["resources"]).next().is_some() {
        lower(&mut pod["spec"], granted);
        let limit = bytes(json::at(&pod["spec"], &LIMIT)).unwrap_or(granted);
        // No container's limit may be above its pod's.
        let limited = json::containers_mut(pod).filter(|container| !json::at(container, &LIMIT).is_null());
        limited.for_each(|container| lower(container, limit));
    } else {
        share(pod, granted);
    }
    request.memory_mib = Some(mib.max(resources::effective(&pod["spec"], "memory").mebibytes()));
}

fn default_mib(request: &Request, inputs: &AdmissionInputs<'_>) -> Option<u64> {
    let partition = inputs.partitions_for(request).min_by_key(|it| !it.default)?;
    partition.default_memory.mib_for(request)
}

/// Each keeps its request. The rest goes in equal parts to those that request nothing, or else to all that can use it.
fn share(pod: &mut Value, granted: u64) {
    let spec = &pod["spec"];
    let lasting = || {
        list(&spec["initContainers"])
            .iter()
            .filter(|init| is_sidecar(init))
            .chain(list(&spec["containers"]))
    };
    let rest = lasting().fold(granted, |rest, container| rest.saturating_sub(requested(container)));
    let is_any_unsized = lasting().any(|container| requested(container) == 0);
    let takes_part = |container: &Value| match is_any_unsized {
        true => requested(container) == 0,
        false => limit(container) > requested(container),
    };
    let part = rest / lasting().filter(|container| takes_part(container)).count().max(1) as u64;
    let wanted = |container: &Value| requested(container).saturating_add(if takes_part(container) { part } else { 0 });
    let mut left = granted;
    for init in json::items_mut(pod, &["spec", "initContainers"]) {
        // An init container runs beside the sidecars before it, and nothing else.
        if is_sidecar(init) {
            lower(init, wanted(init));
            left = left.saturating_sub(limit(init));
        } else {
            lower(init, left);
        }
    }
    json::items_mut(pod, &["spec", "containers"]).for_each(|app| lower(app, wanted(app)));
}

fn bytes(amount: &Value) -> Option<u64> {
    resources::quantity(amount)
        .map(Quantity::whole)
        .filter(|bytes| *bytes > 0)
}

fn requested(holder: &Value) -> u64 {
    resources::requested(holder, "memory").map_or(0, Quantity::whole)
}

fn limit(holder: &Value) -> u64 {
    bytes(json::at(holder, &LIMIT)).unwrap_or(u64::MAX)
}

fn lower(holder: &mut Value, wanted: u64) {
    let wanted = match requested(holder) {
        0 => (wanted - wanted % MIB).max(SMALLEST),
        requested => wanted.max(requested),
    };
    if wanted < limit(holder) {
        let text = if wanted % MIB == 0 {
            format!("{}Mi", wanted / MIB)
        } else {
            wanted.to_string()
        };
        *json::make(holder, &LIMIT) = text.into();
    }
}

/// For a manifest that is applied again: it has no limit where we set one, or a higher one.
pub(crate) fn restore(holder: &mut Value, old: &Value) {
    let is_same_request = [0, requested(old)].contains(&requested(holder));
    if is_same_request && limit(holder) > limit(old) {
        for path in [LIMIT, REQUEST]
            .into_iter()
            .filter(|path| !json::at(old, path).is_null())
        {
            json::make(holder, &path).clone_from(json::at(old, &path));
        }
    }
}
