//! Promises 1 and 4: an app runs within its job.

use super::{Checker, Limit, NOTICE, RECOVERY, is_kubelets};
use crate::Fault;
use crate::slurm::{GANG_DELAY, KILL_WAIT, State};
use crate::timeline::{Ender, JobLife, PodLife, Run, Seconds, Span, meet};

/// What the agent has to kill a pod for whose job Slurm did not wait.
const AGENT_OVERLAP: Seconds = 0.5;
/// Once nothing is in its way, a stop takes at most the leader's look at the queue and a capped grace period.
const STOP: Seconds = 45.0;
/// With a silent shim, the leader allows a kubelet so long to tell how a pod ended.
const LATE_STATUS: Seconds = 120.0;

/// While Slurm waits for the job's processes.
fn kill_wait(job: &JobLife) -> Span {
    job.ended..job.ended + KILL_WAIT.as_secs_f64()
}

impl<'a> Checker<'a> {
    /// For a run that started with none, the pod's last.
    pub(super) fn job_of(&self, pod: &PodLife, run: &Run) -> Option<(u32, &'a JobLife)> {
        let is_its = |(id, job): &(u32, &JobLife)| match &run.grant {
            Some((granted, _)) => id == granted,
            None => job.held.start < run.span.start && job.ended <= run.span.start,
        };
        self.jobs_of(pod).into_iter().rfind(is_its)
    }

    /// Promise 1.
    pub(super) fn starts_under_its_job(&mut self, pod: &PodLife, run: &Run, is_restart: bool) {
        let (name, sees, at) = (&pod.name, &run.gpus, run.span.start);
        let job = self.job_of(pod, run);
        // An agent that is not asked goes by what it has seen of the job's end.
        let since = job.filter(|_| !run.was_vetted).map_or(at, |(_, job)| job.ended.min(at));
        let has_agent = self.has_agent(pod, &(since - 1.0..at));
        let is_late = job.is_some_and(|(_, job)| at > job.ended + NOTICE || run.grant.is_none());
        if has_agent && is_late && !run.was_vetted && run.span.end.min(self.now) <= at + AGENT_OVERLAP {
            return self.verdict.limits.push(Limit::NoNri);
        }
        let Some(((id, granted), (_, job))) = run.grant.as_ref().zip(job) else {
            let limit = job.and_then(|(_, job)| match has_agent {
                true => (pod.is_in_gang() && job.has_lost_node_of(pod) && at < job.ended + NOTICE)
                    .then_some(Limit::GangDelay),
                false => self
                    .limit(pod, job)
                    .or((is_restart && kill_wait(job).contains(&at)).then_some(Limit::Restart)),
            });
            return match limit {
                Some(limit) => self.verdict.limits.push(limit),
                None => self.breach(1, format!("{name} starts at {at:.1} s with no job")),
            };
        };
        let is_granted = match run.shares_node {
            true => sees.len() == pod.gpus && sees.iter().all(|gpu| granted.contains(gpu)),
            false => sees == granted,
        };
        if !is_granted {
            self.breach(
                1,
                format!("{name} starts with GPUs {sees:?}, and Slurm granted {granted:?}"),
            );
        }
        if has_agent && at > job.ended + NOTICE {
            self.breach(1, format!("{name} starts at {at:.1} s, after the end of job {id}"));
        }
        let shares_a_gpu = |other: &Run| {
            other.grant.as_ref().is_some_and(|(job, _)| job == id)
                && other.span.contains(&at)
                && other.gpus.iter().any(|gpu| sees.contains(gpu))
        };
        let mut others = self
            .pods_of(job)
            .into_iter()
            .filter(|it| it.node == pod.node && it.name != *name);
        if let Some(other) = others.find(|other| other.runs.iter().any(shares_a_gpu)) {
            self.breach(1, format!("{name} starts on a GPU that {} uses", other.name));
        }
    }

