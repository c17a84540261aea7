//! How a pod's containers ended. Its phase tells that only when the shim has gone too, which is too late for the job.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, PodSpec, PodStatus};

use crate::api::{Cause, Outcome};

/// Nothing while any may still run. Of several failures, the first counts.
pub(super) fn read(spec: &PodSpec, status: &PodStatus) -> Option<Outcome> {
    fn end(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
        container.state.as_ref()?.terminated.as_ref()
    }
    let apps = status.container_statuses.as_ref().filter(|apps| !apps.is_empty())?;
    let is_sidecar = |name: &str| {
        let mut inits = spec.init_containers.iter().flatten();
        inits.any(|init| init.name == name && init.restart_policy.is_some())
    };
    let inits = status
        .init_container_statuses
        .iter()
        .flatten()
        .filter(|init| !is_sidecar(&init.name));
    let failed_init = inits.filter_map(end).map(of).find(|init| init.code != 0);
    let all_apps: Option<Vec<_>> = apps.iter().map(|app| end(app).map(of)).collect();
    let of_apps = all_apps.and_then(|all| all.into_iter().min_by_key(|app| (app.code == 0, app.at)));
    match spec.restart_policy.as_deref() {
        Some("Never") => failed_init.or(of_apps),
        Some("OnFailure") => of_apps.filter(|outcome| outcome.code == 0),
        _ => None,
    }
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
        let statuses = |ends: &[Option<(i32, u8)>]| -> Value {
            let each = ends.iter().enumerate().map(|(name, end)| {
                let state = end.map_or(json!({ "running": {} }), |(code, second)| {
                    let reason = if code == 137 { "OOMKilled" } else { "Error" };
                    json!({ "terminated": { "exitCode": code, "reason": reason, "finishedAt": format!("1970-01-01T00:00:0{second}Z") } })
                });
                json!({ "name": name.to_string(), "state": state })
            });
            each.collect()
        };
        let spec = json!({ "restartPolicy": policy, "initContainers": [{ "name": "0", "restartPolicy": "Always" }] });
        let status = json!({ "initContainerStatuses": statuses(inits), "containerStatuses": statuses(apps) });
        let outcome = read(&from_value(spec).unwrap(), &from_value(status).unwrap());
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
}
