//! What the leader remembers between rounds. A new leader starts without it, and goes by the pods alone.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use common::Epoch;
use kube::core::SelectorExt;

use super::objects::{Budget, Replica};

#[derive(Debug, Default)]
pub struct History {
    /// By UID. A pod's own condition moves whenever its probe fails, which would look like a slow start.
    first_ready: HashMap<String, Epoch>,
    /// By UID: when the pod's last eviction failed, and why.
    failures: HashMap<String, (Epoch, String)>,
    /// By a budget's namespace and name: the creation time of its newest replica at its last eviction.
    newest_at_eviction: HashMap<(String, String), Epoch>,
}

impl History {
    pub fn update(&mut self, replicas: &[Arc<Replica>], budgets: &[Arc<Budget>]) {
        let uids: HashSet<_> = replicas.iter().map(|replica| &replica.pod.uid).collect();
        self.first_ready.retain(|uid, _| uids.contains(uid));
        self.failures.retain(|uid, _| uids.contains(uid));
        // Once a replacement has come, a later scale-down must not look like its absence.
        let is_open = |budget: &Budget, then: Epoch| {
            let mut newer = replicas.iter().filter(|replica| replica.pod.created > then);
            !newer.any(|replica| replica.pod.namespace == budget.namespace && budget.selector.matches(&replica.labels))
        };
        self.newest_at_eviction.retain(|name, then| {
            budgets
                .iter()
                .any(|budget| key(budget) == *name && is_open(budget, *then))
        });
        for replica in replicas {
            if let Some(since) = replica.ready_since {
                self.first_ready.entry(replica.pod.uid.clone()).or_insert(since);
            }
        }
    }

    pub fn first_ready(&self, replica: &Replica) -> Option<Epoch> {
        self.first_ready.get(&replica.pod.uid).copied().or(replica.ready_since)
    }

    pub fn record_eviction(&mut self, budget: &Budget, newest_created: Epoch) {
        self.newest_at_eviction.insert(key(budget), newest_created);
    }

    /// Whether no pod has been created since the last eviction, as when a quota refuses the replacement.
    pub fn lacks_replacement(&self, budget: &Budget, newest_created: Epoch) -> bool {
        let then = self.newest_at_eviction.get(&key(budget));
        then.is_some_and(|then| newest_created <= *then)
    }

    pub fn record_failure(&mut self, replica: &Replica, now: Epoch, why: String) {
        self.failures.insert(replica.pod.uid.clone(), (now, why));
    }

    pub fn failure(&self, replica: &Replica) -> Option<&(Epoch, String)> {
        self.failures.get(&replica.pod.uid)
    }
}

fn key(budget: &Budget) -> (String, String) {
    (budget.namespace.clone(), budget.name.clone())
}
