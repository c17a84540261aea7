//! What the owners of incomplete gangs have said. One that has shrunk or ended makes no pod that could tell.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use common::Epoch;
use common::k8s::{Pod, PodState};

/// An operator needs a moment to make all of a gang's pods.
const FIRST_READ_SECONDS: Epoch = 3;
/// A launcher needs a moment to fail for a worker that has gone, and its owner for that.
const AFTER_A_STOP_SECONDS: Epoch = 10;
const READ_AGAIN_SECONDS: Epoch = 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct Reading {
    /// How many pods it wants in the gang.
    pub size: Option<u32>,
    pub has_ended: bool,
}

/// By the UID of the pod that was asked about, with when to read next. For a gang that is its newest pod, so that no
/// reading is older than what admission read for a pod.
#[derive(Debug, Clone, Default)]
pub struct Readings(HashMap<String, (Epoch, Option<Reading>)>);

impl Readings {
    pub(crate) fn of(&self, pod: &Pod) -> Option<Reading> {
        self.0.get(&pod.uid)?.1
    }

    /// Nothing, if the owner could not be read.
    pub fn record(&mut self, pod: &Pod, now: Epoch, reading: Option<Reading>) {
        let next = match reading.is_some_and(|it| it.has_ended) {
            true => Epoch::MAX,
            false => now + READ_AGAIN_SECONDS,
        };
        self.0.insert(pod.uid.clone(), (next, reading));
    }

    /// Those of these pods whose owners are to be read now. It forgets all others.
    pub fn due(&mut self, mut pods: Vec<Arc<Pod>>, now: Epoch) -> Vec<Arc<Pod>> {
        let uids: HashSet<_> = pods.iter().map(|pod| &pod.uid).collect();
        self.0.retain(|uid, _| uids.contains(uid));
        pods.retain(|pod| {
            let first = match pod.life {
                PodState::Finished => now + AFTER_A_STOP_SECONDS,
                _ => pod.created + FIRST_READ_SECONDS,
            };
            now >= self.0.entry(pod.uid.clone()).or_insert((first, None)).0
        });
        pods
    }
}
