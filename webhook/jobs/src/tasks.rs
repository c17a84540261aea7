//! Runs a plan in the background, so that no slow write or slow login keeps the queue from being read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use common::api::keys::annotation;
use common::k8s::Pod;
use common::slurm::Job;
use serde_json::json;
use tokio::task::{Id, JoinSet};

use super::poll::PollRate;
use super::queue::Queue;
use super::quota::{self, QuotaInputs};
use super::reaper::{self, Orphan};
use super::status::StatusUpdate;
use super::step::{Grant, Step};
use super::submit::{self, Candidate, gang};
use super::{Reconciler, grant};

/// Status updates can wait for the next plan, so only this many are written at once.
const UPDATES_AT_ONCE: usize = 8;
const UPDATES_IN_A_ROW: usize = 25;
const GRANTS_IN_A_BATCH: usize = 25;
const BETWEEN_HOLDS: Duration = Duration::from_millis(500);
const REPEAT_REAPING_SECONDS: common::Epoch = 5;

/// What a task has to itself while it runs.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Claim {
    Pod(String),
    Job(u32),
    UpdateLane(usize),
    /// Changing jobs that wait. Their excluded nodes depend on their partitions, so one task does both.
    WaitingJobs,
    Holds,
    /// Reading the owners of gangs.
    Owners,
    /// Writing to a namespace's ResourceQuotas.
    Quotas(String),
    /// A tenant's login can hang, and must then hold up only its own jobs.
    Submitter(String),
    Reaper(String),
    /// Waiting for the Prologs of one user's jobs.
    Prologs(String),
}

pub struct Tasks {
    reconciler: Arc<Reconciler>,
    running: JoinSet<()>,
    claims: HashMap<Id, Vec<Claim>>,
    taken: HashSet<Claim>,
}

impl Tasks {
    pub fn new(reconciler: Arc<Reconciler>) -> Self {
        Self {
            reconciler,
            running: JoinSet::new(),
            claims: HashMap::new(),
            taken: HashSet::new(),
        }
    }

    /// Call this before reading the pods, and only then: what is free must have its last write in the view.
    pub fn collect(&mut self) {
        while let Some(ended) = self.running.try_join_next_with_id() {
            let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
            for claim in self.claims.remove(&id).unwrap_or_default() {
                self.taken.remove(&claim);
            }
        }
    }

    fn is_free(&self, pod: &Pod) -> bool {
        !self.taken.contains(&Claim::Pod(pod.uid.clone()))
    }

