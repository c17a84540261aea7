//! Records a plan in Kubernetes: the finalizer, the status and the Events.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use runtime::k8s::EventType;
use serde_json::json;

use super::entry::{Entry, FINALIZER};
use super::resources::{Ownership, Status};
use super::state::{Reason, SyncPlan, SyncState};
use crate::context::Context;

/// Once this succeeds the plan's writes may run: the entry was current, and its claim is stored.
pub async fn record(context: &Context, entry: &Entry, plan: &SyncPlan, will_write: bool) -> kube::Result<()> {
    let reason = plan.state.reason;
    if reason.is_final() {
        set_finalizer(context, entry, false).await?;
        announce(context, entry, &plan.state);
        return Ok(());
    }
    let status = next_status(entry, plan, will_write, Time(jiff::Timestamp::now()));
    let mut version = entry.metadata.resource_version.clone();
    if status.ownership.is_some() && !entry.has_finalizer() {
        version = set_finalizer(context, entry, true).await?.metadata.resource_version;
    }
    if status != entry.status {
        let patch = Patch::Merge(json!({ "metadata": { "resourceVersion": version }, "status": status }));
        api(context, entry)
            .patch_status(entry.object_name(), &PatchParams::default(), &patch)
            .await?;
    }
    if reason != Reason::Syncing && reason_in(&status) != reason_in(&entry.status) {
        announce(context, entry, &plan.state);
    }
    Ok(())
}

pub async fn set_finalizer(context: &Context, entry: &Entry, present: bool) -> kube::Result<DynamicObject> {
    let all = entry.metadata.finalizers.iter().flatten();
    let others = all.map(String::as_str).filter(|name| *name != FINALIZER);
    let finalizers: Vec<_> = others.chain(present.then_some(FINALIZER)).collect();
    let metadata = json!({ "resourceVersion": entry.metadata.resource_version, "finalizers": finalizers });
    let patch = Patch::Merge(json!({ "metadata": metadata }));
    api(context, entry)
        .patch(entry.object_name(), &PatchParams::default(), &patch)
        .await
}

pub(super) fn next_status(entry: &Entry, plan: &SyncPlan, will_write: bool, now: Time) -> Status {
    let before = entry.status.conditions.first();
    let ready = match (plan.state.reason, before) {
        // The last state stands, with its generation, until the writes have been read back.
        (Reason::Syncing, Some(before)) => before.clone(),
        (reason, _) => {
            let status = if reason == Reason::Synced { "True" } else { "False" };
            let unchanged = before.filter(|before| before.status == status);
            Condition {
                type_: "Ready".to_owned(),
                status: status.to_owned(),
                reason: format!("{reason:?}"),
                message: plan.state.message.clone(),
                observed_generation: entry.metadata.generation,
                last_transition_time: unchanged.map_or(now, |before| before.last_transition_time.clone()),
            }
        }
    };
    let ownership = plan.ownership.or(will_write.then_some(Ownership::Creating));
    Status {
        slurm_name: Some(entry.name.clone()),
        cluster: plan.cluster.clone().filter(|_| ownership.is_some()),
        ownership,
        observed_generation: ready.observed_generation,
        conditions: vec![ready],
    }
}

fn reason_in(status: &Status) -> Option<&str> {
    status.conditions.first().map(|condition| condition.reason.as_str())
}

fn announce(context: &Context, entry: &Entry, SyncState { reason, message }: &SyncState) {
    tracing::info!("{entry}: {reason:?}: {message}");
    let resource = entry.kind().resource();
    let object = ObjectReference {
        api_version: Some(resource.api_version),
        kind: Some(resource.kind),
        namespace: entry.metadata.namespace.clone(),
        name: entry.metadata.name.clone(),
        uid: entry.metadata.uid.clone(),
        ..ObjectReference::default()
    };
    let (event_type, reason) = match reason {
        Reason::Synced | Reason::Deleted | Reason::Orphaned => (EventType::Normal, reason),
        Reason::NoClient | Reason::AccountNotReady | Reason::DeleteFailed => (EventType::Warning, reason),
        _ => (EventType::Warning, &Reason::SyncFailed),
    };
    context
        .events
        .publish(object, event_type, &format!("{reason:?}"), message);
}

fn api(context: &Context, entry: &Entry) -> Api<DynamicObject> {
    Api::namespaced_with(context.client.clone(), entry.namespace(), &entry.kind().resource())
}
