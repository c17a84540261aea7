//! What happened in a run, as the fakes saw it. The product has no say in it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use crate::Fault;
use crate::slurm::State;

/// Since the run began. What has not happened is at `NEVER`.
pub type Seconds = f64;
pub(crate) type Span = Range<Seconds>;
pub(crate) const NEVER: Seconds = Seconds::INFINITY;
/// A node's index and a GPU's.
pub(crate) type Gpu = (usize, u32);

#[derive(Debug)]
pub struct Timeline {
    origin: Instant,
    /// By UID.
    pub(crate) pods: BTreeMap<String, PodLife>,
    pub(crate) jobs: BTreeMap<u32, JobLife>,
    pub(crate) faults: Vec<(Fault, Span)>,
    /// The pods that got to run a command of their own choice on the login host.
    pub(crate) shells: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct PodLife {
    pub(crate) name: String,
    /// Its gang's name or its own, with which its job's name starts.
    pub(crate) title: String,
    /// Its job's owner.
    pub(crate) user: String,
    /// The grace period that it asked for.
    pub(crate) grace: Seconds,
    /// How many it asked for.
    pub(crate) gpus: usize,
    pub(crate) lacks_image: bool,
    pub(crate) restarts_always: bool,
    /// For how long it can be frozen before its liveness probe may fail.
    pub(crate) probe_fails_in: Seconds,
    pub(crate) node: Option<usize>,
    pub(crate) has_agent: bool,
    pub(crate) created: Seconds,
    pub(crate) runs: Vec<Run>,
    /// While its kubelet waited for a hook or an image.
    pub(crate) blocked: Vec<Span>,
    /// While its shim had a tether.
    pub(crate) tethered: Vec<Span>,
    /// When its user deleted it, or it failed by its own fault.
    pub(crate) given_up: Option<Seconds>,
    pub(crate) was_force_deleted: bool,
    /// When its kubelet first learnt that it is to stop.
    pub(crate) stopped: Option<Seconds>,
    /// Whether a shim that was alive had the kubelet's SIGTERM.
    pub(crate) shim_was_told: bool,
    /// When it had no process left, and would get none.
    pub(crate) ended: Option<Seconds>,
    /// It stays behind with that phase.
    pub(crate) has_succeeded: bool,
    /// Our annotation, for messages only.
    pub(crate) reason: String,
}

/// One start of a pod's app.
#[derive(Debug, Clone)]
pub(crate) struct Run {
    pub(crate) span: Span,
    pub(crate) gpus: Vec<u32>,
    /// The job that held the node for the pod at the start, with its GPUs there.
    pub(crate) grant: Option<(u32, Vec<u32>)>,
    /// Other members of its gang may have the rest of those GPUs.
    pub(crate) shares_node: bool,
    /// It came to its own end.
    pub(crate) did_its_work: bool,
    pub(crate) was_killed: bool,
    /// The runtime asked an agent before it created the container.
    pub(crate) was_vetted: bool,
    pub(crate) frozen: Vec<Span>,
    /// When each was sent. A frozen app takes it later.
    pub(crate) sigterms: Vec<(Seconds, Sender)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Sender {
    Agent,
    Kubelet,
}

#[derive(Debug, Clone)]
pub(crate) struct JobLife {
    /// The name that it was submitted under, if it is a pod's job.
    pub(crate) name: Option<String>,
    pub(crate) user: String,
    pub(crate) submitted: Seconds,
    pub(crate) gpus: Vec<Gpu>,
    /// From its start until Slurm could hand its devices on.
    pub(crate) held: Span,
    /// The longer of its keeper's leases.
    pub(crate) lease: Seconds,
    /// As at its start. Each suspension puts that off.
    pub(crate) time_limit: Seconds,
    /// The start of its `GraceTime`.
    pub(crate) preempted: Seconds,
    pub(crate) suspensions: Vec<Span>,
    pub(crate) ended: Seconds,
    pub(crate) ender: Option<Ender>,
    /// Those on which Slurm did not wait for its processes.
    pub(crate) lost_nodes: Vec<usize>,
    /// It ended while it was suspended.
    pub(crate) was_killed: bool,
    pub(crate) was_renamed: bool,
    /// With the rest of `slurmctld`'s state.
    pub(crate) was_lost: bool,
}

/// Who ended a job.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Ender {
    /// Or its administrator.
    Slurm(State),
    Keeper,
    Webhook,
    /// Through the login of the pod with this UID.
    Pod(String),
}

impl PodLife {
    pub(crate) fn is_in_gang(&self) -> bool {
        self.name != self.title
    }

