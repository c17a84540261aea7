//! Carries out a plan in the background, so that no slow write or slow login keeps the queue from being read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use common::keys::mark;
use serde_json::json;
use tokio::task::{Id, JoinSet};

use super::Warden;
use super::grant::{self, Grant};
use super::plan::Step;
use super::reaper::{self, Stray};
use crate::cluster::Pod;
use crate::placement::{self, Candidate};

/// News of the queue can wait for the next plan, so it gets only this many of the API server's seats.
const NOTES_AT_ONCE: usize = 8;
const NOTES_IN_A_ROW: usize = 25;
const GRANT_BATCHES_AT_ONCE: usize = 2;
const GRANTS_IN_A_BATCH: usize = 25;
const REPEAT_REAPING_SECONDS: common::Epoch = 5;

/// What an errand has to itself while it runs.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Claim {
    Pod(String),
    Job(u32),
    NoteLane(usize),
    GrantLane(usize),
    /// A tenant's login can hang, and must then hold up only its own jobs.
    Submitter(String),
    Reaper(String),
}

pub struct Errands {
    warden: Arc<Warden>,
    running: JoinSet<()>,
    claims: HashMap<Id, Vec<Claim>>,
    taken: HashSet<Claim>,
}

impl Errands {
    pub fn new(warden: Arc<Warden>) -> Self {
        Self { warden, running: JoinSet::new(), claims: HashMap::new(), taken: HashSet::new() }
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

    fn start(&mut self, claims: Vec<Claim>, errand: impl Future<Output = anyhow::Result<()>> + Send + 'static) {
        if claims.iter().any(|claim| self.taken.contains(claim)) {
            return;
        }
        self.taken.extend(claims.iter().cloned());
        let task = self.running.spawn(async move {
            if let Err(error) = errand.await {
                tracing::warn!("{error:#}. Trying again");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        self.claims.insert(task.id(), claims);
    }

    pub fn carry_out(&mut self, steps: Vec<Step>) {
        let (mut notes, mut grants, mut candidates) = (Vec::new(), Vec::new(), Vec::new());
        for step in steps {
            let warden = self.warden.clone();
            match step {
                Step::Note(pod, note) => notes.push((pod, note)),
                Step::Grant(grant) => grants.push(grant),
                Step::Queue(members, job) => candidates.push(Candidate { members, job }),
                Step::Stop(pod, stop) => self.start(claim([&pod]), async move { warden.stop(&pod, &stop).await }),
                Step::Pin(pod, note, node) => {
                    self.start(claim([&pod]), async move { warden.pin(&pod, &note, &node).await })
                }
                Step::Hold(job, held) => {
                    self.start(vec![Claim::Job(job.id)], async move { warden.hold(&job, held).await })
                }
                Step::Enlist { pod, gang_id, rank } => {
                    self.annotate(pod, json!({ mark::GANG_ID: gang_id, mark::RANK: rank.to_string() }));
                }
                Step::Redirect(pod, master) => {
                    self.annotate(pod, json!({ format!("{}MASTER_ADDR", mark::ENV): master }))
                }
            }
        }
        self.grant(grants);
        self.queue(candidates);
        notes.retain(|(pod, _)| self.is_free(pod));
        let lanes = self.free_lanes(Claim::NoteLane, NOTES_AT_ONCE);
        let size = notes.len().div_ceil(lanes.len().max(1)).clamp(1, NOTES_IN_A_ROW);
        for (lane, batch) in lanes.into_iter().zip(notes.chunks(size)) {
            let (warden, batch) = (self.warden.clone(), batch.to_vec());
            let claims = [claim(batch.iter().map(|(pod, _)| pod)), vec![lane]].concat();
            self.start(claims, async move {
                let mut result = Ok(());
                for (pod, note) in batch {
                    result = note.publish(&warden, &pod).await.and(result);
                }
                result
            });
        }
    }

    fn free_lanes(&self, lane: fn(usize) -> Claim, count: usize) -> Vec<Claim> {
        (0..count).map(lane).filter(|lane| !self.taken.contains(lane)).collect()
    }

    fn annotate(&mut self, pod: Arc<Pod>, annotations: serde_json::Value) {
        let warden = self.warden.clone();
        self.start(claim([&pod]), async move { warden.write(&pod, annotations, json!({})).await });
    }

    /// A batch is for one node, so that a node that does not answer delays no other's pods.
    fn grant(&mut self, grants: Vec<Grant>) {
        let mut by_node: HashMap<String, Vec<Grant>> = HashMap::new();
        for grant in grants.into_iter().filter(|grant| self.is_free(&grant.pod)) {
            by_node.entry(grant.node.clone()).or_default().push(grant);
        }
        for (lane, mut batch) in
            self.free_lanes(Claim::GrantLane, GRANT_BATCHES_AT_ONCE).into_iter().zip(by_node.into_values())
        {
            batch.truncate(GRANTS_IN_A_BATCH);
            let (warden, claims) =
                (self.warden.clone(), [claim(batch.iter().map(|grant| &grant.pod)), vec![lane]].concat());
            self.start(claims, async move { grant::publish(&warden, batch).await });
        }
    }

    fn queue(&mut self, mut candidates: Vec<Candidate>) {
        candidates.retain(|candidate| candidate.job.is_some() || candidate.members.iter().all(|pod| self.is_free(pod)));
        for (submitter, batch) in placement::due(&self.warden, candidates) {
            let unsubmitted = batch.iter().filter(|candidate| candidate.job.is_none());
            let claims =
                [claim(unsubmitted.flat_map(|candidate| &candidate.members)), vec![Claim::Submitter(submitter)]];
            let warden = self.warden.clone();
            self.start(claims.concat(), async move { placement::queue(&warden, batch).await });
        }
    }

    pub fn reap(&mut self, strays: Vec<Stray>, pods: &[Arc<Pod>]) {
        let mut by_user: BTreeMap<String, Vec<Stray>> = BTreeMap::new();
        let mut reaped = self.warden.reaped.lock();
        let ids: HashSet<_> = strays.iter().map(|stray| stray.job.id).collect();
        reaped.retain(|id, _| ids.contains(id));
        for stray in strays {
            if reaped.get(&stray.job.id).is_none_or(|told| common::now() >= told + REPEAT_REAPING_SECONDS) {
                by_user.entry(stray.job.user.clone()).or_default().push(stray);
            }
        }
        drop(reaped);
        for (user, strays) in by_user {
            let (warden, known) = (self.warden.clone(), pods.iter().map(|pod| pod.uid.clone()).collect());
            self.start(vec![Claim::Reaper(user)], async move { reaper::reap(&warden, strays, known).await });
        }
    }
}

fn claim<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> Vec<Claim> {
    pods.into_iter().map(|pod| Claim::Pod(pod.uid.clone())).collect()
}
