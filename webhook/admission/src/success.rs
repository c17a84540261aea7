//! Fails a pod that Slurm stopped, where its kubelet reports it as `Succeeded` because the app exited with 0 on SIGTERM.
//!
//! The API server sends only such reports here, and takes none while we are down. The kubelet repeats them.

use common::Epoch;
use common::api::keys::annotation;
use common::api::protocol::SHIM_CONTAINER;
use common::api::{StopReason, stop_note};
use common::clock::timestamp;
use serde_json::{Value, json};

use crate::podspec::json::{self, list, text};

const DISRUPTION: &str = "DisruptionTarget";

pub(crate) fn correct(pod: &mut Value, old: &Value) {
    if pod["status"]["phase"] != "Succeeded" {
        return;
    }
    let ours = list(&old["status"]["conditions"]).iter().find(|condition| {
        condition["type"] == DISRUPTION && StopReason::from_event_reason(text(&condition["reason"])).is_some()
    });
    let Some(stopped_at) = noted_stop(pod)
        .chain(ours.and_then(|it| time(&it["lastTransitionTime"])))
        .min()
    else {
        return;
    };
    let apps = list(&pod["status"]["containerStatuses"]).iter();
    let finished_at = apps
        .filter_map(|app| time(&app["state"]["terminated"]["finishedAt"]))
        .max();
    // The app had done its work, and only its kubelet was late.
    if finished_at.is_some_and(|at| at < stopped_at) {
        return;
    }
    let job = text(&old["metadata"]["annotations"][annotation::JOB_ID]).parse();
    let condition = ours.cloned().unwrap_or_else(|| {
        json!({
            "type": DISRUPTION, "status": "True", "lastTransitionTime": timestamp(stopped_at),
            "reason": StopReason::Ended.event_reason(), "message": StopReason::Ended.describe(job.unwrap_or_default()),
        })
    });
    let status = json::make_object(pod, &["status"]);
    status.insert("phase".into(), "Failed".into());
    status.extend(["reason", "message"].map(|field| (field.to_owned(), condition[field].clone())));
    let conditions = json::make_list(pod, &["status", "conditions"]);
    match conditions.iter_mut().find(|other| other["type"] == DISRUPTION) {
        Some(other) => *other = condition,
        None => conditions.push(condition),
    }
}

fn noted_stop(pod: &Value) -> impl Iterator<Item = Epoch> {
    let inits = list(&pod["status"]["initContainerStatuses"]).iter();
    let shim = inits.filter(|init| init["name"] == SHIM_CONTAINER);
    let runs = shim.flat_map(|shim| [&shim["state"], &shim["lastState"]]);
    runs.flat_map(|run| stop_note::times(text(&run["terminated"]["message"])))
}

fn time(value: &Value) -> Option<Epoch> {
    text(value).parse().ok().map(jiff::Timestamp::as_second)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reported(finished_at: Epoch, shim: &Value) -> Value {
        json!({ "status": {
            "phase": "Succeeded",
            "containerStatuses": [{ "state": { "terminated": { "exitCode": 0, "finishedAt": timestamp(finished_at) } } }],
            "initContainerStatuses": [shim],
        } })
    }

    fn corrected(mut pod: Value, old: &Value) -> Value {
        correct(&mut pod, old);
        pod
    }

    #[test]
    fn only_an_app_that_exited_before_the_first_note_has_succeeded() {
        let message = stop_note::line(130) + &stop_note::line(100);
        for run in ["state", "lastState"] {
            let shim = json!({ "name": SHIM_CONTAINER, run: { "terminated": { "message": message } } });
            let phases =
                [99, 100, 120].map(|at| corrected(reported(at, &shim), &Value::Null)["status"]["phase"].take());
            assert_eq!(phases, ["Succeeded", "Failed", "Failed"]);
        }
    }

    #[test]
    fn a_stop_that_only_the_webhook_knows_of_counts_and_keeps_its_reason() {
        let shim = json!({ "name": SHIM_CONTAINER, "state": { "terminated": { "exitCode": 137 } } });
        let stopped_by = |reason| {
            let condition = json!({ "type": DISRUPTION, "reason": reason, "lastTransitionTime": timestamp(100) });
            json!({ "status": { "conditions": [condition] } })
        };
        let old = stopped_by("SlurmPreempted");
        let failed = corrected(reported(101, &shim), &old);
        assert_eq!(
            [&failed["status"]["phase"], &failed["status"]["reason"]],
            ["Failed", "SlurmPreempted"]
        );
        assert_eq!(corrected(reported(101, &shim), &failed), failed);
        assert_eq!(corrected(reported(99, &shim), &old), reported(99, &shim));
        let drained = stopped_by("EvictionByEvictionAPI");
        assert_eq!(corrected(reported(101, &shim), &drained), reported(101, &shim));
    }
}
