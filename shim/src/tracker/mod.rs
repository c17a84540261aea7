//! Decides what the shim does next, from what it has heard. No I/O and no clock.

mod agent;
mod ending;
mod step;

use common::Epoch;
use common::api::agent::News;
use common::api::protocol::{Report, WRONG_GPUS};
use common::api::{Outcome, StopReason};
use common::budget::Budget;
use common::slurm::reply::{Answer, Message};
use common::slurm::script::SessionCommand;
use common::slurm::{Job, sbatch};

use self::agent::AgentState;
use self::ending::{Ending, Held};
pub use self::step::{Action, Input};
use crate::pod::{Annotations, Record};
use crate::user_log;

/// After a signal Slurm's state can lag, so we ask this many times, a second apart.
const QUERIES_AFTER_A_SIGNAL: u8 = 3;
const ATTACH_SECONDS: Epoch = 60;
/// For how long a job may be missing from the pod's record before the webhook is told.
const UNSEEN_SECONDS: Epoch = 30;
/// For how long a session waits for the grant. It saves a login at the start, and costs the login host four tasks.
const IDLE_SESSION_SECONDS: Epoch = 30;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum LinkState {
    #[default]
    Down,
    /// Until the grant, or while the agent carries the heartbeat.
    HungUp,
    Finding,
    Found {
        since: Epoch,
    },
    Attaching {
        since: Epoch,
    },
    Attached,
    Detached,
}

#[derive(Debug, Default)]
pub struct JobTracker {
    record: Record,
    annotations: Annotations,
    link: LinkState,
    agent: AgentState,
    stop_on_suspend: bool,
    gate_is_open: bool,
    sbatch: Option<Answer>,
    time_limit: Option<Epoch>,
    /// When to tell the webhook that the job is not on the pod's record.
    unseen_at: Option<Epoch>,
    last_answer: Epoch,
    last_query: Epoch,
    queries_owed: u8,
    is_gang: bool,
    is_recorded: bool,
    /// It takes every input once there is no job to track.
    ending: Option<Ending>,
}

impl JobTracker {
    pub fn new(record: Record, is_gang: bool, now: Epoch) -> Self {
        Self {
            record,
            agent: AgentState::new(record.frozen, now),
            is_gang,
            last_answer: now,
            ..Self::default()
        }
    }

    pub fn is_tracking(&self) -> bool {
        self.ending.is_none()
    }

    pub fn is_done(&self) -> bool {
        self.ending.as_ref().is_some_and(Ending::is_done)
    }

    pub fn hears_agent(&self) -> bool {
        self.ending.as_ref().is_none_or(Ending::hears_agent)
    }

    pub fn gate_is_open(&self) -> bool {
        self.gate_is_open
    }

    fn is_granted(&self) -> bool {
        self.annotations.granted.is_some()
    }

    pub fn has_agent(&self) -> bool {
        self.agent.is_attached()
    }

    /// An agent that is about to answer may be stopping the app, which a stop of ours would send a second SIGTERM.
    fn awaits_agent(&self, now: Epoch) -> bool {
        self.record.started && self.agent.is_searching(now)
    }

    pub fn has_tether(&self) -> bool {
        self.link == LinkState::Attached
    }

    pub fn step(&mut self, input: Input, now: Epoch) -> Vec<Action> {
        if let Some(ending) = &mut self.ending {
            return ending.step(input, now);
        }
        let mut actions = match input {
            Input::Opened {
                may_submit,
                stop_on_suspend,
            } => {
                (self.link, self.stop_on_suspend, self.sbatch) = (LinkState::Finding, stop_on_suspend, None);
                match self.record {
                    Record { released: true, .. } => vec![Action::Send(SessionCommand::Release)],
                    Record { job: None, .. } if may_submit && self.annotations.job.is_none() => {
                        vec![Action::Send(SessionCommand::Submit)]
                    }
                    _ => vec![self.query(now)],
                }
            }
            Input::Closed => {
                self.link = LinkState::Down;
                vec![]
            }
            Input::OverTime(seconds) if seconds == self.record.over_time_seconds => vec![],
            Input::OverTime(seconds) => {
                self.record.over_time_seconds = seconds;
                vec![Action::Save(self.record)]
            }
            Input::Postponed if self.is_granted() => vec![Action::Reopen("the webhook does not see the grant".into())],
            Input::Postponed => vec![self.hang_up()],
            Input::Heard(message) => self.hear(message, now),
            Input::Agent(news) => self.hear_agent(news, now),
            Input::Tick(annotations) => self.see(annotations, now),
            Input::NoJob(why) => {
                self.ending = Some(Ending::without_a_job());
                vec![Action::Log(format!("{why}.")), Action::OpenGate]
            }
            Input::WrongGpus(job) => self.stop(WRONG_GPUS, Some(Report::WrongGpus { job }), now),
            Input::Terminated => self.cease_tracking().step(input, now),
            Input::Recorded(is_recorded) => {
                self.is_recorded = is_recorded;
                vec![]
            }
            Input::Delivered(_) | Input::TimerFired | Input::Cancelled => vec![],
        };
        actions.extend(self.advance(now));
        actions
    }

