//! Which containers are sidecars, and which the kubelet starts again.

use k8s_openapi::api::core::v1::PodSpec;

use crate::api::request::Request;

/// By an init container's `restartPolicy`. With any other it runs to its end before the next starts.
pub fn is_sidecar(restart_policy: Option<&str>) -> bool {
    restart_policy == Some("Always")
}

/// For a container that is no sidecar. Its rules come first, then its own policy, then the pod's.
pub(super) fn follows(spec: &PodSpec, request: &Request, name: &str, exit_code: i32) -> bool {
    let mut rules = request.restart_rules.get(name).into_iter().flatten();
    if rules.any(|codes| codes.contain(exit_code)) {
        return true;
    }
    let init = spec.init_containers.iter().flatten().find(|it| it.name == name);
    let container = init.or_else(|| spec.containers.iter().find(|it| it.name == name));
    let own = container.and_then(|it| it.restart_policy.as_deref());
    match own.or(spec.restart_policy.as_deref()) {
        Some("Never") => false,
        Some("OnFailure") => exit_code != 0,
        _ => exit_code != 0 || init.is_none(),
    }
}
