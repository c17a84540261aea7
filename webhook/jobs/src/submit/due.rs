//! Picks the jobs to submit next, and the waiting jobs whose excluded nodes may have changed.
//!
//! Jobs that count against the same limits form a [`SubmitQueue`], and are submitted oldest first. Once Slurm has turned
//! one away, its queue is tried only now and then, so that our load does not grow with the number that wait.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use common::Epoch;
use common::api::keys::node::LABEL_PREFIX;
use common::api::request::SlurmOption;
use common::api::{Edit, Reason, ReasonCode};
use common::k8s::Pod;
use common::slurm::Job;

use super::room::TakenForGood;
use super::tried::Tried;
use crate::context::Context;
use crate::status::StatusUpdate;

/// Small enough for one script to end well within its time limit on a busy controller.
const BATCH: usize = 100;
/// The pause for a job that could not be placed. It is short, since that check does not ask Slurm.
const RETRY_SECONDS: Epoch = 3;
/// One login retries one blocked queue this often, or as soon as one of our jobs ends.
const RETRY_BLOCKED_SECONDS: Epoch = 10;

/// For how long a node on which Slurm counts more room than Kubernetes is taken to be so.
const SHORT_SECONDS: Epoch = 3600;

/// The pods of one job, and the job if it is in the queue.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub members: Vec<Arc<Pod>>,
    pub job: Option<Job>,
}

impl Candidate {
    pub(super) fn job_key(&self) -> &str {
        self.members.first().and_then(|pod| pod.job_key()).unwrap_or_default()
    }

    pub(super) fn pods(&self) -> Vec<&Pod> {
        self.members.iter().map(AsRef::as_ref).collect()
    }

    /// The node of a single pod that was bound before its job ran.
    pub(super) fn node(&self) -> Option<&str> {
        self.members.first()?.node.as_deref()
    }

    pub(super) fn names_a_partition(&self) -> bool {
        self.members.iter().any(|pod| pod.request.partition.is_some())
    }

    /// A member whose edit has yet to reach the job.
    pub(super) fn edited(&self) -> Option<(&Pod, Edit)> {
        self.members
            .iter()
            .find_map(|pod| Some((&**pod, pod.annotations.unsent_edit()?)))
    }

    /// As if its pods had named this partition.
    pub(super) fn in_partition(&self, partition: &str) -> Self {
        let mut copy = self.clone();
        for pod in &mut copy.members {
            Arc::make_mut(pod).request.partition = Some(partition.to_owned());
        }
        copy
    }

