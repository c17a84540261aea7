//! What the owners of incomplete gangs have said. One that has shrunk or ended makes no pod that could tell.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use common::Epoch;
use common::k8s::Pod;

/// An operator needs a moment to make all of a gang's pods.
const FIRST_READ_SECONDS: Epoch = 3;
const READ_AGAIN_SECONDS: Epoch = 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct Reading {
    /// How many pods it wants in the gang.
    pub size: Option<u32>,
    pub has_ended: bool,
}

/// By the UID of the gang's newest pod, so that no reading is older than what admission read for a pod.
#[derive(Debug, Clone, Default)]
pub struct Readings(HashMap<String, (Epoch, Reading)>);

impl Readings {
    pub(crate) fn of(&self, pod: &Pod) -> Option<Reading> {
        self.0.get(&pod.uid).map(|(_, reading)| *reading)
    }

    pub fn record(&mut self, pod: &Pod, now: Epoch, reading: Reading) {
        self.0.insert(pod.uid.clone(), (now, reading));
    }

    /// Those of these pods whose owners are to be read now. It forgets all others.
    pub fn due(&mut self, mut pods: Vec<Arc<Pod>>, now: Epoch) -> Vec<Arc<Pod>> {
        let uids: HashSet<_> = pods.iter().map(|pod| &pod.uid).collect();
        self.0.retain(|uid, _| uids.contains(uid));
        pods.retain(|pod| {
            let again = self.0.get(&pod.uid).map(|(at, _)| at + READ_AGAIN_SECONDS);
            now >= again.unwrap_or(pod.created + FIRST_READ_SECONDS)
        });
        pods
    }
}
