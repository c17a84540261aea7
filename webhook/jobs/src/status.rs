//! Shows the job's state in the pod's annotations and Events.

use common::Epoch;
use common::api::keys::annotation;
use common::api::{Reason, ReasonCode};
use common::clock::timestamp;
use common::k8s::Pod;
use common::slurm::{Job, JobPhase, JobState, sbatch};
use serde_json::{Map, Value, json};

/// Slurm's estimate of a start moves with the clock. A change smaller than this is not written.
const ESTIMATE_TOLERANCE: Epoch = 120;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StatusUpdate {
    pub job: Option<u32>,
    pub user: Option<String>,
    pub state: Option<JobState>,
    pub reason: Option<Reason>,
    pub start: Option<Epoch>,
    pub end: Option<Epoch>,
    /// Nothing leaves the pod's as it is.
    pub time_limit: Option<String>,
    /// The job is on our hold, or is about to be.
    pub held: bool,
}

impl StatusUpdate {
    pub fn of(job: &Job) -> Self {
        let slurms = job.reason.as_ref().filter(|_| !job.is_over());
        let suspension = job.suspension().map(|why| Reason::new(ReasonCode::Suspended, why));
        Self {
            job: Some(job.id),
            user: Some(job.user.clone()),
            state: Some(job.state.clone()),
            reason: suspension.or_else(|| slurms.map(|why| Reason::new(ReasonCode::Slurm, why))),
            start: job.start,
            end: job.end.filter(|_| job.phase() == JobPhase::Running),
            time_limit: job.limit.clone(),
            held: false,
        }
    }

    /// For a pod that has no job yet.
    pub fn waiting(why: Reason) -> Self {
        Self {
            reason: Some(why),
            ..Self::default()
        }
    }

    /// For a pod whose `sbatch` failed, and may work later.
    pub(crate) fn not_submitted(failure: &str) -> Self {
        let why = sbatch::limit(failure).map_or_else(|| format!("cannot submit the job: {failure}"), str::to_owned);
        Self::waiting(Reason::new(ReasonCode::NotSubmitted, why))
    }

    pub fn differs_from(&self, pod: &Pod) -> bool {
        let annotations = &pod.annotations;
        let start_moved = match (self.start, annotations.start) {
            (Some(new), Some(old)) => new.abs_diff(old) > ESTIMATE_TOLERANCE.unsigned_abs(),
            (new, old) => new != old,
        };
        let has_new_limit = self.time_limit.is_some() && self.time_limit != annotations.time_limit;
        (self.job, &self.state, self.end, self.held)
            != (annotations.job, &annotations.state, annotations.end, annotations.held)
            || (annotations.stopped.is_none() && (self.reason != annotations.reason || start_moved || has_new_limit))
    }

    pub fn annotations(&self) -> Map<String, Value> {
        let values = [
            (annotation::JOB_ID, self.job.map(|id| id.to_string())),
            (annotation::USER, self.user.clone()),
            (annotation::STATE, self.state.as_ref().map(JobState::to_string)),
            (annotation::HELD, self.held.then(|| "true".to_owned())),
            (annotation::START, self.start.and_then(timestamp)),
            (annotation::END, self.end.and_then(timestamp)),
            (annotation::TIME_LIMIT, self.time_limit.clone()),
        ];
        // Never clear the job: this update may have been planned before the pod got one.
        let may_clear = |name: &str| {
            [annotation::START, annotation::END].contains(&name) || (name == annotation::HELD && self.job.is_some())
        };
        values
            .into_iter()
            .filter(|(name, v)| v.is_some() || may_clear(name))
            .map(|(name, v)| (name.into(), json!(v)))
            .chain(Reason::patch(self.reason.as_ref()))
            .collect()
    }

    /// The annotations to write over those that the pod has.
    pub fn patch_for(&self, pod: &Pod) -> Map<String, Value> {
        let (mut patch, old) = (self.annotations(), &pod.annotations);
        // Another replica may be stopping the pod just now, and its reason must stay.
        if old.stopped.is_some() || (old.granted && self.reason == old.reason) {
            patch.remove(annotation::REASON);
            patch.remove(annotation::REASON_CODE);
        }
        patch
    }

    /// The reason and the message of an Event, if the update is news to the pod's user.
    pub fn event_for(&self, pod: &Pod) -> Option<(&'static str, String)> {
        let old = &pod.annotations;
        let is_news = self.state != old.state || self.message() != old.reason.as_ref().map(|it| &it.message);
        let start = self
            .start
            .filter(|_| self.state == Some(JobState::Pending))
            .and_then(timestamp);
        let estimate = start
            .map(|at| format!(". Slurm expects it to start at {at}"))
            .unwrap_or_default();
        let is_news = is_news || (!estimate.is_empty() && old.start.is_none());
        (is_news && pod.is_active()).then(|| match (self.job, &self.state, self.message()) {
            (_, Some(JobState::Suspended), Some(why)) => ("SlurmJob", why.clone()),
            (Some(job), Some(state), Some(why)) => ("SlurmJob", format!("Job {job} is {state}: {why}{estimate}")),
            (Some(job), Some(state), None) => ("SlurmJob", format!("Job {job} is {state}")),
            (_, _, why) => ("SlurmWaiting", why.cloned().unwrap_or_default()),
        })
    }

    fn message(&self) -> Option<&String> {
        self.reason.as_ref().map(|reason| &reason.message)
    }
}
