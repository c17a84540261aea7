//! What the tracker hears, and what it asks for.

use std::time::Duration;

use common::Epoch;
use common::api::Outcome;
use common::api::agent::News;
use common::api::protocol::Report;
use common::slurm::reply::Message;
use common::slurm::script::SessionCommand;

use crate::pod::{Annotations, Record};

#[derive(Debug)]
pub enum Input {
    Opened {
        may_submit: bool,
        stop_on_suspend: bool,
    },
    Closed,
    /// The partition's `OverTimeLimit`, which comes with the credentials, whether or not a login succeeds.
    OverTime(Epoch),
    /// The webhook submits the job, and gives no credentials before the grant.
    Postponed,
    /// The pod runs without a job, for this reason.
    NoJob(String),
    Heard(Message),
    /// Nothing when the node's agent has gone.
    Agent(Option<News>),
    /// Comes at least once a second, connected or not.
    Tick(Annotations),
    /// The gate stays shut, since the grant of this job names other GPUs than Slurm's.
    WrongGpus(u32),
    /// The webhook has taken this report.
    Delivered(Report),
    TimerFired,
    /// Whether the keeper has the pod's outcome.
    Recorded(bool),
    Cancelled,
    /// SIGTERM.
    Terminated,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Send(SessionCommand),
    Log(String),
    Save(Record),
    /// As `Save`, with the note of a stop if there is one. A full disk must keep no pod from stopping, so it may fail.
    Note(Record),
    /// Slurm has answered.
    Recovered,
    /// Drop the session and start another.
    Reopen(String),
    /// Drop the session, and leave the job to the leader, which submits for all who wait and in order.
    HandOver(Report),
    /// Drop the session until it is needed.
    HangUp,
    /// Start a session after either.
    Dial,
    /// Tell the webhook once, and go on.
    Report(Report),
    /// Tell the webhook until it has heard, after the reports before.
    Deliver(Report),
    /// Cease to deliver those.
    DropReports,
    /// It replaces the last timer.
    StartTimer(Duration),
    OpenGate,
    CloseGate,
    /// Tell the keeper. An agent also takes it as the word to stop the app.
    Record(Outcome),
    /// The same with the outcome that the webhook tells.
    RecordOutcome,
    /// Ask the webhook whether the kubelet is stopping the pod, and if so tell the agent.
    ThawIfStopping,
    /// Have the kubelet evict the pod.
    Evict,
    LeaveAgent,
    /// `scancel`. A job that is `in_the_queue` may be left to the reaper.
    Cancel {
        in_the_queue: bool,
    },
}
