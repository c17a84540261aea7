//! Why a pod is stopped, as its annotations and Events will tell it.

use common::api::{Reason, ReasonCode, StopReason};
use common::k8s::Pod;
use common::slurm::{Job, JobState};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stop {
    pub reason: StopReason,
    pub detail: Reason,
    /// The job's id and state, where they may not be on the pod yet.
    pub job: Option<(u32, JobState)>,
}

/// As [`Job::ending`], and with what only the pod's record tells: that the job has been requeued since its grant.
/// Slurm then shows it as completing like any other, and may even run it again.
pub fn ending(pod: &Pod, job: &Job, granted: bool, stop_on_suspend: bool) -> Option<StopReason> {
    let is_requeued = pod.annotations.restarts.is_some_and(|then| job.restarts > then);
    match job.ending(granted, stop_on_suspend) {
        _ if is_requeued && job.preempted => Some(StopReason::Preempted),
        _ if is_requeued => Some(StopReason::Requeued),
        ending => ending,
    }
}

impl Stop {
    pub fn new(reason: StopReason, message: impl AsRef<str>) -> Self {
        let detail = Reason::new(ReasonCode::Stopped, message);
        Self {
            reason,
            detail,
            job: None,
        }
    }

    pub fn ended(reason: StopReason, job: u32) -> Self {
        let mut stop = Self::new(reason, reason.describe(job));
        if reason == StopReason::Ended {
            stop.detail.code = ReasonCode::Unexplained;
        }
        stop
    }

    /// For a job that Slurm shows as over.
    pub fn after(job: &Job, ending: StopReason) -> Self {
        let cause = job.failure().or_else(|| job.suspension());
        cause
            .map(|cause| Self::new(ending, cause))
            .unwrap_or_else(|| Self::ended(ending, job.id))
            .of(job)
    }

    pub fn refused(why: impl AsRef<str>) -> Self {
        Self::new(StopReason::Refused, why)
    }

    pub fn refused_for(detail: Reason) -> Self {
        Self {
            detail,
            ..Self::refused("")
        }
    }

    pub fn hidden(job: u32, user: &str, site_user: &str) -> Self {
        Self::refused(format!(
            "Slurm hides job {job} of {user} from {site_user}, as under PrivateData=jobs, so its grant cannot be checked. \
             Have the site make {site_user} a coordinator of the job's account, or do without runAs and the namespace's own key"
        ))
    }

    pub fn of(self, job: &Job) -> Self {
        Self {
            job: Some((job.id, job.state.clone())),
            ..self
        }
    }

    /// What a pod is marked with.
    pub fn recorded(pod: &Pod) -> Option<Self> {
        // A later release may have written a reason that we do not know.
        let stop = Self::new(
            pod.annotations.stopped.as_ref()?.parse().unwrap_or(StopReason::Ended),
            "",
        );
        let detail = pod.annotations.reason.clone().unwrap_or(stop.detail);
        Some(Self { detail, ..stop })
    }

    /// What Slurm now says of a pod that was stopped before it had told why.
    pub fn explained(pod: &Pod, job: &Job) -> Option<Self> {
        Self::recorded(pod).filter(Self::is_unexplained)?;
        Some(Self::after(job, ending(pod, job, pod.annotations.granted, false)?)).filter(|stop| !stop.is_unexplained())
    }

    pub fn is_unexplained(&self) -> bool {
        self.detail.code == ReasonCode::Unexplained
    }
}
