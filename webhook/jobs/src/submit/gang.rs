//! Connects the crate `gangs` to the leader: its steps, the annotations of a pod that leaves, and the reading of owners.

use std::sync::Arc;

use admission::podspec::operators;
use anyhow::Context as _;
use common::api::Reason;
use common::k8s::Pod;
use gangs::{Reading, Readings};
pub use gangs::{incomplete, missing, other_gates};
use kube::Client;
use parking_lot::Mutex;
use runtime::k8s::read_owner;
use serde_json::{Value, json};

use crate::status::StatusUpdate;
use crate::step::Step;
use crate::stop::{Action, Stop};

/// The steps for the pods that are in no gang's job yet, and for the gangs that lack a member.
pub fn plan(pods: &[Arc<Pod>], owners: &Readings) -> impl Iterator<Item = Step> {
    gangs::plan(pods, owners).into_iter().filter_map(|step| match step {
        gangs::Step::Wait(pod, why) => Step::update(&pod, StatusUpdate::waiting(why)),
        gangs::Step::AssignRank {
            pod,
            gang_id,
            rank,
            layout,
        } => Some(Step::AssignRank {
            pod,
            gang_id,
            rank,
            layout,
        }),
        gangs::Step::Leave(pod) => Some(Step::LeaveGang(pod)),
        gangs::Step::ReadOwner(pod) => Some(Step::ReadOwner(pod)),
        gangs::Step::Delete(pod) => Some(Step::Delete(pod)),
        gangs::Step::MarkEvicted(pod) => Some(Step::MarkEvicted(pod)),
        gangs::Step::Refuse(pod, why) => Some(Step::Stop(pod.clone(), Action::usual(&pod, Stop::refused(why)))),
    })
}

/// The annotations to write over those of a pod that leaves its gang.
pub fn without_place(pod: &Pod) -> Value {
    use common::api::keys::annotation::*;
    let mut patch = Reason::patch(None);
    let names = [GANG_ID, RANK, GANG_LAYOUT, JOB_ID, STATE, HELD, START, TIME_LIMIT];
    patch.extend(names.map(|name| (name.to_owned(), Value::Null)));
    let left = pod.annotations.gangs_left.saturating_add(1);
    patch.insert(GANGS_LEFT.to_owned(), left.to_string().into());
    patch.into()
}

/// A failure is recorded too, so that it is not retried sooner.
pub async fn read_owners(client: &Client, readings: &Mutex<Readings>, pods: Vec<Arc<Pod>>) -> anyhow::Result<()> {
    let mut result = Ok(());
    for pod in pods {
        let reading = read(client, &pod).await;
        let known = reading.as_ref().ok().copied();
        readings.lock().record(&pod, common::now(), known);
        let what = || format!("cannot read the owner of pod {}/{}", pod.namespace, pod.name);
        result = reading.map(drop).with_context(what).and(result);
    }
    result
}

async fn read(client: &Client, pod: &Pod) -> kube::Result<Reading> {
    let whole = json!(pod.api(client).get_opt(&pod.name).await?);
    let Some(owner) = operators::sizing_owner(&whole) else {
        return Ok(Reading::default());
    };
    let object = read_owner(client, &pod.namespace, &owner).await?;
    Ok(Reading {
        size: operators::size_of_gang(&whole, &object),
        has_ended: operators::has_ended(&object),
    })
}
