//! Takes an earlier injection out of a new pod: a restore, a copy, our own output again, or a forgery.

use common::api::keys::{GATE, annotation};
use common::api::protocol::{POD_VOLUME, SHIM_CONTAINER, STATE_VOLUME, WAIT_CONTAINER, env};
use common::api::request::Request;
use common::k8s::bypass::is_our_variable;
use serde_json::Value;

use super::{affinity, claims, grace, grant_mount};
use crate::podspec::json::{self, text};
use crate::podspec::request::LONGEST_LIST;
use crate::podspec::{named, resources};

/// Tells whether the pod had a shim.
pub(crate) fn undo(pod: &mut Value) -> bool {
    let had_shim = shim_of(pod).is_some();
    if let Some(request) = stored_request(pod) {
        affinity::remove(pod, &request);
        restore_gpus(pod, &request);
        claims::remove(pod, &request);
        grace::restore(pod, &request);
    }
    affinity::allow_shared_nodes(pod);
    let is_not = |names: &[&str], item: &Value| !names.contains(&text(&item["name"]));
    json::retain_items(pod, &["spec", "initContainers"], |item| {
        is_not(&[SHIM_CONTAINER, WAIT_CONTAINER], item)
    });
    json::retain_items(pod, &["spec", "volumes"], |item| {
        !had_shim || is_not(&[POD_VOLUME, STATE_VOLUME], item)
    });
    json::retain_items(pod, &["spec", "schedulingGates"], |item| is_not(&[GATE], item));
    json::retain_names(pod, &["metadata", "labels"], |name| name != annotation::STATUS);
    json::retain_names(pod, &["metadata", "annotations"], |name| !annotation::is_ours(name));
    for container in json::containers_mut(pod).filter(|_| had_shim) {
        json::retain_items(container, &["env"], |variable| !is_our_variable(variable));
        grant_mount::remove(container);
    }
    had_shim
}

fn shim_of(pod: &Value) -> Option<&Value> {
    named(&pod["spec"]["initContainers"], SHIM_CONTAINER)
}

/// One that is larger than any we would write is forged, and undoing it could multiply it by the pod's size.
fn stored_request(pod: &Value) -> Option<Request> {
    let stored = named(&shim_of(pod)?["env"], env::REQUEST)?;
    let request: Request = serde_json::from_str(text(&stored["value"])).ok()?;
    let texts = request
        .partition
        .iter()
        .chain(request.gpus.iter().map(|gpus| &gpus.resource))
        .chain(request.claims().iter().flat_map(|claim| &claim.template_name));
    let is_plausible = texts
        .map(String::len)
        .chain([request.gres.len(), request.claims().len()])
        .all(|length| length <= LONGEST_LIST);
    is_plausible.then_some(request)
}

fn restore_gpus(pod: &mut Value, request: &Request) {
    let Some(gpus) = &request.gpus else { return };
    for container in json::containers_mut(pod) {
        let Some(share) = gpus
            .shares
            .get(text(&container["name"]))
            .filter(|share| share.asked > 0)
        else {
            continue;
        };
        for kind in ["requests", "limits"] {
            let amount = json::make(container, &["resources", kind, &gpus.resource]);
            // Under a LimitRange we leave a 0.
            if resources::quantity(amount).is_none_or(|amount| amount.whole() == 0) {
                *amount = share.asked.to_string().into();
            }
        }
    }
}
