//! What a pod's liveness probes mean for freezing it.

use k8s_openapi::api::core::v1::{PodSpec, Probe};

/// For the agent to see the suspension, and then to thaw the pod.
const MARGIN: u64 = 2;

/// Nothing if no probe sets a limit. A command cannot be run in a frozen container, which the kubelet does not count as a
/// failure. A probe by the network fails, and the last failure that is allowed can come within so long.
pub(super) fn longest_freeze_seconds(spec: &PodSpec) -> Option<u64> {
    let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let probes = containers.filter_map(|container| container.liveness_probe.as_ref());
    let seconds = |probe: &Probe| {
        let failures = probe.failure_threshold.unwrap_or(3).max(1).unsigned_abs() - 1;
        (u64::from(failures) * u64::from(probe.period_seconds.unwrap_or(10).unsigned_abs())).saturating_sub(MARGIN)
    };
    probes.filter(|probe| probe.exec.is_none()).map(seconds).min()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_first_probe_by_the_network_to_fail_sets_the_limit() {
        let longest = |probes: &[&Value]| {
            let containers = probes
                .iter()
                .map(|probe| json!({ "name": "a", "livenessProbe": probe }));
            longest_freeze_seconds(
                &serde_json::from_value(json!({ "containers": Vec::from_iter(containers) })).unwrap(),
            )
        };
        let command = json!({ "exec": { "command": ["true"] }, "failureThreshold": 1 });
        let usual = json!({ "httpGet": { "port": 80 } });
        let patient = json!({ "tcpSocket": { "port": 80 }, "failureThreshold": 61, "periodSeconds": 60 });
        assert_eq!(longest(&[&command, &Value::Null]), None);
        assert_eq!(longest(&[&command, &patient]), Some(3598));
        assert_eq!(longest(&[&patient, &usual]), Some(18));
    }
}
