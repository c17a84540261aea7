//! Shows the job's state in the pod's annotations and Events.

use common::Epoch;
use common::api::keys::annotation;
use common::clock::timestamp;
use common::k8s::Pod;
use common::slurm::{Job, Phase, sbatch};
use common::text::one_line;
use serde_json::{Map, Value, json};

use super::Reconciler;
use runtime::k8s::EventType;

/// Slurm's estimate creeps with the clock, and a creep is not worth a write.
const ESTIMATE_TOLERANCE: Epoch = 120;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StatusUpdate {
    pub job: Option<u32>,
    pub user: Option<String>,
    pub state: Option<String>,
    pub reason: Option<String>,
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
            reason: job.reason.as_deref().map(one_line).filter(|_| !job.is_over()),
            start: job.start,
            end: job.end.filter(|_| job.phase() == Phase::Running),
            held: false,
        }
    }

    /// For a pod that has no job yet.
    pub fn waiting(why: &str) -> Self {
        Self {
            reason: Some(one_line(why)),
            ..Self::default()
        }
    }

    /// For a pod whose `sbatch` failed, and may work later.
    pub(crate) fn not_submitted(failure: &str) -> Self {
        match sbatch::limit(failure) {
            Some(limit) => Self::waiting(limit),
            None => Self::waiting(&format!("cannot submit the job: {failure}")),
        }
    }

    pub fn differs_from(&self, pod: &Pod) -> bool {
        let marks = &pod.marks;
        let start_moved = match (self.start, marks.start) {
            (Some(new), Some(old)) => new.abs_diff(old) > ESTIMATE_TOLERANCE.unsigned_abs(),
            (new, old) => new != old,
        };
        (self.job, &self.state, self.end, self.held) != (marks.job, &marks.state, marks.end, marks.held)
            || (marks.stopped.is_none() && (self.reason != marks.reason || start_moved))
    }

    pub fn annotations(&self) -> Map<String, Value> {
        let values = [
            (annotation::JOB_ID, self.job.map(|id| id.to_string())),
            (annotation::USER, self.user.clone()),
            (annotation::STATE, self.state.clone()),
            (annotation::REASON, self.reason.clone()),
            (annotation::HELD, self.held.then(|| "true".to_owned())),
            (annotation::START, self.start.and_then(timestamp)),
            (annotation::END, self.end.and_then(timestamp)),
        ];
        // An update that was overtaken must not wipe the job from the record.
        let may_clear = |name: &str| {
            [annotation::REASON, annotation::START, annotation::END].contains(&name)
                || (name == annotation::HELD && self.job.is_some())
        };
        values
            .into_iter()
            .filter(|(name, v)| v.is_some() || may_clear(name))
            .map(|(name, v)| (name.into(), json!(v)))
            .collect()
    }

    pub async fn publish(&self, reconciler: &Reconciler, pod: &Pod) -> anyhow::Result<()> {
        let mut annotations = self.annotations();
        // Another replica may be stopping the pod just now, and its reason must stay.
        if pod.marks.stopped.is_some() || (pod.marks.granted && self.reason == pod.marks.reason) {
            annotations.remove(annotation::REASON);
        }
        reconciler.write(pod, annotations.into(), json!({})).await?;
        let (reason, news) = match (self.job, &self.state, &self.reason) {
            _ if !pod.is_active() || (&self.state, &self.reason) == (&pod.marks.state, &pod.marks.reason) => {
                return Ok(());
            }
            (Some(job), Some(state), Some(why)) => ("SlurmJob", format!("Job {job} is {state}: {why}")),
            (Some(job), Some(state), None) => ("SlurmJob", format!("Job {job} is {state}")),
            (_, _, why) => ("SlurmWaiting", why.clone().unwrap_or_default()),
        };
        reconciler
            .context
            .events
            .publish(pod.reference(), EventType::Normal, reason, &news);
        Ok(())
    }
}
