//! Decides how the shim has its pod stopped, and how it releases the job. No I/O and no clock.
//!
//! | When | The shim |
//! |---|---|
//! | The job is over, and no agent stops the app | Reports `Ending`. If the webhook does not answer, has the pod evicted. |
//! | The agent stops the app | Reports `Stopping`, and `Ending` once the app has gone |
//! | That agent goes meanwhile | Reports `AgentLost`. If the webhook does not answer, has the pod evicted. |
//! | SIGTERM, or the stop of a pod that never started | Tells the keeper how the pod ended, or else cancels the job |

use std::time::Duration;

use common::Epoch;
use common::api::agent::News;
use common::api::protocol::Report;
use common::budget::{Budget, seconds};

use super::step::{Action, Input};
use crate::pod::Record;

/// What the shim knew as it ceased to track the job.
#[derive(Debug, Clone, Copy, Default)]
pub struct Held {
    pub record: Record,
    pub job: u32,
    pub is_gang: bool,
    /// By the agent or the tether.
    pub reaches_keeper: bool,
    /// The keeper has the pod's outcome, and ends the job by itself.
    pub is_recorded: bool,
    /// It had logged out to wait.
    pub in_the_queue: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// A sidecar that exited by itself would just be restarted, so it waits for SIGTERM.
    #[default]
    Idle,
    AgentStops {
        since: Epoch,
    },
    /// The agent has stopped the app, and the webhook has yet to hear that.
    AgentIsDone,
    /// The webhook has yet to stop the pod.
    Reporting,
    Releasing,
}

#[derive(Debug, Default)]
pub struct Ending {
    held: Held,
    phase: Phase,
    /// The app can go at once on the agent's SIGTERM. The shim stays to report, or the pod would get no reason.
    outlasts_sigterm: bool,
    /// The webhook knows that the agent stops the app.
    is_heard: bool,
    is_terminated: bool,
    /// The job needs nothing more of the shim.
    is_released: bool,
}

impl Ending {
    pub fn new(held: Held) -> Self {
        Self {
            held,
            ..Self::default()
        }
    }

    pub fn without_a_job() -> Self {
        Self {
            is_released: true,
            ..Self::default()
        }
    }

    pub fn hears_agent(&self) -> bool {
        matches!(self.phase, Phase::AgentStops { .. })
    }

    pub fn is_done(&self) -> bool {
        self.is_terminated && self.phase == Phase::Idle
    }

    /// There is no report if the webhook has stopped a pod that never started.
    pub fn stop(&mut self, why: &str, report: Option<Report>, now: Epoch) -> Vec<Action> {
        let record = &mut self.held.record;
        let note = record.started.then(|| {
            record.stopped_at.get_or_insert(now);
            Action::Note(*record)
        });
        let next = match report {
            Some(report @ Report::Stopping { .. }) => {
                (self.phase, self.outlasts_sigterm, self.is_released) = (Phase::AgentStops { since: now }, true, true);
                vec![Action::Deliver(report)]
            }
            Some(report) => self.deliver(report, Phase::Reporting, Budget::WEBHOOK_TIME),
            None => self.after_the_stop(),
        };
        let first = [Action::CloseGate, Action::Log(format!("{why}. Stopping the pod."))];
        note.into_iter().chain(first).chain(next).collect()
    }

