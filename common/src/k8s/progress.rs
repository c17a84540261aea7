//! How far a pod's app has come, by the kubelet's status.

use k8s_openapi::api::core::v1::{ContainerStatus, PodSpec, PodStatus};

use super::restart;
use crate::Epoch;
use crate::api::protocol::{SHIM_CONTAINER, WAIT_CONTAINER};
use crate::api::request::Request;

/// The kubelet's words for a container that it is still setting up, which includes pulling its image.
const SETTING_UP: [&str; 2] = ["ContainerCreating", "PodInitializing"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Progress {
    /// The shim has not let the user's containers start.
    #[default]
    Waiting,
    /// An image is being pulled, an init container runs, or the containers have done their work.
    Preparing,
    /// A container cannot start for the first time, for this reason of the kubelet's.
    Stuck(String),
    Running {
        since: Epoch,
    },
    /// It has run, and waits to run again.
    Crashed,
}

impl Progress {
    /// The app is the containers that have GPUs, if any does, so that a proxy beside it does not count as work.
    pub(super) fn read(spec: &PodSpec, status: &PodStatus, request: &Request) -> Self {
        let is_ours = |it: &&ContainerStatus| [SHIM_CONTAINER, WAIT_CONTAINER].contains(&it.name.as_str());
        let (ours, inits): (Vec<_>, Vec<_>) = status.init_container_statuses.iter().flatten().partition(is_ours);
        let mains = status.container_statuses.iter().flatten();
        let has_gpus = |name: &str| request.gpus.as_ref().is_some_and(|gpus| gpus.shares.contains_key(name));
        let is_app = |it: &&ContainerStatus| has_gpus(&it.name) || !spec.containers.iter().any(|it| has_gpus(&it.name));
        let workers = inits
            .iter()
            .copied()
            .filter(|it| has_gpus(&it.name))
            .chain(mains.clone().filter(is_app));
        let running = workers.filter_map(|it| it.state.as_ref()?.running.as_ref());
        if let Some(since) = running
            .map(|it| it.started_at.as_ref().map_or(0, |time| time.0.as_second()))
            .min()
        {
            return Self::Running { since };
        }
        let has_passed = |it: &&ContainerStatus| {
            let end = it.state.as_ref().and_then(|state| state.terminated.as_ref());
            it.name == WAIT_CONTAINER && end.is_some_and(|end| end.exit_code == 0)
        };
        let otherwise = if ours.iter().any(has_passed) {
            Self::Preparing
        } else {
            Self::Waiting
        };
        let has_run = mains.clone().any(|it| {
            it.last_state.iter().any(|last| last.terminated.is_some())
                || it.state.iter().any(|state| state.waiting.is_none())
        });
        let is_main = |name: &str| spec.containers.iter().any(|it| it.name == name);
        let loops = |name: &str| is_main(name) && restart::follows(spec, request, name, 0);
        let failed = inits
            .into_iter()
            .chain(mains)
            .find_map(|it| Some((it, Self::of_failed(it, loops)?)));
        match failed {
            Some((init, Self::Crashed)) if !has_run => Self::Stuck(format!("container {} keeps crashing", init.name)),
            failed => failed.map_or(otherwise, |(_, progress)| progress),
        }
    }

    /// `loops` tells the containers that restart even after a success. The kubelet may show one as ended while it backs off.
    fn of_failed(container: &ContainerStatus, loops: impl Fn(&str) -> bool) -> Option<Self> {
        let state = container.state.as_ref().filter(|state| state.running.is_none())?;
        let waits_for = state.waiting.as_ref().and_then(|waiting| waiting.reason.as_deref());
        let last_end = state
            .terminated
            .as_ref()
            .or_else(|| container.last_state.as_ref()?.terminated.as_ref());
        let stuck = |why: &str| Some(Self::Stuck(format!("container {} is in {why}", container.name)));
        match (last_end, waits_for) {
            (Some(end), _) if end.reason.as_deref() == Some("StartError") => stuck("StartError"),
            (Some(end), None) if end.exit_code == 0 && !loops(&container.name) => None,
            (Some(_), _) => Some(Self::Crashed),
            (None, why) => why.filter(|why| !SETTING_UP.contains(why)).and_then(stuck),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn progress(main: &Value, last: &Value, wait: &Value) -> Progress {
        let status =
            |name: &str, state: &Value, last: &Value| json!({ "name": name, "state": state, "lastState": last });
        let proxy = status("proxy", &json!({ "running": {} }), &json!({}));
        let status = json!({
            "initContainerStatuses": [status(WAIT_CONTAINER, wait, &json!({}))],
            "containerStatuses": [proxy, status("main", main, last)],
        });
        let shares = json!({ "main": { "first": 0, "count": 1, "asked": 1 } });
        let gpus = json!({ "gres": { "name": "gpu", "count": 1 }, "resource": "", "variable": "", "shares": shares });
        Progress::read(
            &from_value(json!({ "containers": [{ "name": "proxy" }, { "name": "main" }] })).unwrap(),
            &from_value(status).unwrap(),
            &from_value(json!({ "gpus": gpus })).unwrap(),
        )
    }

    #[test]
    fn an_init_container_that_keeps_crashing_keeps_the_app_from_starting() {
        let status = json!({
            "initContainerStatuses": [{ "name": "fetch", "state": { "terminated": { "exitCode": 1 } } }],
            "containerStatuses": [{ "name": "main", "state": { "waiting": { "reason": "PodInitializing" } } }],
        });
        let progress = Progress::read(&PodSpec::default(), &from_value(status).unwrap(), &Request::default());
        assert_eq!(progress, Progress::Stuck("container fetch keeps crashing".into()));
    }

    #[test]
    fn a_pull_is_told_from_a_failure_and_a_proxy_is_no_work() {
        let waiting = |reason: &str| json!({ "waiting": { "reason": reason } });
        let ended = |code: i32, reason: &str| json!({ "terminated": { "exitCode": code, "reason": reason } });
        let (none, done, running) = (json!({}), ended(0, "Completed"), json!({ "running": {} }));
        let stuck = |why: &str| Progress::Stuck(format!("container main is in {why}"));
        for (main, last, wait, expected) in [
            (waiting("PodInitializing"), &none, &running, Progress::Waiting),
            (waiting("PodInitializing"), &none, &done, Progress::Preparing),
            (waiting("ImagePullBackOff"), &none, &done, stuck("ImagePullBackOff")),
            (
                waiting("CrashLoopBackOff"),
                &ended(128, "StartError"),
                &done,
                stuck("StartError"),
            ),
            (waiting("CrashLoopBackOff"), &done, &done, Progress::Crashed),
            (ended(1, "Error"), &none, &done, Progress::Crashed),
            (
                running.clone(),
                &ended(1, "Error"),
                &done,
                Progress::Running { since: 0 },
            ),
        ] {
            assert_eq!(progress(&main, last, wait), expected, "{main}");
        }
    }

    #[test]
    fn an_app_that_has_succeeded_counts_as_crashed_only_if_it_will_be_restarted() {
        let status = json!({ "containerStatuses": [{ "name": "main", "state": { "terminated": { "exitCode": 0 } } }] });
        let has_crashed = |policy: &str| {
            let spec = from_value(json!({ "restartPolicy": policy, "containers": [{ "name": "main" }] })).unwrap();
            Progress::read(&spec, &from_value(status.clone()).unwrap(), &Request::default()) == Progress::Crashed
        };
        assert_eq!(["Always", "OnFailure", "Never"].map(has_crashed), [true, false, false]);
    }
}