    /// In the partition in which its job waits, which need not be our first choice.
    pub(super) fn as_queued(&self) -> Self {
        let partition = self.job.as_ref().and_then(|job| job.partition.as_deref());
        partition.map_or_else(|| self.clone(), |partition| self.in_partition(partition))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubmitQueue {
    /// `user NAME` under `runAs`, else the namespace of an own key, or empty.
    submitter: String,
    /// The account, the QOS and the partition.
    limits: [Option<String>; 3],
}

impl SubmitQueue {
    fn of(pod: &Pod, context: &Context) -> Self {
        let has_own_key = !matches!(context.slurm.logins.own(&pod.namespace), Ok(None));
        let option = |option| pod.request.options.get(&option).cloned();
        Self {
            submitter: match &pod.request.user {
                Some(user) => format!("user {user}"),
                None if has_own_key => pod.namespace.clone(),
                None => String::new(),
            },
            limits: [
                option(SlurmOption::Account),
                option(SlurmOption::Qos),
                pod.request.partition.clone(),
            ],
        }
    }
}

/// What the last check of each job and queue found. A new leader has none, and so checks each job once.
#[derive(Debug, Default)]
pub struct Checks {
    pub by_job: HashMap<String, LastCheck>,
    pub blocked: BTreeMap<SubmitQueue, Blocked>,
    pub taken: Arc<TakenForGood>,
    /// By Kubernetes' name, when Slurm last had room on a node where Kubernetes had none.
    pub short_nodes: BTreeMap<String, Epoch>,
    /// Changes when a node could have opened or closed to some pod.
    pub nodes: u64,
    /// For each kind of job, the partition that took one which another had refused, and when.
    pub likely: HashMap<u64, (String, Epoch)>,
    live_jobs: usize,
}

#[derive(Debug, Default)]
pub struct LastCheck {
    /// When it last failed for a reason of its own, which puts it behind the rest of its queue.
    pub failed_at: Option<Epoch>,
    pub at: Epoch,
    pub nodes: u64,
    pub excluded: Option<u64>,
    pub lacks_room: bool,
    /// Another user's login has submitted the job or found it queued. If it is due again, the site's login cannot see it.
    pub was_submitted: bool,
    pub tried: Tried,
    /// Until then the job is not changed again, since Slurm could not be asked.
    pub amend_at: Epoch,
    /// Until then no other partition is looked for, since none was left.
    pub move_at: Epoch,
}

#[derive(Debug, Clone)]
pub struct Blocked {
    pub at: Epoch,
    /// When a job of the queue was last taken, or one behind the first was tried.
    pub since: Epoch,
    /// How often one behind the first was tried.
    pub later_tries: usize,
    /// Slurm's word, if it is a limit that the whole queue waits for.
    pub limit: Option<String>,
}

impl Checks {
    pub fn of(&mut self, candidate: &Candidate) -> &mut LastCheck {
        self.by_job.entry(candidate.job_key().to_owned()).or_default()
    }

    pub fn without_room(&self) -> HashSet<String> {
        let lacking = self.by_job.iter().filter(|(_, check)| check.lacks_room);
        lacking.map(|(key, _)| key.clone()).collect()
    }
}

#[derive(Debug, Default)]
pub struct Due {
    /// By submitter.
    pub submissions: BTreeMap<String, Vec<(SubmitQueue, Vec<Candidate>)>>,
    pub exclusions: Vec<Candidate>,
    pub updates: Vec<(Arc<Pod>, StatusUpdate)>,
}

pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn digest_of_nodes(context: &Context) -> u64 {
    let (nodes, snapshot) = (context.nodes.now().unwrap_or_default(), context.slurm.cache.last());
    let of_kubernetes = nodes.values().map(|node| {
        let labels = Vec::from_iter(node.labels.iter().filter(|(name, _)| !name.starts_with(LABEL_PREFIX)));
        let taints = Vec::from_iter(node.taints.iter().map(|it| (&it.key, &it.value, &it.effect)));
        digest((&node.name, &node.slurm_name, node.open, labels, taints))
    });
    let of_slurm = snapshot
        .iter()
        .flat_map(|snapshot| snapshot.info.nodes.values())
        .map(|node| digest((&node.name, &node.partitions)));
    digest(of_kubernetes.chain(of_slurm).collect::<Vec<_>>())
}

pub fn due(
    context: &Context,
    checks: &mut Checks,
    mut candidates: Vec<Candidate>,
    pods: &[Arc<Pod>],
    taken: TakenForGood,
    live_jobs: usize,
) -> Due {
    let (now, mut due) = (common::now(), Due::default());
    checks.taken = Arc::new(taken);
    checks.short_nodes.retain(|_, at| now < *at + SHORT_SECONDS);
    checks.nodes = digest((digest_of_nodes(context), &checks.taken));
    if std::mem::replace(&mut checks.live_jobs, live_jobs) > live_jobs {
        checks
            .blocked
            .values_mut()
            .for_each(|blocked| blocked.at = blocked.at.min(now - RETRY_BLOCKED_SECONDS));
    }
    let keys: HashSet<_> = pods
        .iter()
        .filter(|pod| !pod.annotations.granted)
        .filter_map(|pod| pod.job_key())
        .collect();
    checks.by_job.retain(|key, _| keys.contains(key.as_str()));
    checks
        .blocked
        .retain(|_, blocked| now < blocked.at + 60 * RETRY_BLOCKED_SECONDS);

    candidates.retain(|candidate| {
        let may_retry =
            |check: &LastCheck| candidate.job.is_none() && check.failed_at.is_none_or(|at| now >= at + RETRY_SECONDS);
        let last = checks.by_job.get(candidate.job_key());
        last.is_none_or(|check| check.nodes != checks.nodes || may_retry(check))
    });
    let failed_at = |candidate: &Candidate| checks.by_job.get(candidate.job_key())?.failed_at;
    let age = |it: &Candidate| it.members.first().map(|pod| (pod.created, pod.name.clone()));
    candidates.sort_by_cached_key(|it| (failed_at(it), age(it)));
    let mut queues: BTreeMap<SubmitQueue, Vec<Candidate>> = BTreeMap::new();
    for candidate in candidates {
        match (&candidate.job, candidate.members.first()) {
            (None, Some(first)) => queues
                .entry(SubmitQueue::of(first, context))
                .or_default()
                .push(candidate),
            _ => due.exclusions.push(candidate),
        }
    }
    // Least recently checked first, so that a stream of changes starves no job.
    due.exclusions
        .sort_by_cached_key(|it| checks.by_job.get(it.job_key()).map(|check| check.at));
    due.exclusions.truncate(10 * BATCH);

    // The blocked queue that has waited longest is tried first.
    let mut queues: Vec<_> = queues.into_iter().collect();
    queues.sort_by_key(|(queue, _)| checks.blocked.get(queue).map(|blocked| blocked.at));
    let recent = checks
        .blocked
        .iter()
        .filter(|(_, blocked)| now < blocked.at + RETRY_BLOCKED_SECONDS);
    let mut paused: HashSet<_> = recent.map(|(queue, _)| queue.submitter.clone()).collect();
    for (queue, mut candidates) in queues {
        let blocked = checks.blocked.get(&queue);
        if let Some(update) = blocked
            .and_then(|blocked| blocked.limit.as_deref())
            .map(|limit| StatusUpdate::waiting(Reason::new(ReasonCode::NotSubmitted, limit)))
        {
            let behind = candidates
                .iter()
                .filter(|it| failed_at(it).is_none())
                .flat_map(|it| &it.members);
            due.updates.extend(
                behind
                    .filter(|pod| update.differs_from(pod))
                    .map(|pod| (pod.clone(), update.clone())),
            );
        }
        if blocked.is_some() && !paused.insert(queue.submitter.clone()) {
            continue;
        }
        let batch = due.submissions.entry(queue.submitter.clone()).or_default();
        candidates.truncate(BATCH - batch.iter().map(|(_, queue)| queue.len()).sum::<usize>());
        batch.push((queue, candidates));
    }
    due
}