    pub fn step(&mut self, input: Input, now: Epoch) -> Vec<Action> {
        let job = self.held.job;
        match (input, self.phase) {
            (Input::Agent(Some(news)), _) if !matches!(news, News::Waiting | News::Stopped | News::Ended) => vec![],
            (Input::Agent(Some(News::Stopped)), Phase::AgentStops { since }) => {
                // The first report must come first, and not wait for its next try.
                let is_stuck = !self.is_heard && seconds(now - since) >= Budget::WEBHOOK_TIME;
                let again = [Action::DropReports, Action::Deliver(Report::Stopping { job })];
                let last = self.deliver(
                    Report::Ending { job, reason: None },
                    Phase::AgentIsDone,
                    Budget::CLEANUP_TIME,
                );
                again.into_iter().filter(|_| is_stuck).chain(last).collect()
            }
            (Input::Agent(_), Phase::AgentStops { since }) => {
                let seconds = (now - since).try_into().unwrap_or(0);
                let lost = self.deliver(
                    Report::AgentLost { job, seconds },
                    Phase::Reporting,
                    Budget::WEBHOOK_TIME,
                );
                [Action::DropReports].into_iter().chain(lost).collect()
            }
            (Input::Delivered(Report::Stopping { .. }), _) => {
                self.is_heard = true;
                vec![]
            }
            (Input::Delivered(_), Phase::AgentIsDone | Phase::Reporting) => self.after_the_stop(),
            (Input::TimerFired, Phase::AgentStops { .. } | Phase::AgentIsDone | Phase::Reporting) => self.give_up(),
            (Input::Terminated, phase) => {
                self.is_terminated = true;
                match phase {
                    Phase::AgentStops { .. } => vec![Action::StartTimer(Budget::CLEANUP_TIME)],
                    Phase::AgentIsDone | Phase::Reporting if self.outlasts_sigterm => vec![],
                    _ => [Action::CloseGate].into_iter().chain(self.release()).collect(),
                }
            }
            (Input::Recorded(is_recorded), phase) => {
                self.held.is_recorded = is_recorded;
                Vec::from_iter((phase == Phase::Releasing).then(|| self.cancel()).flatten())
            }
            (Input::Cancelled, _) => Vec::from_iter(self.released()),
            _ => vec![],
        }
    }

    fn deliver(&mut self, report: Report, phase: Phase, time: Duration) -> Vec<Action> {
        self.phase = phase;
        vec![Action::Deliver(report), Action::StartTimer(time)]
    }

    /// The webhook has not answered in time. The report goes on being sent until SIGTERM.
    fn give_up(&mut self) -> Vec<Action> {
        let actions = match self.phase {
            Phase::Reporting if self.held.record.started => {
                vec![Action::Log("Having the kubelet evict the pod.".into()), Action::Evict]
            }
            // The agent leaves the shim alive while it is connected, and Slurm waits for that. An eviction would only
            // lose the logs.
            _ => vec![Action::LeaveAgent],
        };
        self.outlasts_sigterm = false;
        if self.is_terminated {
            self.phase = Phase::Idle;
        }
        actions
    }

    fn after_the_stop(&mut self) -> Vec<Action> {
        self.phase = Phase::Idle;
        // A pod that never started may stay with its reason, and the reaper may be unable to see its job.
        let Record { job, started, .. } = self.held.record;
        let release = if job.is_some() && !started {
            self.release()
        } else {
            vec![]
        };
        release.into_iter().chain([Action::LeaveAgent]).collect()
    }

    fn release(&mut self) -> Vec<Action> {
        self.phase = Phase::Idle;
        if self.is_released {
            return vec![];
        }
        let Held {
            record,
            is_gang,
            reaches_keeper,
            ..
        } = self.held;
        let note = (!is_gang).then_some(Action::Note(Record {
            released: true,
            ..record
        }));
        let next = if reaches_keeper && !self.held.is_recorded {
            self.phase = Phase::Releasing;
            Some(Action::RecordOutcome)
        } else {
            self.cancel()
        };
        note.into_iter().chain(next).collect()
    }

    fn cancel(&mut self) -> Option<Action> {
        self.phase = Phase::Idle;
        match self.held {
            // The reaper ends its job, after the last member.
            Held { is_gang: true, .. } => None,
            Held { record, .. } if record.job.is_some() && self.held.is_recorded => self.released(),
            Held { in_the_queue, .. } => Some(Action::Cancel { in_the_queue }),
        }
    }