    /// That time, or else when its kubelet last ceased to wait for a hook or an image.
    pub(crate) fn unblocked(&self, from: Seconds) -> Seconds {
        self.blocked.iter().map(|span| span.end).fold(from, Seconds::max)
    }
}

impl JobLife {
    /// When Slurm first told it to make way.
    pub(crate) fn warned(&self) -> Seconds {
        let suspended = self.suspensions.first().map_or(NEVER, |span| span.start);
        suspended.min(self.preempted)
    }

    pub(crate) fn has_lost_node_of(&self, pod: &PodLife) -> bool {
        // The reaper cancels a suspended job, and must not do so under a pod that it can still see.
        let is_excused = self.ender != Some(Ender::Webhook) || pod.was_force_deleted || !self.was_killed;
        is_excused && pod.node.is_some_and(|node| self.lost_nodes.contains(&node))
    }

    pub(crate) fn is_for(&self, pod: &PodLife) -> bool {
        let title = self.name.as_ref().and_then(|name| name.split_once(".k8s-"));
        title.is_some_and(|(title, _)| title == pod.title)
    }
}

impl Timeline {
    pub(crate) fn new() -> Self {
        Self {
            origin: Instant::now(),
            pods: BTreeMap::new(),
            jobs: BTreeMap::new(),
            faults: Vec::new(),
            shells: Vec::new(),
        }
    }

    pub(crate) fn now(&self) -> Seconds {
        self.origin.elapsed().as_secs_f64()
    }

    pub(crate) fn add_fault(&mut self, fault: Fault, length: Duration) {
        let now = self.now();
        self.faults.push((fault, now..now + length.as_secs_f64()));
    }

    /// Does nothing for a pod that no fake kubelet runs.
    pub(crate) fn edit_pod(&mut self, uid: &str, edit: impl FnOnce(&mut PodLife, Seconds)) {
        let now = self.now();
        if let Some(pod) = self.pods.get_mut(uid) {
            edit(pod, now);
        }
    }

    pub(crate) fn edit_job(&mut self, id: u32, edit: impl FnOnce(&mut JobLife, Seconds)) {
        let now = self.now();
        edit(self.jobs.get_mut(&id).unwrap(), now);
    }

    /// Whether such a fault was there at any time in the span.
    pub(crate) fn had(&self, span: &Span, is_such: impl Fn(&Fault) -> bool) -> bool {
        self.faults
            .iter()
            .any(|(fault, when)| meet(when, span) && is_such(fault))
    }

    /// The first time after `from` at which there has been no such fault for so long.
    pub(crate) fn calm(&self, from: Seconds, length: Seconds, is_such: impl Fn(&Fault) -> bool) -> Seconds {
        // Faults are in the order of their starts.
        let faults = self.faults.iter().filter(|(fault, _)| is_such(fault));
        let since = faults.fold(from, |since, (_, when)| match when.start < since + length {
            true => since.max(when.end),
            false => since,
        });
        since + length
    }
}

/// What is left of a span. The gaps are in order, and do not meet.
pub(crate) fn without(span: Span, gaps: &[Span]) -> Vec<Span> {
    let starts = [span.start].into_iter().chain(gaps.iter().map(|gap| gap.end));
    let ends = gaps.iter().map(|gap| gap.start).chain([span.end]);
    let parts = starts
        .zip(ends)
        .map(|(start, end)| start.max(span.start)..end.min(span.end));
    parts.filter(|part| !part.is_empty()).collect()
}

pub(crate) fn meet(a: &Span, b: &Span) -> bool {
    a.start < b.end && b.start < a.end
}
