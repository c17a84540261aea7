//! Asks an operator's object about a gang that lacks a member. One that has shrunk or ended makes no pod that could tell.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use admission::podspec::operators;
use anyhow::Context as _;
use common::Epoch;
use common::k8s::{Pod, owner};
use serde_json::json;

use crate::Reconciler;

/// An operator needs a moment to make all of a gang's pods.
const FIRST_READ_SECONDS: Epoch = 3;
const READ_AGAIN_SECONDS: Epoch = 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct Reading {
    at: Epoch,
    pub size: Option<u32>,
    pub has_ended: bool,
}

/// By the UID of the gang's newest pod, so that no reading is older than what admission read for a pod.
#[derive(Debug, Clone, Default)]
pub struct Readings(HashMap<String, Reading>);

impl Readings {
    pub(super) fn of(&self, pod: &Pod) -> Option<Reading> {
        self.0.get(&pod.uid).copied()
    }

    /// Those of these pods whose owners are to be read now. It forgets all others.
    pub fn due(&mut self, mut pods: Vec<Arc<Pod>>, now: Epoch) -> Vec<Arc<Pod>> {
        let uids: HashSet<_> = pods.iter().map(|pod| &pod.uid).collect();
        self.0.retain(|uid, _| uids.contains(uid));
        pods.retain(|pod| {
            let again = self.of(pod).map(|last| last.at + READ_AGAIN_SECONDS);
            now >= again.unwrap_or(pod.created + FIRST_READ_SECONDS)
        });
        pods
    }
}

pub async fn read(reconciler: &Reconciler, pods: Vec<Arc<Pod>>) -> anyhow::Result<()> {
    let mut result = Ok(());
    for pod in pods {
        let mut reading = Reading {
            at: common::now(),
            ..Reading::default()
        };
        let read = read_into(&mut reading, reconciler, &pod).await;
        reconciler.owners.lock().0.insert(pod.uid.clone(), reading);
        result = read
            .with_context(|| format!("cannot read the owner of pod {}/{}", pod.namespace, pod.name))
            .and(result);
    }
    result
}

async fn read_into(reading: &mut Reading, reconciler: &Reconciler, pod: &Pod) -> anyhow::Result<()> {
    let client = &reconciler.context.client;
    let whole = json!(pod.api(client).get_opt(&pod.name).await?);
    if let Some(name) = operators::owner(&whole) {
        let object = owner::read(client, &pod.namespace, &name).await?;
        reading.size = operators::size_of_gang(&whole, &object);
        reading.has_ended = owner::has_ended(&object);
    }
    Ok(())
}
