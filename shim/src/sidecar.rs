//! The sidecar's loop: it tells [`JobTracker`] what happens, and does what that decides.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use common::api::Outcome;
use common::api::agent::{News, STOPPING};
use common::api::protocol::{KEEPER_IS_BLIND, Report};
use common::api::request::Request;
use common::ssh::Transport;
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout};
use tracing::{info, warn};

use crate::agent::AgentLink;
use crate::pod::{Record, Volumes};
use crate::poll::PollInterval;
use crate::session::{LONGEST_BACKOFF, Session};
use crate::tracker::{Action, Input, JobTracker};
use crate::webhook::Webhook;

/// For each step of a job's release. Giving up would record a success as cancelled, so it allows for a busy cluster.
/// If the kubelet kills the shim sooner, the job falls to the reaper and the keeper.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);
/// The shim hears nothing else meanwhile.
const ASK_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Sidecar {
    webhook: Arc<dyn Webhook>,
    volumes: Box<dyn Volumes>,
    session: Session,
    tracker: JobTracker,
    agent: Option<AgentLink>,
    inputs: VecDeque<Input>,
    actions: VecDeque<Action>,
    /// The first is being delivered.
    reports: VecDeque<Report>,
    delivery: JoinSet<()>,
    interval: PollInterval,
    tick: Pin<Box<Sleep>>,
    timer: Option<Instant>,
}

impl Sidecar {
    pub fn new(
        request: &Request,
        webhook: Arc<dyn Webhook>,
        transport: Arc<dyn Transport>,
        volumes: Box<dyn Volumes>,
    ) -> anyhow::Result<Self> {
        info!("Asking Slurm for {request}.");
        let record = volumes.load();
        Ok(Self {
            session: Session::new(webhook.clone(), transport, record.started)?,
            tracker: JobTracker::new(record, request.gang.is_some(), common::now()),
            agent: None,
            inputs: VecDeque::new(),
            actions: VecDeque::from_iter(
                record
                    .stopped_at
                    .map(|_| Action::Note(record))
                    .into_iter()
                    .chain([Action::Dial]),
            ),
            reports: VecDeque::new(),
            delivery: JoinSet::new(),
            interval: PollInterval::from_now(),
            tick: Box::pin(sleep(Duration::ZERO)),
            timer: None,
            webhook,
            volumes,
        })
    }

    pub async fn run(mut self, termination: impl Future<Output = ()>) -> anyhow::Result<()> {
        self.inputs = self.look().await.into();
        tokio::select! {
            biased;
            result = self.follow_tracker() => return result,
            () = termination => {}
        }
        self.inputs.push_front(Input::Terminated);
        self.follow_tracker().await
    }

    async fn follow_tracker(&mut self) -> anyhow::Result<()> {
        loop {
            if let Some(action) = self.actions.pop_front() {
                let input = self.perform(action).await?;
                self.inputs.extend(input);
            } else if let Some(input) = self.inputs.pop_front() {
                self.actions = self.tracker.step(input, common::now()).into();
            } else if self.tracker.is_done() {
                return Ok(());
            } else {
                self.inputs = self.listen().await?.into();
            }
        }
    }

    async fn listen(&mut self) -> anyhow::Result<Vec<Input>> {
        if let Some(report) = self.reports.front().filter(|_| self.delivery.is_empty()).cloned() {
            let webhook = self.webhook.clone();
            self.delivery
                .spawn(async move { webhook.report_until_heard(&report, LONGEST_BACKOFF).await });
        }
        let is_tracking = self.tracker.is_tracking();
        Ok(tokio::select! {
            Some(inputs) = self.session.hear(), if is_tracking => inputs?,
            Some(news) = async { Some(self.agent.as_mut()?.hear().await) }, if self.tracker.hears_agent() => {
                self.agent.take_if(|_| news.is_none());
                vec![Input::Agent(news)]
            }
            () = &mut self.tick, if is_tracking => self.look().await,
            Some(_) = self.delivery.join_next() => Vec::from_iter(self.reports.pop_front().map(Input::Delivered)),
            () = sleep_until(self.timer.unwrap_or_else(Instant::now)), if self.timer.is_some() => {
                self.timer = None;
                vec![Input::TimerFired]
            }
            else => std::future::pending().await,
        })
    }

