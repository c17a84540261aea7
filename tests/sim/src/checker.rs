//! Knows what runs on the nodes, and records each broken promise as it happens.

use std::collections::{BTreeMap, BTreeSet};

/// A node's index and a GPU's.
pub(crate) type Gpu = (usize, u32);

#[derive(Debug, Default)]
pub struct Checker {
    /// The UIDs of the pods that have processes, which is what a keeper looks for.
    pub sandboxes: BTreeSet<String>,
    /// The pod whose app uses each GPU.
    in_use: BTreeMap<Gpu, String>,
    /// The job that has run under each name.
    ran: BTreeMap<String, u32>,
    pub violations: Vec<String>,
}

impl Checker {
    /// Promise 1. `granted` is what the pod's job holds on its node, if it has one there. A gang's member that may
    /// share its node has a part of that, which no other pod uses.
    pub(crate) fn app_starts(
        &mut self,
        pod: &str,
        node: usize,
        sees: &[u32],
        granted: Option<&[u32]>,
        shares_node: bool,
    ) {
        let is_granted = granted.is_some_and(|granted| match shares_node {
            true => sees.iter().all(|gpu| granted.contains(gpu)),
            false => granted == sees,
        });
        if !is_granted || sees.iter().any(|gpu| self.in_use.contains_key(&(node, *gpu))) {
            self.record(format!(
                "promise 1: {pod} starts with GPUs {sees:?}, and Slurm granted {granted:?}"
            ));
        }
        self.in_use
            .extend(sees.iter().map(|gpu| ((node, *gpu), pod.to_owned())));
    }

    pub(crate) fn app_ends(&mut self, pod: &str) {
        self.in_use.retain(|_, user| user != pod);
    }

    /// Promises 2 and 4. Only a pod's job has a name.
    pub(crate) fn job_starts(&mut self, id: u32, name: Option<&str>, mut gpus: impl Iterator<Item = Gpu>) {
        if let Some(first) = name.and_then(|name| self.ran.insert(name.to_owned(), id)) {
            self.record(format!("promise 2: jobs {first} and {id} both ran for one pod"));
        }
        if let Some(pod) = gpus.find_map(|gpu| self.in_use.get(&gpu)) {
            self.record(format!("promise 4: job {id} starts on a GPU that {pod} still uses"));
        }
    }

    fn record(&mut self, violation: String) {
        tracing::error!("{violation}");
        self.violations.push(violation);
    }
}
