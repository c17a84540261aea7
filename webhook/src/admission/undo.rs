//! Takes an earlier injection out of a new pod: a restore, a copy, our own output again, or a forgery.

use common::keys::{GATE, mark};
use common::protocol::{SHIM_CONTAINER, WAIT_CONTAINER, env};
use common::request::Request;
use serde_json::Value;

use super::affinity;
use super::containers::{POD_VOLUME, STATE_VOLUME};
use super::json::{self, list, text};

/// Tells whether the pod had a shim.
pub fn undo(pod: &mut Value) -> bool {
    let shim = list(&pod["spec"]["initContainers"]).iter().find(|container| container["name"] == SHIM_CONTAINER);
    let had_shim = shim.is_some();
    let stored = shim.and_then(|shim| list(&shim["env"]).iter().find(|variable| variable["name"] == env::REQUEST));
    if let Some(request) = stored.and_then(|stored| serde_json::from_str::<Request>(text(&stored["value"])).ok()) {
        let pinned = pod["metadata"]["annotations"][mark::PINNED].as_str().map(str::to_owned);
        affinity::remove(pod, &request, pinned.as_deref());
        restore_gpus(pod, &request);
    }
    let is_not = |names: &[&str], item: &Value| !names.contains(&text(&item["name"]));
    json::retain_items(pod, &["spec", "initContainers"], |item| is_not(&[SHIM_CONTAINER, WAIT_CONTAINER], item));
    json::retain_items(pod, &["spec", "volumes"], |item| !had_shim || is_not(&[POD_VOLUME, STATE_VOLUME], item));
    json::retain_items(pod, &["spec", "schedulingGates"], |item| is_not(&[GATE], item));
    json::retain_names(pod, &["metadata", "labels"], |name| name != mark::STATUS);
    json::retain_names(pod, &["metadata", "annotations"], |name| !mark::is_ours(name));
    for container in json::containers_mut(pod).filter(|_| had_shim) {
        json::retain_items(container, &["env"], |variable| !is_ours(variable));
    }
    had_shim
}

fn is_ours(variable: &Value) -> bool {
    let path = text(&variable["valueFrom"]["fieldRef"]["fieldPath"]).trim_start_matches("metadata.annotations['");
    path.starts_with(mark::GPUS)
        || path.strip_prefix(mark::ENV).is_some_and(|rest| rest.starts_with(text(&variable["name"])))
}

fn restore_gpus(pod: &mut Value, request: &Request) {
    let Some(gpus) = &request.gpus else { return };
    for container in json::containers_mut(pod) {
        let Some(share) = gpus.shares.get(text(&container["name"])).filter(|share| share.asked > 0) else { continue };
        for kind in ["requests", "limits"] {
            let amounts = json::make_object(container, &["resources", kind]);
            amounts.entry(&gpus.resource).or_insert(share.asked.to_string().into());
        }
    }
}
