//! Shows the job's state in the pod's annotations and Events.

use common::Epoch;
use common::api::keys::annotation;
use common::api::{Reason, ReasonCode};
use common::clock::timestamp;
use common::k8s::Pod;
use common::slurm::{Job, JobPhase, JobState, sbatch};
use serde_json::{Map, Value, json};

use super::Reconciler;
use runtime::k8s::EventType;

/// Slurm's estimate creeps with the clock, and a creep is not worth a write.
const ESTIMATE_TOLERANCE: Epoch = 120;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StatusUpdate {
    pub job: Option<u32>,
    pub user: Option<String>,
    pub state: Option<JobState>,
    pub reason: Option<Reason>,
    pub start: Option<Epoch>,
    pub end: Option<Epoch>,
    /// The job is on our hold, or is about to be.
    pub held: bool,
}

impl StatusUpdate {
    pub fn of(job: &Job) -> Self {
        Self {
            job: Some(job.id),
            user: Some(job.user.clone()),
            state: Some(job.state.clone()),
            reason: job
                .reason
                .as_ref()
                .filter(|_| !job.is_over())
                .map(|why| Reason::new(ReasonCode::Slurm, why)),
            start: job.start,
            end: job.end.filter(|_| job.phase() == JobPhase::Running),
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
        (self.job, &self.state, self.end, self.held)
            != (annotations.job, &annotations.state, annotations.end, annotations.held)
            || (annotations.stopped.is_none() && (self.reason != annotations.reason || start_moved))
    }

    pub fn annotations(&self) -> Map<String, Value> {
        let values = [
            (annotation::JOB_ID, self.job.map(|id| id.to_string())),
            (annotation::USER, self.user.clone()),
            (annotation::STATE, self.state.as_ref().map(JobState::to_string)),
            (annotation::HELD, self.held.then(|| "true".to_owned())),
            (annotation::START, self.start.and_then(timestamp)),
            (annotation::END, self.end.and_then(timestamp)),
        ];
        // An update that was overtaken must not wipe the job from the record.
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

    pub async fn publish(&self, reconciler: &Reconciler, pod: &Pod) -> anyhow::Result<()> {
        let mut annotations = self.annotations();
        // Another replica may be stopping the pod just now, and its reason must stay.
        if pod.annotations.stopped.is_some() || (pod.annotations.granted && self.reason == pod.annotations.reason) {
            annotations.remove(annotation::REASON);
            annotations.remove(annotation::REASON_CODE);
        }
        reconciler.write(pod, annotations.into(), json!({})).await?;
        let [why, before] = [&self.reason, &pod.annotations.reason].map(|it| it.as_ref().map(|it| &it.message));
        let (reason, news) = match (self.job, &self.state, why) {
            _ if !pod.is_active() || (&self.state, why) == (&pod.annotations.state, before) => {
                return Ok(());
            }
            (Some(job), Some(state), Some(why)) => ("SlurmJob", format!("Job {job} is {state}: {why}")),
            (Some(job), Some(state), None) => ("SlurmJob", format!("Job {job} is {state}")),
            (_, _, why) => ("SlurmWaiting", why.cloned().unwrap_or_default()),
        };
        reconciler
            .context
            .events
            .publish(pod.reference(), EventType::Normal, reason, &news);
        Ok(())
    }
}
