//! How a pod's containers ended. Its phase tells that only when the shim has gone too, which is too late for the job.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, PodSpec, PodStatus};

use super::restart::{self, is_sidecar};
use crate::api::request::Request;
use crate::api::{Cause, Outcome};

/// Nothing while any may still run. Of several failures, the first counts.
pub(super) fn read(spec: &PodSpec, status: &PodStatus, request: &Request) -> Option<Outcome> {
    let last_end = |container: &ContainerStatus| {
        let end = container.state.as_ref()?.terminated.as_ref()?;
        (!restart::follows(spec, request, &container.name, end.exit_code)).then(|| of(end))
    };
    let apps = status.container_statuses.as_ref().filter(|apps| !apps.is_empty())?;
    let runs_to_its_end = |status: &&ContainerStatus| {
        let mut inits = spec.init_containers.iter().flatten();
        !inits.any(|init| init.name == status.name && is_sidecar(init.restart_policy.as_deref()))
    };
    let inits = status.init_container_statuses.iter().flatten().filter(runs_to_its_end);
    let failed_init = inits.filter_map(last_end).find(|init| init.code != 0);
    let all_apps: Option<Vec<_>> = apps.iter().map(last_end).collect();
    failed_init.or_else(|| all_apps?.into_iter().min_by_key(|app| (app.code == 0, app.at)))
}

fn of(end: &ContainerStateTerminated) -> Outcome {
    let is_oom = end.exit_code != 0 && end.reason.as_deref() == Some("OOMKilled");
    Outcome {
        at: end.finished_at.as_ref().map_or(0, |time| time.0.as_second().max(0)),
        code: end.exit_code.try_into().unwrap_or(u8::MAX),
        cause: if is_oom { Cause::OutOfMemory } else { Cause::Exited },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Each container is its exit code and the second of its end, or still runs.
    fn line(policy: &str, inits: &[Option<(i32, u8)>], apps: &[Option<(i32, u8)>]) -> String {
        let statuses = |kind: &str, ends: &[Option<(i32, u8)>]| -> Value {
            let each = ends.iter().enumerate().map(|(name, end)| {
                let state = end.map_or(json!({ "running": {} }), |(code, second)| {
                    let reason = if code == 137 { "OOMKilled" } else { "Error" };
                    json!({ "terminated": { "exitCode": code, "reason": reason, "finishedAt": format!("1970-01-01T00:00:0{second}Z") } })
                });
                json!({ "name": format!("{kind}{name}"), "state": state })
            });
            each.collect()
        };
        let spec =
            json!({ "restartPolicy": policy, "initContainers": [{ "name": "init0", "restartPolicy": "Always" }] });
        let status =
            json!({ "initContainerStatuses": statuses("init", inits), "containerStatuses": statuses("app", apps) });
        let outcome = read(
            &from_value(spec).unwrap(),
            &from_value(status).unwrap(),
            &Request::default(),
        );
        outcome.map(|it| it.to_string()).unwrap_or_default()
    }

    #[test]
    fn a_pod_ends_with_the_first_failure_of_a_container_that_is_no_sidecar() {
        assert_eq!(line("Never", &[Some((9, 1))], &[Some((0, 2))]), "2 0 Exited");
        assert_eq!(
            line("Never", &[], &[Some((0, 1)), Some((1, 3)), Some((137, 2))]),
            "2 137 OOMKilled"
        );
        assert_eq!(line("Never", &[None, Some((7, 1))], &[None]), "1 7 Exited");
        assert_eq!(line("Never", &[], &[Some((-1, 1))]), "1 255 Exited");
    }

    #[test]
    fn a_pod_that_may_run_again_has_no_outcome() {
        assert_eq!(line("Never", &[], &[Some((7, 1)), None]), "");
        assert_eq!(line("OnFailure", &[], &[Some((7, 1))]), "");
        assert_eq!(line("Always", &[], &[Some((0, 1))]), "");
        assert_eq!(line("OnFailure", &[], &[Some((0, 1))]), "1 0 Exited");
    }

    /// The outcome's code, once the one container with a policy of its own has exited.
    fn code(pods_policy: &str, is_init: bool, policy: &str, rules: &Value, exit_code: i32) -> Option<u8> {
        let own = json!([{ "name": "own", "restartPolicy": policy }]);
        let ended = json!([{ "name": "own", "state": { "terminated": { "exitCode": exit_code } } }]);
        let (mut spec, status) = match is_init {
            true => (
                json!({ "initContainers": own }),
                json!({ "initContainerStatuses": ended, "containerStatuses": [{ "name": "main" }] }),
            ),
            false => (json!({ "containers": own }), json!({ "containerStatuses": ended })),
        };
        spec["restartPolicy"] = pods_policy.into();
        let request = from_value(json!({ "restartRules": { "own": rules } })).unwrap();
        read(&from_value(spec).unwrap(), &from_value(status).unwrap(), &request).map(|it| it.code)
    }

    #[test]
    fn a_containers_own_policy_and_rules_come_before_the_pods() {
        let none = &json!([]);
        assert_eq!(code("Never", true, "Never", none, 7), Some(7));
        assert_eq!(code("Always", true, "Never", none, 7), Some(7));
        assert_eq!(code("Never", true, "OnFailure", none, 7), None);
        assert_eq!(code("OnFailure", false, "Never", none, 7), Some(7));
        assert_eq!(code("Never", false, "Always", none, 0), None);
        for (operator, expected) in [("In", [None, Some(7)]), ("NotIn", [Some(42), None])] {
            let rules = json!([{ "operator": operator, "values": [42] }]);
            assert_eq!(
                [42, 7].map(|exit| code("Never", false, "Never", &rules, exit)),
                expected
            );
        }
    }
}
