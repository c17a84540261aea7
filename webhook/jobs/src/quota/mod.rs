//! Keeps each namespace's jobs within its ResourceQuotas. No I/O and no clock.
//!
//! A job's GPUs are reserved in a write to the quota, and only a later plan that sees the reservation submits the job. The
//! write fails if the quota has changed, so neither a plain pod nor another leader can take the same GPUs.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use common::api::{Reason, ReasonCode};
use common::k8s::{Items, Pod};

use super::queue::Queue;
use super::status::StatusUpdate;
use super::step::Step;
use admission::{GpuLimit, GpuQuota, Ledger, QuotaUnit};

pub(super) struct QuotaInputs<'a> {
    pub quotas: &'a Items<GpuQuota>,
    pub pods: &'a [Arc<Pod>],
    pub queue: &'a Queue,
    /// The keys of the jobs that no node has room for in Kubernetes.
    pub without_room: &'a HashSet<String>,
    /// Whether a task, such as a submission, is at work for the pod.
    pub is_busy: &'a dyn Fn(&Pod) -> bool,
    /// Whether a write to the namespace's quotas is under way, so that those we see may be out of date.
    pub is_being_written: &'a dyn Fn(&str) -> bool,
}

/// By namespace, the ledgers that must change.
pub(super) type Writes = BTreeMap<String, Vec<(Arc<GpuQuota>, Ledger)>>;

/// Takes out the steps that would let a job start without a reservation, and tells the pods that must wait.
pub(super) fn enforce(steps: &mut Vec<Step>, inputs: &QuotaInputs<'_>) -> Writes {
    let mut writes = Writes::new();
    if inputs.quotas.is_empty() {
        return writes;
    }
    let mut by_namespace = BTreeMap::<&str, BTreeMap<&str, Vec<&Arc<Pod>>>>::new();
    by_namespace.extend(inputs.quotas.values().map(|quota| (&*quota.namespace, BTreeMap::new())));
    for pod in inputs.pods.iter().filter(|pod| pod.needs_its_job()) {
        if let (Some(jobs), Some(key)) = (by_namespace.get_mut(&*pod.namespace), pod.job_key()) {
            jobs.entry(key).or_default().push(pod);
        }
    }
    let asking: HashSet<_> = steps.iter().filter_map(lets_start).collect();
    let live = inputs.queue.live();
    let in_queue: HashSet<_> = live
        .filter(|job| job.reason.as_deref() != Some("JobHeldUser"))
        .map(|job| job.name.owner.as_str())
        .collect();
    let (mut kept_back, mut reasons) = (HashSet::new(), BTreeMap::new());
    for (namespace, jobs) in by_namespace {
        let mut tally = Tally::new(GpuQuota::of_namespace(inputs.quotas, namespace));
        let mut waiting = Vec::new();
        for (key, members) in jobs {
            let demand = tally.demand_of(key, members);
            match demand.standing(&tally, in_queue.contains(key), inputs) {
                Standing::Queued => tally.add(&demand),
                Standing::Reserved => {
                    tally.reserve(&demand);
                    kept_back.extend((inputs.is_being_written)(namespace).then_some(key));
                }
                Standing::Outside if asking.contains(key) => waiting.push(demand),
                Standing::Outside => {}
            }
        }
        // A job with no room goes last, since the pods that fill its nodes may be waiting for this quota.
        waiting.sort_by_key(|it| {
            let oldest = it.members.iter().map(|pod| (pod.created, &pod.name)).min();
            (inputs.without_room.contains(it.key), oldest)
        });
        for demand in waiting {
            let obstacle = tally.obstacle(&demand);
            if obstacle.is_some() || !tally.was_reserved(&demand) || (inputs.is_being_written)(namespace) {
                kept_back.insert(demand.key);
            }
            match obstacle {
                Some(why) => _ = reasons.insert(demand.key, (why, demand.members)),
                None => tally.reserve(&demand),
            }
        }
        writes.extend(Some((namespace.to_owned(), tally.changes())).filter(|(_, changes)| !changes.is_empty()));
    }
    steps.retain(|step| match step {
        Step::Update(pod, _) => !pod.is_active() || pod.job_key().is_none_or(|key| !reasons.contains_key(key)),
        step => lets_start(step).is_none_or(|key| !kept_back.contains(key)),
    });
    steps.extend(reasons.into_values().flat_map(|(why, members)| tell(&members, &why)));
    writes
}

