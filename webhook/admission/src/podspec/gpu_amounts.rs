//! The API server's own checks of a pod's GPUs. It validates the pod after we have taken them out, so it cannot make them.

use common::api::request::Request;
use common::text::one_line;
use serde_json::Value;

use super::json::{containers, text};
use super::resources::quantity;
use crate::LimitRange;
use crate::settings::GpuResource;

/// What is wrong with the first amount that Kubernetes would not take for an extended resource.
pub(super) fn problem(pod: &Value, known: &[GpuResource]) -> Option<String> {
    containers(pod).find_map(|container| {
        let problem = known
            .iter()
            .find_map(|it| problem_of(&container["resources"], &it.resource))?;
        Some(format!("container {} {problem}", one_line(text(&container["name"]))))
    })
}

fn problem_of(resources: &Value, resource: &str) -> Option<String> {
    let [request, limit] = ["requests", "limits"].map(|kind| &resources[kind][resource]);
    let is_whole = |amount: &Value| amount.is_null() || quantity(amount).is_some_and(|it| it.thousandths() % 1000 == 0);
    let shown = |amount: &Value| one_line(amount.to_string().trim_matches('"'));
    if let Some(amount) = [limit, request].into_iter().find(|amount| !is_whole(amount)) {
        return Some(format!(
            "asks for {} of {resource}: use a whole number, 0 or more",
            shown(amount)
        ));
    }
    match (quantity(request)?, quantity(limit)) {
        (_, None) => Some(format!(
            "requests {resource} and has no limit on it: put the amount under limits"
        )),
        (requested, Some(limited)) if requested != limited => Some(format!(
            "requests {} of {resource} and has a limit of {}: make them equal, or set only the limit",
            shown(request),
            shown(limit)
        )),
        _ => None,
    }
}

/// What a key adds counts too.
pub(crate) fn check_range(request: &Request, range: &LimitRange, known: &[GpuResource]) -> Result<(), String> {
    for GpuResource { resource, .. } in known {
        let Some(bounds) = range.0.get(resource) else { continue };
        if bounds.min.whole() > 0 {
            return Err(format!(
                "the namespace's LimitRange wants at least {} of {resource} in each container, and the containers of \
                 a pod under Slurm have none in their resources: have that minimum removed",
                bounds.min.whole()
            ));
        }
        let Some(gpus) = request.gpus.as_ref().filter(|gpus| gpus.resource == *resource) else {
            continue;
        };
        let of_containers = gpus
            .shares
            .iter()
            .map(|(name, share)| (Some(name), share.count.into(), bounds.max));
        for (container, count, max) in of_containers.chain([(None, gpus.gres.count, bounds.pod_max)]) {
            if let Some(max) = max
                .map(|max| max.thousandths() / 1000)
                .filter(|max| u128::from(count) > *max)
            {
                let who = container.map_or("the pod".to_owned(), |name| format!("container {}", one_line(name)));
                return Err(format!(
                    "{who} asks for {count} of {resource}, and the namespace's LimitRange allows it {max}: ask for fewer"
                ));
            }
        }
    }
    Ok(())
}
