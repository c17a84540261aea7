//! Promises 4 and 5: an app stands still while its job is suspended, and at no other time.

use super::agents::is_agents;
use super::{CALM, Checker, NOTICE, touches};
use crate::Fault;
use crate::agent::STARTED;
use crate::timeline::{JobLife, NEVER, PodLife, Run, Seconds, Span, without};

/// An agent that is back so soon finds its suspended pods waiting. Their shims allow it a minute.
const SHORT_ABSENCE: Seconds = 50.0;

impl Checker<'_> {
    /// By when the kubelet has stopped a pod that no agent holds. An agent that stays away is no reason to be later.
    fn fallback(&self, pod: &PodLife, from: Seconds) -> Seconds {
        let is_slow = |fault: &Fault| touches(fault, &[pod], &pod.user) && !is_agents(fault, pod);
        self.timeline.calm(pod.unblocked(from), CALM, is_slow) + pod.grace
    }

    /// The first time by which an agent has been at work for so long.
    fn with_agent_for(&self, pod: &PodLife, from: Seconds, length: Seconds) -> Seconds {
        // A new agent finds no keeper without its directory.
        let is_away = |fault: &Fault| {
            is_agents(fault, pod) || matches!(fault, Fault::CleanedTmp(node) if pod.node == Some(*node))
        };
        match pod.has_agent {
            true => self.timeline.calm(from, length, is_away),
            false => NEVER,
        }
    }

    /// Promise 4. Slurm does not wait here, so a pod that is stopped has its whole grace period.
    pub(super) fn rests_with_its_job(&mut self, pod: &PodLife, run: &Run) {
        let Some((id, job)) = self.job_of(pod, run) else { return };
        for suspension in &job.suspensions {
            let both = suspension.start.max(run.span.start)..suspension.end.min(run.span.end).min(self.now);
            for work in without(both, &run.frozen) {
                let from = work.start.max(run.span.start + STARTED.as_secs_f64());
                let frozen = self.with_agent_for(pod, from, NOTICE);
                let by_agent = match run.sigterms.iter().rfind(|(at, _)| *at <= frozen) {
                    _ if gives_up_at(pod, suspension) <= frozen => NEVER,
                    Some((at, _)) => self.with_agent_for(pod, from.max(*at), pod.grace + NOTICE),
                    None => frozen,
                };
                let due = by_agent.min(self.fallback(pod, from));
                if due < work.end {
                    self.breach(
                        4,
                        format!("{} still works at {due:.1} s, though job {id} is suspended", pod.name),
                    );
                }
            }
        }
    }

    /// Promise 5. An agent thaws a pod, or else its shim has it stopped.
    pub(super) fn is_frozen_for_no_longer(&mut self, pod: &PodLife, run: &Run) {
        let Some((id, job)) = self.job_of(pod, run) else { return };
        let name = &pod.name;
        for frozen in &run.frozen {
            let frozen = frozen.start..frozen.end.min(self.now);
            for idle in without(frozen.clone(), &job.suspensions) {
                let due = self.with_agent_for(pod, idle.start, NOTICE);
                let due = due.min(self.fallback(pod, idle.start));
                if due < idle.end {
                    self.breach(
                        5,
                        format!("{name} is still frozen at {due:.1} s, though job {id} is not suspended"),
                    );
                }
            }
            let is_left_frozen = |(fault, span): &&(Fault, Span)| {
                matches!(fault, Fault::AgentRemoved(node) if pod.node == Some(*node))
                    && (frozen.start..frozen.end - NOTICE).contains(&span.start)
                    && span.end > span.start + NOTICE
                    && self.has_only(pod, span)
            };
            if let Some((_, span)) = self.timeline.faults.iter().find(is_left_frozen) {
                let at = span.start;
                self.breach(
                    5,
                    format!("{name} stays frozen, and its agent was removed at {at:.1} s"),
                );
            }
            let fails = frozen.start + pod.probe_fails_in;
            if fails < frozen.end && self.has_agent(pod, &(frozen.start..fails)) && run.sigterms.is_empty() {
                self.breach(5, format!("{name} is frozen at {fails:.1} s, when its probe fails"));
            }
        }
    }

    /// Whether the agent was at work until this fault of its own began.
    fn has_only(&self, pod: &PodLife, own: &Span) -> bool {
        let mut others = self.timeline.faults.iter().filter(|(_, span)| span != own);
        !others.any(|(fault, span)| is_agents(fault, pod) && (span.start - 1.0..span.end + 1.0).contains(&own.start))
    }

    /// From when a suspension was a reason to stop the pod. A gang is frozen whole, or not at all.
    pub(super) fn may_stop_for_suspension(&self, pod: &PodLife, job: &JobLife) -> Seconds {
        let mut first = NEVER;
        for member in self.gang_of(pod) {
            for suspension in &job.suspensions {
                first = first.min(self.loses_hold(member, suspension));
            }
        }
        first
    }

    fn loses_hold(&self, pod: &PodLife, suspension: &Span) -> Seconds {
        if pod.node.is_none() || pod.ended.is_some_and(|at| at < suspension.start - CALM) {
            return NEVER;
        }
        let heard = suspension.start + NOTICE;
        if !self.knows_of_agent(pod, suspension.start) || !self.has_agent(pod, &(suspension.start..heard)) {
            return suspension.start;
        }
        let is_too_long = |span: &Span| {
            let back = self.with_agent_for(pod, span.start, NOTICE);
            // A shim that starts again knows only that its pod is frozen, and not that it is thawed.
            back > span.start + SHORT_ABSENCE || !self.has_shim(pod, &(suspension.start - CALM..back))
        };
        let absences = self.timeline.faults.iter().filter(|(fault, span)| {
            is_agents(fault, pod) && (heard..suspension.end + NOTICE).contains(&span.start) && is_too_long(span)
        });
        let starts = absences.map(|(_, span)| span.start);
        starts.fold(gives_up_at(pod, suspension), Seconds::min)
    }
}

/// When an agent may thaw the pod to have it stopped, because its liveness probe is about to fail.
fn gives_up_at(pod: &PodLife, suspension: &Span) -> Seconds {
    let at = suspension.start + pod.probe_fails_in - NOTICE;
    if at < suspension.end + NOTICE { at } else { NEVER }
}