    fn released(&mut self) -> Option<Action> {
        let job = self.held.record.job?;
        self.is_released = true;
        Some(Action::Log(format!("Released job {job}.")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STOPPING: Report = Report::Stopping { job: 42 };
    const ENDING: Report = Report::Ending { job: 42, reason: None };

    fn held(started: bool) -> Held {
        let record = Record {
            job: Some(42),
            started,
            ..Record::default()
        };
        Held {
            record,
            job: 42,
            reaches_keeper: started,
            ..Held::default()
        }
    }

    fn stopped(held: Held, report: Report) -> Ending {
        let mut ending = Ending::new(held);
        let actions = ending.stop("It ended", Some(report.clone()), 10);
        assert!(actions.contains(&Action::CloseGate) && actions.contains(&Action::Deliver(report)));
        let is_noted = matches!(
            actions[0],
            Action::Note(Record {
                stopped_at: Some(10),
                ..
            })
        );
        assert_eq!(is_noted, held.record.started);
        ending
    }

    #[test]
    fn only_a_pod_that_runs_and_that_nothing_else_stops_is_evicted() {
        let evicts = |mut ending: Ending, inputs: Vec<Input>| {
            inputs.into_iter().for_each(|input| drop(ending.step(input, 11)));
            ending.step(Input::TimerFired, 20).contains(&Action::Evict)
        };
        assert!(evicts(stopped(held(true), ENDING), vec![]));
        assert!(evicts(
            stopped(held(true), STOPPING),
            vec![Input::Agent(None), Input::Delivered(STOPPING)]
        ));
        assert!(!evicts(stopped(held(true), ENDING), vec![Input::Delivered(ENDING)]));
        assert!(!evicts(stopped(held(false), ENDING), vec![]));
        assert!(!evicts(
            stopped(held(true), STOPPING),
            vec![Input::Agent(Some(News::Stopped))]
        ));
    }

    #[test]
    fn a_lost_agent_is_reported_with_the_time_that_the_app_has_had() {
        let actions = stopped(held(true), STOPPING).step(Input::Agent(None), 17);
        let lost = Action::Deliver(Report::AgentLost { job: 42, seconds: 7 });
        assert_eq!(actions[..2], [Action::DropReports, lost]);
    }

    #[test]
    fn the_last_report_waits_for_no_retry_of_the_first() {
        let starts_anew = |is_heard: bool, now| {
            let mut ending = stopped(held(true), STOPPING);
            if is_heard {
                ending.step(Input::Delivered(STOPPING), 10);
            }
            let actions = ending.step(Input::Agent(Some(News::Stopped)), now);
            actions.starts_with(&[Action::DropReports, Action::Deliver(STOPPING), Action::Deliver(ENDING)])
        };
        assert!(starts_anew(false, 13) && !starts_anew(false, 12) && !starts_anew(true, 13));
    }

    #[test]
    fn after_the_agents_stop_the_shim_outlasts_sigterm_until_it_is_heard_or_out_of_time() {
        for last in [Input::Delivered(ENDING), Input::TimerFired] {
            let mut ending = stopped(held(true), STOPPING);
            ending.step(Input::Terminated, 10);
            assert_eq!(
                ending.step(Input::Agent(Some(News::Stopped)), 11)[0],
                Action::Deliver(ENDING)
            );
            assert!(!ending.is_done());
            assert_eq!(ending.step(last, 11), [Action::LeaveAgent]);
            assert!(ending.is_done());
        }
    }

    #[test]
    fn a_job_is_cancelled_only_if_its_keeper_was_not_told_and_never_by_one_member() {
        let last = |is_gang, is_recorded| {
            let mut ending = Ending::new(Held { is_gang, ..held(true) });
            assert!(matches!(
                ending.step(Input::Terminated, 0)[..],
                [.., Action::RecordOutcome]
            ));
            let last = ending.step(Input::Recorded(is_recorded), 0).pop();
            assert!(ending.is_done());
            last
        };
        assert_eq!(last(false, true), Some(Action::Log("Released job 42.".into())));
        assert_eq!(last(false, false), Some(Action::Cancel { in_the_queue: false }));
        assert_eq!([last(true, true), last(true, false)], [None, None]);
    }

    #[test]
    fn a_pod_that_never_started_gives_its_job_back_at_once_and_only_once() {
        let mut ending = stopped(held(false), ENDING);
        assert!(
            ending
                .step(Input::Delivered(ENDING), 11)
                .contains(&Action::Cancel { in_the_queue: false })
        );
        ending.step(Input::Cancelled, 11);
        assert_eq!(ending.step(Input::Terminated, 12), [Action::CloseGate]);
    }
}