    fn query(&mut self, now: Epoch) -> Action {
        self.last_query = now;
        Action::Send(SessionCommand::Query)
    }

    fn hear(&mut self, message: Message, now: Epoch) -> Vec<Action> {
        match message {
            Message::Beat => {
                if self.link == LinkState::Attached {
                    self.last_answer = now;
                }
                vec![]
            }
            Message::Ended => self.end(&StopReason::Ended.describe(self.job()), None, now),
            Message::Attached { blind } => {
                self.link = LinkState::Attached;
                [Action::Recovered]
                    .into_iter()
                    .chain((blind && !self.gate_is_open).then_some(Action::Report(Report::Blind)))
                    .collect()
            }
            Message::Signalled => {
                self.queries_owed = QUERIES_AFTER_A_SIGNAL;
                vec![self.query(now)]
            }
            Message::Detached => {
                self.link = LinkState::Detached;
                vec![self.query(now)]
            }
            Message::Answer(answer) => match (answer.tag.as_str(), answer.result()) {
                ("jobs", Ok(list)) => self.read_jobs(&Job::parse_list(list), now),
                ("release", Ok(_)) => self.end("The pod's sandbox was restarted, which released its job", None, now),
                ("jobs", Err(_)) if self.link == LinkState::Attached => vec![],
                ("jobs" | "release", Err(why)) => vec![Action::Reopen(format!("cannot ask Slurm: {why}"))],
                _ => {
                    self.sbatch = Some(answer);
                    vec![]
                }
            },
        }
    }

    fn hear_agent(&mut self, news: Option<News>, now: Epoch) -> Vec<Action> {
        let ended = match self.annotations.early_stop {
            Some(_) => self.annotations.reason.clone(),
            None => StopReason::Ended.describe(self.job()),
        };
        let had_agent = self.has_agent();
        self.agent.hear(news, now);
        match news {
            None if had_agent => vec![Action::Log(
                "The node's agent has gone, so the heartbeat goes by SSH.".into(),
            )],
            Some(News::Attached | News::Frozen | News::Thawed) => {
                self.last_answer = now;
                self.set_frozen(news == Some(News::Frozen))
            }
            Some(News::GivenUp) => {
                self.record.frozen = false;
                let why = StopReason::Suspended.describe(self.job());
                let why = format!("{why}, and the pod cannot stay frozen");
                self.end(&why, Some(StopReason::Suspended), now)
            }
            Some(News::Signalled) => {
                self.queries_owed = QUERIES_AFTER_A_SIGNAL;
                vec![]
            }
            Some(News::Stopping | News::Stopped) => self.stop(&ended, Some(Report::Stopping { job: self.job() }), now),
            Some(News::Ended) => self.end(&ended, None, now),
            None | Some(News::Waiting | News::Recorded) => vec![],
        }
    }

    fn set_frozen(&mut self, is_frozen: bool) -> Vec<Action> {
        if std::mem::replace(&mut self.record.frozen, is_frozen) == is_frozen {
            return vec![];
        }
        let news = match is_frozen {
            true => format!("{}, so the pod is frozen.", StopReason::Suspended.describe(self.job())),
            false => "The pod runs again.".into(),
        };
        let actions = [Action::Note(self.record), Action::Log(news)].into_iter();
        actions.chain(is_frozen.then_some(Action::ThawIfStopping)).collect()
    }