/// The key of the job that the step submits or releases.
fn lets_start(step: &Step) -> Option<&str> {
    match step {
        Step::Queue(members, None) => members.first()?.job_key(),
        Step::Hold(job, false) => Some(&job.name.owner),
        _ => None,
    }
}

/// The pods keep their job, if they have one that we hold.
fn tell(members: &[&Arc<Pod>], why: &str) -> Vec<Step> {
    let recorded = members
        .iter()
        .map(|pod| &pod.annotations)
        .find(|annotations| annotations.job.is_some());
    let update = StatusUpdate {
        job: recorded.and_then(|annotations| annotations.job),
        user: recorded.and_then(|annotations| annotations.user.clone()),
        state: recorded.and_then(|annotations| annotations.state.clone()),
        held: recorded.is_some(),
        ..StatusUpdate::waiting(Reason::new(ReasonCode::Quota, why))
    };
    let active = members.iter().filter(|pod| pod.is_active());
    active.filter_map(|pod| Step::update(pod, update.clone())).collect()
}

enum Standing {
    /// Slurm can start it, or has.
    Queued,
    Reserved,
    Outside,
}

/// What one job takes. A gang counts whole or not at all, so two gangs never wait for each other's half.
struct Demand<'a> {
    key: &'a str,
    members: Vec<&'a Arc<Pod>>,
    /// For each row of the tally.
    gpus: Vec<u64>,
}

impl Demand<'_> {
    /// A job that cannot start for a reason of ours takes no GPUs meanwhile.
    fn standing(&self, tally: &Tally, is_in_queue: bool, inputs: &QuotaInputs<'_>) -> Standing {
        let any = |holds: &dyn Fn(&Pod) -> bool| self.members.iter().any(|pod| holds(pod));
        let is_ours_to_start = any(&|pod| pod.annotations.held) || !any(&|pod| pod.annotations.job.is_some());
        if is_in_queue || !is_ours_to_start || any(&|pod| pod.annotations.granted) {
            return Standing::Queued;
        }
        let is_whole = any(&|pod| pod.layout().size_at_start() as usize <= self.members.len());
        let can_start = is_whole && !inputs.without_room.contains(self.key);
        match tally.was_reserved(self) && (can_start || any(inputs.is_busy)) {
            true => Standing::Reserved,
            false => Standing::Outside,
        }
    }
}

/// One namespace's count, with a row for each limit of each quota.
struct Tally {
    quotas: Vec<Arc<GpuQuota>>,
    counted: Vec<u64>,
    /// By the quota's name.
    ledgers: BTreeMap<String, Ledger>,
}

fn rows(quotas: &[Arc<GpuQuota>]) -> impl Iterator<Item = (&GpuQuota, &GpuLimit)> {
    quotas
        .iter()
        .flat_map(|quota| quota.limits.iter().map(move |limit| (&**quota, limit)))
}

impl Tally {
    fn new(quotas: Vec<Arc<GpuQuota>>) -> Self {
        Self {
            counted: vec![0; rows(&quotas).count()],
            ledgers: BTreeMap::new(),
            quotas,
        }
    }

    fn demand_of<'a>(&self, key: &'a str, members: Vec<&'a Arc<Pod>>) -> Demand<'a> {
        let gpus = rows(&self.quotas).map(|(quota, limit)| gpus_against(&members, quota, limit));
        Demand {
            key,
            gpus: gpus.collect(),
            members,
        }
    }