    fn start(&mut self, claims: Vec<Claim>, work: impl Future<Output = anyhow::Result<()>> + Send + 'static) {
        if claims.iter().any(|claim| self.taken.contains(claim)) {
            return;
        }
        self.taken.extend(claims.iter().cloned());
        let task = self.running.spawn(async move {
            if let Err(error) = work.await {
                tracing::warn!("{error:#}. Trying again");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        self.claims.insert(task.id(), claims);
    }

    /// Call this before `apply`. Returns how soon the jobs that it has kept back need another plan.
    pub fn enforce_quotas(&mut self, steps: &mut Vec<Step>, pods: &[Arc<Pod>], queue: &Queue) -> PollRate {
        let without_room = self.reconciler.checks.lock().without_room();
        let inputs = QuotaInputs {
            quotas: &self.reconciler.context.quotas.now().unwrap_or_default(),
            pods,
            queue,
            without_room: &without_room,
            is_busy: &|pod| !self.is_free(pod),
            is_being_written: &|namespace| self.taken.contains(&Claim::Quotas(namespace.to_owned())),
        };
        for (namespace, ledgers) in quota::enforce(steps, &inputs) {
            let reconciler = self.reconciler.clone();
            self.start(vec![Claim::Quotas(namespace)], async move {
                reconciler.record(ledgers).await
            });
        }
        match self.taken.iter().any(|claim| matches!(claim, Claim::Quotas(_))) {
            true => PollRate::Waiting,
            false => PollRate::Steady,
        }
    }

    fn await_prologs(&mut self, steps: &mut Vec<Step>) {
        let snapshot = self.reconciler.context.slurm.cache.last();
        if !snapshot.is_some_and(|it| it.config.hides_prolog) {
            return;
        }
        let by_user = self.reconciler.prologs.lock().hold_back(steps, common::now());
        for (user, batch) in by_user {
            let reconciler = self.reconciler.clone();
            self.start(vec![Claim::Prologs(user.clone())], async move {
                grant::prolog::await_prologs(&reconciler, &user, batch).await
            });
        }
    }

    pub fn apply(&mut self, mut steps: Vec<Step>, pods: &[Arc<Pod>], live_jobs: usize) {
        self.await_prologs(&mut steps);
        let (mut updates, mut grants, mut candidates) = (Vec::new(), Vec::new(), Vec::new());
        let (mut to_amend, mut incomplete) = (Vec::new(), Vec::new());
        for step in steps {
            let reconciler = self.reconciler.clone();
            match step {
                Step::Update(pod, update) => updates.push((pod, update)),
                Step::Grant(grant) => grants.push(grant),
                Step::Queue(members, job) => candidates.push(Candidate { members, job }),
                Step::Amend(members, job) => to_amend.push(Candidate {
                    members,
                    job: Some(job),
                }),
                Step::Stop(pod, stop) => self.start(claim([&pod]), async move { reconciler.take(&pod, stop).await }),
                Step::Warn(pod, warning) => {
                    self.start(claim([&pod]), async move { reconciler.warn(&pod, warning).await })
                }
                Step::WarnAndStop(pod, warning, stop) => self.start(claim([&pod]), async move {
                    // The stop must come even if the warning cannot be written.
                    if reconciler.warn(&pod, Some(warning)).await.is_ok() {
                        // The shim reads it from a volume, which the kubelet no longer updates once the pod is stopping.
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                    reconciler.take(&pod, stop).await
                }),
                Step::Explain(pod, stop) => {
                    self.start(claim([&pod]), async move { reconciler.explain(&pod, &stop).await })
                }
                Step::Delete(pod) => self.start(claim([&pod]), async move { reconciler.delete(&pod).await }),
                Step::MarkEvicted(pod) => self.start(claim([&pod]), async move { reconciler.mark_evicted(&pod).await }),
                Step::DropDependency(job) => self.start(vec![Claim::Job(job.id)], async move {
                    reconciler.update_job(&job, "Dependency=").await?;
                    // Slurm shows the old reason until it next looks at the job.
                    tokio::time::sleep(Duration::from_secs(10)).await;
                    Ok(())
                }),
                Step::Pin(pod, update, node) => {
                    self.start(claim([&pod]), async move { reconciler.pin(&pod, &update, &node).await })
                }
                Step::Requeue(pod, job, node) => {
                    self.start(claim([&pod]), async move { reconciler.requeue(&pod, &job, node).await })
                }
                Step::Hold(job, held) => self.hold(job, held, pods),
                Step::AssignRank {
                    pod,
                    gang_id,
                    rank,
                    layout,
                } => {
                    let annotations = json!({
                        annotation::GANG_ID: gang_id,
                        annotation::RANK: rank.to_string(),
                        annotation::GANG_LAYOUT: json!(*layout).to_string(),
                    });
                    self.annotate(pod, annotations);
                }
                Step::LeaveGang(pod) => {
                    let annotations = gang::without_place(&pod);
                    self.annotate(pod, annotations);
                }
                Step::ReadOwner(pod) => incomplete.push(pod),
                Step::SetMaster(pod, master) => {
                    let [plain, for_torchrun] =
                        ["MASTER_ADDR", "PET_MASTER_ADDR"].map(|name| [annotation::ENV, name].concat());
                    self.annotate(pod, json!({ plain: master, for_torchrun: master }))
                }
            }
        }
        self.read_owners(incomplete);
        self.grant(grants);
        updates.extend(self.queue(candidates, to_amend, pods, live_jobs));
        updates.retain(|(pod, _)| self.is_free(pod));
        let lanes = (0..UPDATES_AT_ONCE).map(Claim::UpdateLane);
        let lanes = Vec::from_iter(lanes.filter(|lane| !self.taken.contains(lane)));
        let size = updates.len().div_ceil(lanes.len().max(1)).clamp(1, UPDATES_IN_A_ROW);
        for (lane, batch) in lanes.into_iter().zip(updates.chunks(size)) {
            let (reconciler, batch) = (self.reconciler.clone(), batch.to_vec());
            let claims = [claim(batch.iter().map(|(pod, _)| pod)), vec![lane]].concat();
            self.start(claims, async move {
                let mut result = Ok(());
                for (pod, update) in batch {
                    result = reconciler.publish(&pod, &update).await.and(result);
                }
                result
            });
        }
    }

    fn read_owners(&mut self, pods: Vec<Arc<Pod>>) {
        let due = self.reconciler.owners.lock().due(pods, common::now());
        if !due.is_empty() {
            let reconciler = self.reconciler.clone();
            self.start(vec![Claim::Owners], async move {
                gang::read_owners(&reconciler.context.client, &reconciler.owners, due).await
            });
        }
    }

    /// It claims the pods, so that their reason does not change until the queue shows the hold.
    fn hold(&mut self, job: Job, held: bool, pods: &[Arc<Pod>]) {
        if self.taken.contains(&Claim::Holds) {
            return;
        }
        let members = pods.iter().filter(|pod| pod.job_key() == Some(&job.name.owner));
        let reconciler = self.reconciler.clone();
        self.start([claim(members), vec![Claim::Holds]].concat(), async move {
            reconciler.hold(&job, held).await?;
            tokio::time::sleep(BETWEEN_HOLDS).await;
            Ok(())
        });
    }

    fn annotate(&mut self, pod: Arc<Pod>, annotations: serde_json::Value) {
        let reconciler = self.reconciler.clone();
        self.start(
            claim([&pod]),
            async move { reconciler.annotate(&pod, annotations).await },
        );
    }

    /// A batch is for one node or one gang, and one owner, so that a node or a login that does not answer delays no other's pods.
    fn grant(&mut self, grants: Vec<Grant>) {
        let mut batches: BTreeMap<_, Vec<Grant>> = BTreeMap::new();
        for grant in grants.into_iter().filter(|grant| self.is_free(&grant.pod)) {
            let is_gang = grant.pod.request.gang.is_some();
            let key = if is_gang { &grant.job.name.owner } else { &grant.node };
            let batch = batches
                .entry((key.clone(), grant.job.user.clone(), grant.pod.request.user.clone()))
                .or_default();
            if is_gang || batch.len() < GRANTS_IN_A_BATCH {
                batch.push(grant);
            }
        }
        for batch in batches.into_values() {
            let (reconciler, claims) = (self.reconciler.clone(), claim(batch.iter().map(|grant| &grant.pod)));
            self.start(claims, async move { grant::publish(&reconciler, batch).await });
        }
    }

    /// Returns what to tell the pods that wait behind one which Slurm does not take.
    fn queue(
        &mut self,
        mut candidates: Vec<Candidate>,
        to_amend: Vec<Candidate>,
        pods: &[Arc<Pod>],
        live_jobs: usize,
    ) -> Vec<(Arc<Pod>, StatusUpdate)> {
        candidates.retain(|candidate| candidate.job.is_some() || candidate.members.iter().all(|pod| self.is_free(pod)));
        let Reconciler { context, checks, .. } = &*self.reconciler;
        let taken = self
            .reconciler
            .occupants(pods)
            .taken_for_good(&checks.lock().short_nodes);
        let mut due = submit::due(context, &mut checks.lock(), candidates, pods, taken, live_jobs);
        let to_amend = submit::amend::due(&checks.lock(), to_amend, common::now());
        due.exclusions
            .retain(|it| to_amend.iter().all(|other| other.job != it.job));
        for (submitter, queues) in due.submissions {
            let members = queues
                .iter()
                .flat_map(|(_, candidates)| candidates)
                .flat_map(|candidate| &candidate.members);
            let claims = [claim(members), vec![Claim::Submitter(submitter)]].concat();
            let reconciler = self.reconciler.clone();
            self.start(claims, async move { submit::submit(&reconciler, queues).await });
        }
        if !due.exclusions.is_empty() || !to_amend.is_empty() {
            let reconciler = self.reconciler.clone();
            self.start(vec![Claim::WaitingJobs], async move {
                submit::amend::amend(&reconciler, to_amend).await;
                submit::update_exclusions(&reconciler, due.exclusions).await
            });
        }
        due.updates
    }

    pub fn reap(&mut self, orphans: Vec<Orphan>, pods: &[Arc<Pod>]) {
        let mut by_user: BTreeMap<String, Vec<Orphan>> = BTreeMap::new();
        let mut reaped = self.reconciler.reaped.lock();
        let ids: HashSet<_> = orphans.iter().map(|orphan| orphan.job.id).collect();
        reaped.retain(|id, _| ids.contains(id));
        for orphan in orphans {
            if reaped
                .get(&orphan.job.id)
                .is_none_or(|told| common::now() >= told + REPEAT_REAPING_SECONDS)
            {
                by_user.entry(orphan.job.user.clone()).or_default().push(orphan);
            }
        }
        drop(reaped);
        for (user, orphans) in by_user {
            let reconciler = self.reconciler.clone();
            let known = pods.iter().map(|pod| pod.uid.clone()).collect();
            self.start(vec![Claim::Reaper(user)], async move {
                reaper::reap(&reconciler, orphans, known).await
            });
        }
    }
}

fn claim<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> Vec<Claim> {
    pods.into_iter().map(|pod| Claim::Pod(pod.uid.clone())).collect()
}