    fn read_jobs(&mut self, jobs: &[Job], now: Epoch) -> Vec<Action> {
        self.last_answer = now;
        let id = self.record.job.or(self.annotations.job);
        let Some(job) = jobs.iter().find(|job| id.is_none_or(|id| id == job.id)) else {
            return match id {
                Some(id) => self.end(&StopReason::Gone.describe(id), Some(StopReason::Gone), now),
                None => self.without_a_job(),
            };
        };
        let mut actions = vec![];
        if self.annotations.granted.is_none() {
            actions.push(Action::Recovered);
        }
        if self.record.job.is_none() {
            (self.record.job, self.unseen_at) = (Some(job.id), Some(now + UNSEEN_SECONDS));
            actions.extend([
                Action::Save(self.record),
                Action::Log(format!("The job is {}.", job.id)),
            ]);
        }
        if job.state == common::slurm::JobState::Running {
            self.time_limit = job.end;
        }
        let stop_on_suspend = self.stop_on_suspend && !self.agent.will_freeze();
        let ending = job.ending(self.record.started, stop_on_suspend);
        match (ending.filter(|_| !self.awaits_agent(now)), self.link) {
            (Some(ending), _) => {
                let why = job.failure().or_else(|| job.suspension());
                let why = why.unwrap_or_else(|| ending.describe(job.id));
                // `Ended` says too little to be the last word.
                actions.extend(self.end(&why, Some(ending).filter(|ending| *ending != StopReason::Ended), now));
            }
            (None, LinkState::Detached) => {
                actions.push(Action::Reopen(format!("the heartbeat of job {} broke off", job.id)))
            }
            (None, LinkState::Finding) => self.link = LinkState::Found { since: now },
            (None, _) => {}
        }
        actions
    }

    fn without_a_job(&mut self) -> Vec<Action> {
        let Some(answer) = &self.sbatch else {
            return vec![Action::Reopen("the job is not in the queue yet".into())];
        };
        let (what, words) = match (sbatch::refusal(answer), answer.result()) {
            (Some(words), _) => ("refused the job", words),
            (None, Err(why)) => ("does not take the job now", why),
            (None, Ok(_)) => return vec![Action::Reopen("squeue does not show the job that sbatch took".into())],
        };
        self.link = LinkState::HungUp;
        vec![
            Action::Log(format!("Slurm {what}: {words}.")),
            Action::HandOver(Report::Deferred(words)),
        ]
    }

    fn see(&mut self, annotations: Annotations, now: Epoch) -> Vec<Action> {
        if annotations.stopped && self.awaits_agent(now) {
            return vec![];
        }
        let before = std::mem::replace(&mut self.annotations, annotations);
        if self.annotations.stopped {
            return self.see_stop(!before.stopped, now);
        }
        if self.agent.abandons_suspension(now) {
            if self.record.frozen {
                let why = "The node's agent has gone, and has left the pod frozen";
                return self.end(why, Some(StopReason::Suspended), now);
            }
            self.queries_owed = QUERIES_AFTER_A_SIGNAL;
        }
        if self.annotations.end != before.end {
            self.time_limit = self.annotations.end;
        }
        let news =
            user_log::waiting(&self.annotations).filter(|news| Some(news) != user_log::waiting(&before).as_ref());
        let told = [
            (&self.annotations.waited, &before.waited),
            (&self.annotations.warning, &before.warning),
        ];
        let told = told
            .into_iter()
            .filter(|(now, before)| !now.is_empty() && now != before);
        let mut actions: Vec<_> = news
            .into_iter()
            .chain(told.map(|(text, _)| format!("{text}.")))
            .map(Action::Log)
            .collect();
        let believed = self.annotations.agent.filter(|_| self.gate_is_open);
        let correction = self.agent.correction(believed, now);
        actions.extend(correction.map(|holds| Action::Report(Report::Agent { holds })));
        // A job that the leader does not see is left to its shim to cancel.
        let is_seen = self.annotations.job.is_some();
        let has_idled = matches!(self.link, LinkState::Found { since } if now - since >= IDLE_SESSION_SECONDS);
        if has_idled && is_seen && !self.is_granted() {
            actions.push(self.hang_up());
        }
        if !is_seen && self.unseen_at.is_some_and(|at| now >= at) {
            self.unseen_at = Some(now + 10 * UNSEEN_SECONDS);
            actions.push(Action::Report(Report::Unseen { job: self.job() }));
            // The job may have ended, and Slurm forgotten it, before the leader could look.
            if matches!(self.link, LinkState::Found { .. }) {
                actions.push(self.query(now));
            }
        }
        let limit = self
            .time_limit
            .map(|limit| limit.saturating_add(self.record.over_time_seconds));
        // A suspension puts the limit off.
        let is_counting = self.record.started && !self.agent.sees_to_a_suspension();
        let overtime = limit.filter(|limit| is_counting && now >= *limit);
        // Past its time limit, a pod runs only while its tether or Slurm keeps saying that the job does.
        if overtime.is_some_and(|limit| now - limit.max(self.last_answer) >= Budget::OVERTIME) {
            let why = format!(
                "{}, and Slurm cannot be asked for more",
                StopReason::TimeLimit.describe(self.job())
            );
            actions.extend(self.end(&why, Some(StopReason::TimeLimit), now));
            return actions;
        }
        let pause = if self.queries_owed > 0 {
            Some(1)
        } else {
            overtime.map(|_| 2)
        };
        let is_open = !matches!(self.link, LinkState::Down | LinkState::HungUp);
        if is_open && pause.is_some_and(|pause| now - self.last_query >= pause) {
            if self.link == LinkState::Attached && self.queries_owed == 0 {
                // The tether would tell of the end, so it is enough to know that it lives.
                self.last_query = now;
                actions.push(Action::Send(SessionCommand::Beat));
            } else {
                self.queries_owed = self.queries_owed.saturating_sub(1);
                actions.push(self.query(now));
            }
        }
        actions
    }