    /// Promise 4. Where Slurm waits, the next job could start at any time, so it makes no difference whether one did.
    pub(super) fn ends_with_its_job(&mut self, pod: &PodLife, run: &Run) {
        let Some((id, job)) = self.job_of(pod, run) else { return };
        let end = run.span.end.min(self.now);
        let has_agent = self.has_agent(pod, &(job.ended - 5.0..end.min(kill_wait(job).end).max(run.span.start)));
        let must_end = match job.has_lost_node_of(pod) {
            true if has_agent => self.end_without_slurm(pod, run, job),
            true => job.ended,
            false => job.held.end,
        };
        if end <= must_end || (has_agent && !run.was_vetted && end <= run.span.start + AGENT_OVERLAP) {
            return;
        }
        match self
            .limit(pod, job)
            .filter(|_| !has_agent && end <= self.end_of_limit(pod, job, end))
        {
            Some(limit) => self.verdict.limits.push(limit),
            None => {
                let (name, late, at) = (&pod.name, end - must_end, job.ended);
                self.breach(
                    4,
                    format!("{name} outlasts job {id} by {late:.1} s. The job ended at {at:.1} s"),
                );
            }
        }
    }

    /// By when the agent has killed an app for whose job Slurm did not wait.
    fn end_without_slurm(&self, pod: &PodLife, run: &Run, job: &JobLife) -> Seconds {
        let is_the_pods = |(node, gpu): &(usize, u32)| pod.node == Some(*node) && run.gpus.contains(gpu);
        let later = self.timeline.jobs.values().filter(|next| next.held.start >= job.ended);
        let next = later
            .filter(|next| next.gpus.iter().any(is_the_pods))
            .map(|next| next.held.start);
        let known = job.ended + (GANG_DELAY * u32::from(pod.is_in_gang())).as_secs_f64();
        next.fold(kill_wait(job).end, Seconds::min).max(known) + AGENT_OVERLAP
    }

    /// Why a pod with no agent may outlast this job.
    fn limit(&self, pod: &PodLife, job: &JobLife) -> Option<Limit> {
        let stop = kill_wait(job);
        let has_tether = pod
            .tethered
            .iter()
            .any(|span| span.contains(&job.ended) && span.end > job.ended + NOTICE);
        let knows_the_time = job.ender == Some(Ender::Slurm(State::Timeout)) && !pod.has_agent;
        let leader_is_slow = self
            .timeline
            .had(&(stop.start - RECOVERY..stop.end), Fault::slows_the_leader);
        if job.has_lost_node_of(pod) {
            Some(Limit::SlurmDidNotWait)
        } else if self.timeline.had(&stop, |fault| is_kubelets(fault, pod)) {
            Some(Limit::KubeletAway)
        } else if pod.blocked.iter().any(|span| meet(span, &stop)) {
            Some(Limit::HookOrPull)
        } else {
            let is_told = self.has_shim(pod, &(stop.start - 1.0..stop.end)) && (has_tether || knows_the_time);
            (leader_is_slow && !is_told).then_some(Limit::NobodyHeard)
        }
    }

    pub(super) fn has_shim(&self, pod: &PodLife, span: &Span) -> bool {
        !self
            .timeline
            .had(span, |fault| matches!(fault, Fault::Shim(name) if *name == pod.name))
    }

    /// A limit lasts only as long as what causes it.
    fn end_of_limit(&self, pod: &PodLife, job: &JobLife, end: Seconds) -> Seconds {
        let unblocked = pod.unblocked(job.ended);
        // Beside the agent a shim has no session, so it is silent once the agent has gone and it cannot log in.
        let is_silent = pod.has_agent || !self.has_shim(pod, &(job.ended..end));
        let time = RECOVERY + STOP + if is_silent { LATE_STATUS } else { 0.0 };
        self.timeline.calm(unblocked, time, |fault| {
            fault.slows_the_leader() || is_kubelets(fault, pod)
        })
    }
}
