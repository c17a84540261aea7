//! Decides which replicas to evict now, and what the others are told. No I/O and no clock.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use common::Epoch;
use kube::core::SelectorExt;

use super::inputs::RenewalInputs;
use super::objects::{Budget, Replica};
use super::schedule::{Slot, schedule};
use super::status::Status;

/// A budget's status lags behind its pods, so it is not blamed until they have been unchanged for this long.
const SETTLE_SECONDS: Epoch = 10;
const RETRY_SECONDS: Epoch = 10;
/// How many of a pod's budgets a message names.
const NAMED_BUDGETS: usize = 5;

#[derive(Debug, Default)]
pub struct RenewalPlan {
    /// At most one for each budget.
    pub evictions: Vec<Eviction>,
    /// Nothing takes the annotation away.
    pub updates: Vec<(Arc<Replica>, Option<Status>)>,
}

#[derive(Debug)]
pub struct Eviction {
    pub replica: Arc<Replica>,
    pub budget: Arc<Budget>,
    /// In place of the one in the pod's spec.
    pub grace_seconds: Option<Epoch>,
    /// When the budget's newest replica was created.
    pub newest_created: Epoch,
}

impl RenewalPlan {
    fn tell(&mut self, replica: &Arc<Replica>, status: Option<Status>) {
        if replica.is_ready() && status.as_ref().map(Status::to_string) != replica.status {
            self.updates.push((replica.clone(), status));
        }
    }
}

pub fn plan(inputs: &RenewalInputs<'_>) -> RenewalPlan {
    let mut by_namespace: HashMap<&str, Vec<&Arc<Replica>>> = HashMap::new();
    for replica in inputs.replicas {
        by_namespace.entry(&replica.pod.namespace).or_default().push(replica);
    }
    let (mut groups, mut budgets_of) = (Vec::new(), HashMap::<&str, Vec<&str>>::new());
    for budget in inputs.budgets {
        let nearby = by_namespace.get(budget.namespace.as_str()).into_iter().flatten();
        let covered = nearby.filter(|replica| budget.selector.matches(&replica.labels));
        let replicas: Vec<_> = covered.copied().collect();
        for replica in &replicas {
            budgets_of.entry(&replica.pod.uid).or_default().push(&budget.name);
        }
        groups.push((budget, replicas));
    }

    let (mut plan, mut scheduled) = (RenewalPlan::default(), HashSet::new());
    for (budget, replicas) in &groups {
        let mut slots = schedule(replicas, inputs);
        scheduled.extend(slots.iter().map(|slot| slot.replica.pod.uid.as_str()));
        slots.retain(|slot| several_budgets(slot.replica, &budgets_of).is_none());
        let group = Group {
            inputs,
            budget,
            replicas,
        };
        group.plan(&slots, &mut plan);
    }
    for replica in inputs.replicas {
        if !scheduled.contains(replica.pod.uid.as_str()) {
            plan.tell(replica, None);
        } else if let Some(status) = several_budgets(replica, &budgets_of) {
            plan.tell(replica, Some(status));
        }
    }
    plan
}

fn several_budgets(replica: &Replica, budgets_of: &HashMap<&str, Vec<&str>>) -> Option<Status> {
    let names = budgets_of.get(replica.pod.uid.as_str())?;
    let named = names.iter().take(NAMED_BUDGETS).map(|&name| name.to_owned());
    (names.len() > 1).then(|| Status::SeveralBudgets(named.collect()))
}

/// The replicas that one budget covers.
struct Group<'a> {
    inputs: &'a RenewalInputs<'a>,
    budget: &'a Arc<Budget>,
    replicas: &'a [&'a Arc<Replica>],
}

impl Group<'_> {
    fn plan(&self, slots: &[Slot<'_>], plan: &mut RenewalPlan) {
        let name = || self.budget.name.clone();
        if !self.budget.is_current {
            return;
        }
        if self.budget.needs_every_pod && !self.budget.allows_eviction {
            // While pods come and go, the budget may count fewer than there are to be.
            if self.is_settled() && self.replicas.iter().all(|replica| replica.pod.is_active()) {
                for slot in slots {
                    plan.tell(slot.replica, Some(Status::NeverAllowed(name())));
                }
            }
            return;
        }
        let first_due = slots.iter().position(|slot| slot.due <= self.inputs.now);
        for (place, slot) in slots.iter().enumerate() {
            match Some(place) == first_due {
                true => self.renew(slot, plan),
                false => plan.tell(slot.replica, Some(Status::Planned(name()))),
            }
        }
    }

    fn renew(&self, slot: &Slot<'_>, plan: &mut RenewalPlan) {
        let (replica, name, history) = (slot.replica, self.budget.name.clone(), self.inputs.history);
        let newest_created = self.replicas.iter().map(|it| it.pod.created).max().unwrap_or(0);
        if history.lacks_replacement(self.budget, newest_created) || self.awaits_a_replica() {
            return plan.tell(replica, Some(Status::Waiting(name)));
        }
        if !self.budget.allows_eviction {
            if self.is_settled() {
                plan.tell(replica, Some(Status::NotAllowed(name)));
            }
            return;
        }
        match history.failure(replica) {
            Some((at, why)) if self.inputs.now < at + RETRY_SECONDS => {
                plan.tell(replica, Some(Status::Failed(why.clone())));
            }
            _ => plan.evictions.push(Eviction {
                replica: replica.clone(),
                budget: self.budget.clone(),
                grace_seconds: slot.long_grace,
                newest_created,
            }),
        }
    }

    /// Whether a replica has been created or deleted, and none of its controller's has got a job and become Ready
    /// since. Any one counts, so that a pod which never starts, or never goes, does not hold up renewal for good.
    fn awaits_a_replica(&self) -> bool {
        let mut last_start = HashMap::new();
        for replica in self.replicas.iter().filter(|replica| replica.is_ready()) {
            // Slurm's clock gives the one and the kubelet's the other. The earlier is safe if they differ.
            let start = replica
                .pod
                .annotations
                .start
                .min(self.inputs.history.first_ready(replica));
            let last = last_start.entry(&replica.pod.controller).or_insert(None);
            *last = start.max(*last);
        }
        self.replicas
            .iter()
            .filter(|replica| !replica.is_ready())
            .any(|replica| {
                // A controller with no Ready replica is a rollout's, and that may be stuck.
                let last = last_start.get(&replica.pod.controller);
                last.is_some_and(|last| *last < Some(replica.deleted_at.unwrap_or(replica.pod.created)))
            })
    }

    fn is_settled(&self) -> bool {
        let last_change = |replica: &Replica| replica.ready_since.unwrap_or(replica.pod.created);
        let mut changes = self.replicas.iter().map(|replica| last_change(replica));
        changes.all(|at| self.inputs.now >= at + SETTLE_SECONDS)
    }
}