    /// Looks for the agent first, so that no tether is started beside one.
    async fn look(&mut self) -> Vec<Input> {
        let pause = if self.tracker.gate_is_open() {
            Duration::from_secs(1)
        } else {
            self.interval.pause()
        };
        self.tick = Box::pin(sleep(pause));
        self.session.renew_if_due();
        let (annotations, mut inputs) = (self.volumes.annotations(), Vec::new());
        if annotations.granted.is_some()
            && self.agent.is_none()
            && let Some(stream) = self.volumes.connect_to_agent().await
        {
            self.agent = Some(AgentLink::new(stream));
            inputs.push(Input::Agent(Some(News::Waiting)));
        }
        inputs.push(Input::Tick(annotations));
        inputs
    }

    async fn perform(&mut self, action: Action) -> anyhow::Result<Option<Input>> {
        match action {
            Action::Send(command) => return Ok(self.session.send(command).await),
            Action::Reopen(why) => return Ok(Some(self.session.reopen_because(&why))),
            Action::Recovered => self.session.recovered(),
            Action::HandOver(report) => self.session.hand_over(report),
            Action::HangUp => self.session.link = None,
            Action::Dial => self.session.dial(Duration::ZERO),
            Action::Log(news) => info!("{news}"),
            Action::Save(record) => self.volumes.save(record)?,
            Action::Note(record) => self.note(record),
            Action::Report(report) => {
                if report == Report::Blind {
                    warn!("{KEEPER_IS_BLIND}");
                }
                let webhook = self.webhook.clone();
                tokio::spawn(async move { webhook.report(&report).await });
            }
            Action::Deliver(report) => self.reports.push_back(report),
            Action::DropReports => (self.reports, self.delivery) = Default::default(),
            Action::StartTimer(time) => self.timer = Some(Instant::now() + time),
            Action::OpenGate if let Some(job) = self.volumes.job_with_wrong_gpus() => {
                return Ok(Some(Input::WrongGpus(job)));
            }
            Action::OpenGate => {
                self.session.has_started = true;
                self.volumes.set_gate(true)?;
            }
            Action::CloseGate => self.volumes.set_gate(false)?,
            Action::Record(outcome) => return Ok(Some(self.record(Some(outcome)).await)),
            Action::RecordOutcome => {
                let outcome = timeout(RELEASE_TIMEOUT, self.webhook.outcome()).await.ok().flatten();
                return Ok(Some(self.record(outcome).await));
            }
            Action::ThawIfStopping => {
                if let (Ok(true), Some(agent)) =
                    (timeout(ASK_TIMEOUT, self.webhook.is_stopping()).await, &mut self.agent)
                {
                    agent.send(STOPPING).await;
                }
            }
            Action::Evict => self.volumes.evict()?,
            Action::LeaveAgent => self.agent = None,
            Action::Cancel { in_the_queue } => {
                let deadline = Instant::now() + RELEASE_TIMEOUT;
                match self.session.cancel(in_the_queue, deadline).await {
                    Ok(is_cancelled) => return Ok(is_cancelled.then_some(Input::Cancelled)),
                    Err(error) => warn!("Could not release the job: {error:#}. It ends when the pod's processes have."),
                }
            }
        }
        Ok(None)
    }

    fn note(&mut self, record: Record) {
        let noted = record.stopped_at.map_or(Ok(()), |at| self.volumes.note_stop(at));
        if let Err(error) = noted.and(self.volumes.save(record)) {
            warn!("{error:#}");
        }
    }

    async fn record(&mut self, outcome: Option<Outcome>) -> Input {
        let record = async {
            match (&mut self.agent, &mut self.session.link) {
                (Some(agent), _) if self.tracker.has_agent() => agent.record(outcome?).await,
                (_, Some(link)) if self.tracker.has_tether() => link.record(outcome?).await.ok(),
                _ => None,
            }
        };
        Input::Recorded(matches!(timeout(RELEASE_TIMEOUT, record).await, Ok(Some(()))))
    }
}
