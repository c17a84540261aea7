//! When an agent was at work for a pod, and that the pod then has one SIGTERM and its whole time.

use super::{CALM, Checker, Limit, NOTICE, touches};
use crate::Fault;
use crate::timeline::{PodLife, Run, Seconds, Sender, Span};

/// What admission leaves of a grace period, which is also all that an app has after its job's end.
pub(super) const CAPPED_GRACE: Seconds = 20.0;

/// Whether it keeps the agent of the pod's node from its work.
pub(super) fn is_agents(fault: &Fault, pod: &PodLife) -> bool {
    pod.node.is_some_and(|node| fault.stops_agent_of(node))
}

impl Checker<'_> {
    pub(super) fn has_agent(&self, pod: &PodLife, span: &Span) -> bool {
        pod.has_agent && !self.timeline.had(span, |fault| is_agents(fault, pod))
    }

    /// Whether the webhook must know by then that an agent holds the pod. It can be wrong after an agent was away, or
    /// was unready at the grant, until the shim has had time to correct it.
    pub(super) fn knows_of_agent(&self, pod: &PodLife, at: Seconds) -> bool {
        let started = pod.runs.first().map_or(at, |run| run.span.start);
        let is_wrong = |(fault, span): &(Fault, Span)| {
            let from = match fault {
                _ if span.start > at => return false,
                Fault::AgentUnready(node) if pod.node == Some(*node) && span.start <= started => started,
                _ if is_agents(fault, pod) => span.end.max(started),
                _ => return false,
            };
            let is_slow = |fault: &Fault| touches(fault, &[pod], &pod.user);
            let label_is_right = self.timeline.calm(span.end, CALM, Fault::slows_the_webhook);
            label_is_right > pod.created && at < self.timeline.calm(pod.unblocked(from), CALM, is_slow)
        };
        pod.has_agent && !self.timeline.faults.iter().any(is_wrong)
    }

    /// Promise 4. A pod that restarts always is deleted too, and so has a second SIGTERM.
    pub(super) fn has_one_sigterm(&mut self, pod: &PodLife, run: &Run) {
        let (end, name) = (run.span.end.min(self.now), &pod.name);
        let [(first, _), (second, _), ..] = run.sigterms[..] else {
            return;
        };
        if !self.is_agents_stop(pod, run, &(first..end)) {
            return;
        }
        if self
            .job_of(pod, run)
            .is_some_and(|(_, job)| job.has_lost_node_of(pod) && job.ended <= second)
        {
            self.verdict.limits.push(Limit::HurriedStop);
        } else {
            self.breach(
                4,
                format!("{name} has a second SIGTERM at {second:.1} s, though its agent is alive"),
            );
        }
    }

    /// Promise 4. An app has its grace period, as far as Slurm waits, and is not frozen in it.
    pub(super) fn has_its_time(&mut self, pod: &PodLife, run: &Run) {
        let Some(((told, sender), (_, job))) = run.sigterms.first().copied().zip(self.job_of(pod, run)) else {
            return;
        };
        let (end, name) = (run.span.end, &pod.name);
        if !run.was_killed || !self.has_agent(pod, &(told - NOTICE..end)) || job.has_lost_node_of(pod) {
            return;
        }
        if told > job.ended.max(run.span.start) + NOTICE && self.has_agent(pod, &(job.ended - NOTICE..told)) {
            self.breach(
                4,
                format!("{name} has its SIGTERM only at {told:.1} s, long after its job's end"),
            );
        }
        let due = (told + pod.grace).min(job.ended + pod.grace.min(CAPPED_GRACE)) - NOTICE;
        if end < due && self.is_agents_stop(pod, run, &(told..end)) {
            self.breach(
                4,
                format!("{name} is killed at {end:.1} s, and had until {due:.1} s to save its work"),
            );
        }
        // The kubelet may be late to kill it.
        let until = end.min(told + pod.grace.min(CAPPED_GRACE));
        let costs_time = |frozen: &&Span| frozen.end.min(until) - frozen.start.max(told) > NOTICE;
        for frozen in run.frozen.iter().filter(costs_time) {
            if frozen.start > told && sender == Sender::Kubelet && self.timeline.had(frozen, |_| true) {
                self.verdict.limits.push(Limit::FrozenWhileSaving);
            } else {
                self.breach(4, format!("{name} is frozen after its SIGTERM at {told:.1} s"));
            }
        }
    }

    /// Whether nothing but Slurm's end of its job stops the pod, with an agent there to see to that.
    fn is_agents_stop(&self, pod: &PodLife, run: &Run, span: &Span) -> bool {
        let is_users = pod.given_up.is_some_and(|at| at <= span.end);
        let Some((_, job)) = self.job_of(pod, run) else {
            return false;
        };
        // The kubelet stops a pod for a suspension or a timeout, and the agent cannot know of that SIGTERM.
        let had_other_cause = run.sigterms[0].1 == Sender::Kubelet
            && (self.may_stop_for_suspension(pod, job) <= span.start || self.was_kept_back(pod, job, span.start));
        !pod.restarts_always
            && !is_users
            && !had_other_cause
            && self.knows_of_agent(pod, span.start)
            && self.has_agent(pod, span)
    }
}