    fn see_stop(&mut self, is_new: bool, now: Epoch) -> Vec<Action> {
        let why = self.annotations.reason.clone();
        let early = self.annotations.early_stop.filter(|_| is_new && self.record.started);
        let end = match (self.has_agent(), self.record.started) {
            // The webhook may have left the app to the agent, and must hear if that fails.
            (true, _) => vec![],
            (false, true) => self.end(&why, None, now),
            (false, false) => self.stop(&why, None, now),
        };
        let record = early.map(|outcome| Action::Record(Outcome { at: now, ..outcome }));
        record.into_iter().chain(end).collect()
    }

    /// The gate opens only when the kubelet has seen the grant and the keeper is known to be on the node.
    fn advance(&mut self, now: Epoch) -> Vec<Action> {
        if !self.is_tracking() || !self.is_granted() || self.annotations.stopped {
            return vec![];
        }
        match self.link {
            _ if self.has_agent() && !self.record.released => self.advance_beside_agent(),
            LinkState::Attached => self.open_gate(),
            _ if self.agent.is_searching(now) => vec![],
            LinkState::HungUp => vec![self.dial()],
            // No step starts in a suspended job, and its lease stands still.
            LinkState::Found { .. } if !self.agent.sees_to_a_suspension() => {
                self.link = LinkState::Attaching { since: now };
                vec![Action::Send(SessionCommand::Attach)]
            }
            LinkState::Attaching { since } if now - since > ATTACH_SECONDS => {
                vec![Action::Reopen("srun does not start the heartbeat's step".into())]
            }
            _ => vec![],
        }
    }

    /// A session is needed only to ask what a signal meant.
    fn advance_beside_agent(&mut self) -> Vec<Action> {
        let mut actions = self.open_gate();
        match (self.link, self.queries_owed) {
            (LinkState::HungUp, 1..) => actions.push(self.dial()),
            (LinkState::Found { .. } | LinkState::Attaching { .. } | LinkState::Attached, 0) => {
                actions.extend([Action::Recovered, self.hang_up()]);
            }
            _ => {}
        }
        actions
    }

    fn open_gate(&mut self) -> Vec<Action> {
        let Some(granted) = self.annotations.granted.as_ref().filter(|_| !self.gate_is_open) else {
            return vec![];
        };
        (self.gate_is_open, self.record.started) = (true, true);
        self.record.job = self.record.job.or(self.annotations.job);
        vec![
            Action::Save(self.record),
            Action::Log(format!("Granted {granted}.")),
            Action::OpenGate,
        ]
    }

    fn hang_up(&mut self) -> Action {
        self.link = LinkState::HungUp;
        Action::HangUp
    }

    fn dial(&mut self) -> Action {
        self.link = LinkState::Down;
        Action::Dial
    }

    fn job(&self) -> u32 {
        self.record.job.or(self.annotations.job).unwrap_or_default()
    }

    fn end(&mut self, why: &str, reason: Option<StopReason>, now: Epoch) -> Vec<Action> {
        let (job, reason) = (self.job(), reason.map(|reason| reason.to_string()));
        self.stop(why, Some(Report::Ending { job, reason }), now)
    }

    fn stop(&mut self, why: &str, report: Option<Report>, now: Epoch) -> Vec<Action> {
        self.cease_tracking().stop(why, report, now)
    }

    fn cease_tracking(&mut self) -> &mut Ending {
        let held = Held {
            record: self.record,
            job: self.job(),
            is_gang: self.is_gang,
            reaches_keeper: self.has_agent() || self.has_tether(),
            is_recorded: self.is_recorded,
            in_the_queue: self.link == LinkState::HungUp && !self.record.started,
        };
        self.ending.insert(Ending::new(held))
    }
}

#[cfg(test)]
mod tests;