    /// Also true of a job that no quota limits.
    fn was_reserved(&self, demand: &Demand<'_>) -> bool {
        let mut taken = rows(&self.quotas).zip(&demand.gpus);
        taken.all(|((quota, _), gpus)| *gpus == 0 || quota.ledger.reserved.contains(demand.key))
    }

    fn add(&mut self, demand: &Demand<'_>) {
        for (counted, gpus) in self.counted.iter_mut().zip(&demand.gpus) {
            *counted = counted.saturating_add(*gpus);
        }
    }

    fn reserve(&mut self, demand: &Demand<'_>) {
        self.add(demand);
        for ((quota, _), _) in rows(&self.quotas).zip(&demand.gpus).filter(|(_, gpus)| **gpus > 0) {
            let ledger = self.ledgers.entry(quota.name.clone()).or_default();
            ledger.reserved.insert(demand.key.to_owned());
        }
    }

    /// It does not say how many are in use, since each change of that would be a write to every pod that waits.
    fn obstacle(&self, demand: &Demand<'_>) -> Option<String> {
        let is_gang = demand.members.iter().any(|pod| pod.request.gang.is_some());
        let who = if is_gang { "the gang" } else { "the pod" };
        let mut taken = rows(&self.quotas).zip(&self.counted).zip(&demand.gpus);
        taken.find_map(|(((quota, limit), counted), &gpus)| match limit.used {
            _ if gpus == 0 => None,
            _ if gpus > limit.hard => Some(format!(
                "{}, and {who} needs {gpus}: ask for fewer, or have the quota raised",
                quota.allows(limit)
            )),
            None => Some(format!(
                "the ResourceQuota {} has not been counted by Kubernetes yet",
                quota.name
            )),
            Some(used) => (used.saturating_add(*counted) > limit.hard - gpus).then(|| {
                format!(
                    "{}, and too few are free for the {gpus} that {who} needs",
                    quota.allows(limit)
                )
            }),
        })
    }

    fn changes(mut self) -> Vec<(Arc<GpuQuota>, Ledger)> {
        // Claims are left out, since the policy would then refuse our own.
        let counts = rows(&self.quotas).zip(self.counted);
        for ((quota, limit), counted) in
            counts.filter(|((_, limit), counted)| *counted > 0 && matches!(limit.unit, QuotaUnit::Gpus(_)))
        {
            let used = &mut self.ledgers.entry(quota.name.clone()).or_default().used;
            let comma = if used.is_empty() { "" } else { "," };
            *used += &format!("{comma}requests.{}={counted}", limit.resource);
        }
        let change = |quota: Arc<GpuQuota>| {
            let ledger = self.ledgers.remove(&quota.name).unwrap_or_default();
            (ledger != quota.ledger).then_some((quota, ledger))
        };
        self.quotas.into_iter().filter_map(change).collect()
    }
}

/// A gang's job keeps the GPUs of a member that has gone, for its replacement. So those count too.
fn gpus_against(members: &[&Arc<Pod>], quota: &GpuQuota, limit: &GpuLimit) -> u64 {
    let (inside, outside): (Vec<&Arc<Pod>>, Vec<_>) = members.iter().partition(|pod| quota.covers(&pod.quota_scopes));
    let QuotaUnit::Gpus(gres) = &limit.unit else {
        let yet_to_claim = inside
            .iter()
            .filter(|pod| pod.gated.is_some())
            .flat_map(|pod| &pod.request.gpus);
        return yet_to_claim.fold(0, |sum, gpus| limit.taken_by(gpus).saturating_add(sum));
    };
    let Some(all) = inside.first().and_then(|pod| pod.layout().gpus()) else {
        return 0;
    };
    let is_counted = match members.iter().find_map(|pod| pod.request.gpus.as_ref()) {
        Some(gpus) => limit.taken_by(gpus) > 0,
        None => gres.accepts(&all),
    };
    let uncovered = outside
        .iter()
        .flat_map(|pod| &pod.request.gpus)
        .map(|gpus| gpus.gres.count);
    uncovered.fold(if is_counted { all.count } else { 0 }, u64::saturating_sub)
}
