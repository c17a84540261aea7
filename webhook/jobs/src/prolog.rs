//! Keeps a pod from its node and its grant while its job's Prolog runs, where the queue does not show that.
//!
//! A Prolog that fails sends the job back to the queue, and neither a pin nor a grant can be taken back. Slurm starts
//! no step before the Prolog is over, so an empty step tells. No I/O and no clock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use common::Epoch;
use common::api::{Reason, ReasonCode};
use common::k8s::Pod;

use crate::status::StatusUpdate;
use crate::step::Step;

/// Most Prologs are over sooner, and each write to a pod is work for the API server and the kubelet.
const UNTOLD_SECONDS: Epoch = 2;
/// After so long, or so many failures, the cause may as well be `srun`. The grant then goes ahead, and tells of that.
const LONGEST_SECONDS: Epoch = 600;
const MOST_FAILURES: u32 = 3;
const JOBS_IN_A_BATCH: usize = 25;

/// One run of a job: its id and its start.
type Run = (u32, Option<Epoch>);
/// Each with its number of nodes.
pub type Batch = Vec<(Run, u32)>;

#[derive(Debug, Default)]
pub struct Prologs(HashMap<Run, Wait>);

#[derive(Debug, Default)]
struct Wait {
    since: Epoch,
    last_wanted: Epoch,
    last_tried: Epoch,
    failures: u32,
    is_over: bool,
}

impl Prologs {
    /// Replaces the pins and grants of jobs that may be in their Prolog by word of that. Returns those jobs, by owner.
    pub fn hold_back(&mut self, steps: &mut Vec<Step>, now: Epoch) -> BTreeMap<String, Batch> {
        self.0.retain(|_, wait| now < wait.last_wanted + LONGEST_SECONDS);
        let mut by_user = BTreeMap::<String, BTreeMap<_, _>>::new();
        for step in std::mem::take(steps) {
            let Some((pod, mut update)) = start_of(&step) else {
                steps.push(step);
                continue;
            };
            let run = (update.job.unwrap_or_default(), update.start);
            let wait = self.0.entry(run).or_insert_with(|| Wait {
                since: now,
                ..Wait::default()
            });
            wait.last_wanted = now;
            if wait.is_over || wait.failures >= MOST_FAILURES || now >= wait.since + LONGEST_SECONDS {
                steps.push(step);
                continue;
            }
            // Least recently tried first, so that one slow node keeps no other job waiting for long.
            let jobs = by_user.entry(update.user.clone().unwrap_or_default()).or_default();
            jobs.insert((wait.last_tried, run), pod.layout().nodes());
            if now >= wait.since + UNTOLD_SECONDS {
                update.reason = Some(Reason::new(ReasonCode::Slurm, "Prolog"));
                steps.extend(Step::update(&pod, update));
            }
        }
        let batch = |jobs: BTreeMap<(Epoch, Run), u32>| {
            let first = jobs.into_iter().take(JOBS_IN_A_BATCH);
            first.map(|((_, run), nodes)| (run, nodes)).collect()
        };
        by_user.into_iter().map(|(user, jobs)| (user, batch(jobs))).collect()
    }

    /// `code` is the step's exit status.
    pub fn record(&mut self, run: Run, code: i32, now: Epoch) {
        const TIMED_OUT: [i32; 2] = [124, 137];
        if let Some(wait) = self.0.get_mut(&run) {
            (wait.last_tried, wait.is_over) = (now, code == 0);
            wait.failures += u32::from(!TIMED_OUT.contains(&code));
        }
    }
}

fn start_of(step: &Step) -> Option<(Arc<Pod>, StatusUpdate)> {
    match step {
        Step::Pin(pod, update, _) => Some((pod.clone(), update.clone())),
        Step::Grant(grant) => Some((grant.pod.clone(), StatusUpdate::of(&grant.job))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUN: Run = (7, Some(100));

    /// What becomes of the pin of a job that started then.
    fn pin(prologs: &mut Prologs, start: Epoch, now: Epoch) -> String {
        let update = StatusUpdate {
            job: Some(RUN.0),
            start: Some(start),
            ..StatusUpdate::default()
        };
        let mut steps = vec![Step::Pin(Arc::default(), update, "node1".into())];
        let asked = prologs.hold_back(&mut steps, now);
        match (steps.pop(), asked.len()) {
            (Some(Step::Pin(..)), 0) => "pinned".into(),
            (Some(Step::Update(_, update)), 1) => update.reason.unwrap().message,
            (None, 1) => "untold".into(),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_pod_waits_until_a_step_has_run_and_again_after_a_requeue() {
        let prologs = &mut Prologs::default();
        assert_eq!(pin(prologs, 100, 0), "untold");
        (1..5).for_each(|round| prologs.record(RUN, 124, 10 * round));
        assert_eq!(pin(prologs, 100, 40), "Prolog");
        prologs.record(RUN, 0, 41);
        assert_eq!([pin(prologs, 100, 41), pin(prologs, 300, 42)], ["pinned", "untold"]);
    }

    #[test]
    fn an_srun_that_fails_or_hangs_is_not_called_a_prolog_for_ever() {
        let (failing, hanging) = (&mut Prologs::default(), &mut Prologs::default());
        pin(failing, 100, 0);
        (0..MOST_FAILURES).for_each(|_| failing.record(RUN, 1, 1));
        assert_eq!(pin(failing, 100, 1), "pinned");
        assert_eq!(
            [0, 599, 600].map(|now| pin(hanging, 100, now)),
            ["untold", "Prolog", "pinned"]
        );
    }
}
