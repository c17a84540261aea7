//! Works out when each Ready replica of a budget is due. No I/O and no clock.

use std::sync::Arc;

use common::Epoch;
use common::budget::Budget;

use super::inputs::RenewalInputs;
use super::objects::Replica;

/// Slurm gives a job without a time limit an end that is a year away.
const UNLIMITED: Epoch = 360 * 86_400;
/// Added to each renewal, for the controllers and for Slurm's next look at its queue.
const MARGIN: Epoch = 15;
/// The last renewal is to be over a twentieth of the job's time before its end, and at most this long.
const LONGEST_RESERVE: Epoch = 600;

/// A Ready replica with a time limit.
#[derive(Debug)]
pub struct Slot<'a> {
    pub replica: &'a Arc<Replica>,
    pub due: Epoch,
    /// The grace period that it would get before its time limit, if that is longer than its spec's.
    pub long_grace: Option<Epoch>,
    ready: Epoch,
    /// When it would be stopped.
    end: Epoch,
}

impl<'a> Slot<'a> {
    fn new(replica: &'a Arc<Replica>, inputs: &RenewalInputs<'_>) -> Option<Self> {
        let (pod, config) = (&replica.pod, inputs.config);
        let over_time = config.over_time_seconds(inputs.info, pod.annotations.partition.as_deref());
        let limit = pod.annotations.end?.saturating_add(over_time);
        let length = limit - pod.annotations.start?;
        if !replica.is_ready() || !(1..UNLIMITED).contains(&length) {
            return None;
        }
        let has_agent = pod.has_agent(|name| inputs.nodes.get(name).is_some_and(|node| node.has_agent()));
        let long_grace = pod.long_grace(config.budget(), has_agent);
        let end = long_grace.map_or(limit, |grace| Budget::early_stop(grace, limit, length));
        Some(Self {
            replica,
            due: end - (length / 20).min(LONGEST_RESERVE),
            long_grace,
            ready: inputs.history.first_ready(replica)?,
            end,
        })
    }

    /// A replacement may need the pod's name or its GPUs, and then waits for it to stop.
    fn stop_seconds(&self) -> Epoch {
        let in_spec = self.replica.pod.grace_seconds;
        self.long_grace.unwrap_or(in_spec).min(UNLIMITED)
    }
}

/// In the order of their ends.
pub fn schedule<'a>(replicas: &[&'a Arc<Replica>], inputs: &RenewalInputs<'_>) -> Vec<Slot<'a>> {
    let mut slots: Vec<_> = replicas.iter().filter_map(|it| Slot::new(it, inputs)).collect();
    slots.sort_by_key(|slot| (slot.end, &slot.replica.pod.name));
    let start_times = slots.iter().map(|slot| slot.ready - slot.replica.pod.created);
    // An only replica is down for its start whenever that is, so it gains nothing by an earlier one.
    let start_time = start_times.max().filter(|_| slots.len() > 1).unwrap_or(0).max(0);
    let all_starts = start_time.saturating_mul(slots.len().try_into().unwrap_or(Epoch::MAX));
    // From the last backwards, since each renewal must be over when the next is to begin.
    let mut next = Epoch::MAX;
    for slot in slots.iter_mut().rev() {
        let renewal = slot.stop_seconds() + start_time + start_time / 2 + MARGIN;
        next = slot.due.min(next).saturating_sub(renewal);
        // Without a lower bound, replicas that are slow to start would be evicted as soon as they are Ready.
        let serving = (slot.end - slot.ready).max(0);
        let share = if all_starts > serving / 2 { 4 } else { 2 };
        slot.due = next.max(slot.ready + serving / share);
    }
    slots
}
