//! The sidecar's loop: it does what [`JobTracker`] decides, and releases the job on SIGTERM.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use common::Epoch;
use common::api::Outcome;
use common::api::agent::News;
use common::api::protocol::{KEEPER_IS_BLIND, Report, WRONG_GPUS};
use common::api::request::Request;
use common::backoff::Backoff;
use common::ssh::{self, PrivateKey, Transport};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use crate::agent::AgentLink;
use crate::link::{Fetched, Link, SshAccess};
use crate::pod::{Record, Volumes};
use crate::poll::PollInterval;
use crate::tracker::{Action, End, Input, JobTracker};
use crate::user_log::UserLog;
use crate::webhook::Webhook;

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// sshd blocks an address that is refused too often, and a node's pods may share one.
const AFTER_A_REFUSAL: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(120)];
/// How long the webhook has to stop a pod whose job is over, before the shim turns to the kubelet.
const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(3);
/// For how long the shim holds up the job's end, to have the reason written to a pod whose app the agent has stopped.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The kubelet may allow only 2 s. What is not released by then falls to the reaper and the keeper.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(1800);
/// For how long the job's devices may wait for word of how the pod ended.
const OUTCOME_TIMEOUT: Duration = Duration::from_millis(450);
const RECORD_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Sidecar {
    webhook: Arc<dyn Webhook>,
    transport: Arc<dyn Transport>,
    volumes: Box<dyn Volumes>,
    key: Arc<PrivateKey>,
    tracker: JobTracker,
    user_log: UserLog,
    backoff: Backoff,
    refusal_backoff: Backoff,
    /// Slow work, kept off the loop so that the time limit is watched meanwhile.
    tasks: JoinSet<TaskResult>,
    access: Option<Box<SshAccess>>,
    link: Option<Link>,
    agent: Option<AgentLink>,
    gate_is_open: bool,
    has_job: bool,
    /// The keeper has the pod's outcome, and ends the job by itself.
    is_recorded: bool,
}

enum TaskResult {
    Dialled(Box<SshAccess>, anyhow::Result<Box<Link>>),
    Renewed(Box<SshAccess>),
    NoJob(String),
    Postponed,
    NoAccess(anyhow::Error),
    HandedOver,
}

impl Sidecar {
    pub fn new(
        webhook: Arc<dyn Webhook>,
        transport: Arc<dyn Transport>,
        volumes: Box<dyn Volumes>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            key: ssh::generate_key()?.into(),
            tracker: JobTracker::new(volumes.load(), common::now()),
            user_log: UserLog::default(),
            backoff: Backoff::up_to(LONGEST_BACKOFF),
            refusal_backoff: Backoff::between(AFTER_A_REFUSAL[0], AFTER_A_REFUSAL[1]),
            tasks: JoinSet::new(),
            access: None,
            link: None,
            agent: None,
            gate_is_open: false,
            has_job: true,
            is_recorded: false,
            webhook,
            transport,
            volumes,
        })
    }

    pub async fn run(mut self, request: &Request, termination: impl Future<Output = ()>) -> anyhow::Result<()> {
        info!("Asking Slurm for {request}.");
        if let Some(at) = self.tracker.record().stopped_at {
            self.note_stop(at);
        }
        let mut termination = std::pin::pin!(termination);
        let tracked = tokio::select! {
            biased;
            end = self.track_the_job() => Some(end?),
            () = &mut termination => None,
        };
        // A sidecar that exited by itself would just be restarted.
        match tracked {
            Some(Some(end)) => self.stop_the_pod_until(termination, &end, request).await?,
            Some(None) => termination.await,
            None => {}
        }
        self.set_gate(false)?;
        self.release(request).await;
        Ok(())
    }

    fn set_gate(&mut self, open: bool) -> anyhow::Result<()> {
        self.gate_is_open = open;
        self.volumes.set_gate(open)
    }

    /// The pod must be stopped even if the disk is full.
    fn note_stop(&mut self, at: Epoch) {
        let record = self.tracker.stopped(at);
        if let Err(error) = self.volumes.note_stop(at).and(self.volumes.save(record)) {
            warn!("{error:#}");
        }
    }

    async fn stop_the_pod_until(
        &mut self,
        termination: impl Future<Output = ()>,
        end: &End,
        request: &Request,
    ) -> anyhow::Result<()> {
        if self.tracker.record().started {
            self.note_stop(common::now());
        }
        let mut termination = std::pin::pin!(termination);
        let mut stop = std::pin::pin!(self.stop_the_pod(end, request));
        tokio::select! {
            result = &mut stop => {
                result?;
                termination.await;
            }
            // The app can go at once on the agent's SIGTERM, and a pod that has finished would get no reason.
            () = &mut termination => if matches!(end.report, Some(Report::Stopping { .. })) {
                timeout(LAST_REPORT_TIMEOUT, stop).await.unwrap_or(Ok(()))?;
            },
        }
        Ok(())
    }

    async fn stop_the_pod(&mut self, end: &End, request: &Request) -> anyhow::Result<()> {
        self.set_gate(false)?;
        info!("{}. Stopping the pod.", end.why);
        match (&end.report, self.agent.take()) {
            (Some(Report::Stopping { job }), Some(agent)) => self.report_the_agents_stop(agent, *job).await?,
            (Some(report), _) => self.have_the_pod_stopped(report).await?,
            (None, _) => {}
        }
        let Record { job, started, .. } = self.tracker.record();
        // A pod that never started may stay with its reason, and the reaper may be unable to see its job.
        if job.is_some() && !started {
            self.release(request).await;
        }
        Ok(())
    }

    async fn track_the_job(&mut self) -> anyhow::Result<Option<End>> {
        self.dial(Duration::ZERO);
        let interval = PollInterval::from_now();
        let mut inputs = VecDeque::from_iter(self.look().await);
        let mut tick = Box::pin(sleep(Duration::ZERO));
        while self.has_job {
            while let Some(input) = inputs.pop_front() {
                for action in self.tracker.step(input, common::now()) {
                    match action {
                        Action::End(end) => return Ok(Some(end)),
                        Action::OpenGate if let Some(job) = self.volumes.job_with_wrong_gpus() => {
                            return Ok(Some(End {
                                why: WRONG_GPUS.to_owned(),
                                report: Some(Report::WrongGpus { job }),
                            }));
                        }
                        action => inputs.extend(self.perform(action).await?),
                    }
                }
            }
            inputs.extend(tokio::select! {
                Some(heard) = async { Some(self.link.as_mut()?.hear().await) } => match heard {
                    Ok(message) => vec![Input::Heard(message)],
                    Err(error) => vec![self.reopen(&error)],
                },
                Some(news) = async { Some(self.agent.as_mut()?.hear().await) } => {
                    self.agent.take_if(|_| news.is_none());
                    vec![Input::Agent(news)]
                }
                Some(result) = self.tasks.join_next() => self.finish(result?)?,
                () = &mut tick => {
                    tick = Box::pin(sleep(if self.gate_is_open { Duration::from_secs(1) } else { interval.pause() }));
                    self.renew_if_due();
                    self.look().await
                }
            });
        }
        Ok(None)
    }

    /// Looks for the agent first, so that no tether is started beside one.
    async fn look(&mut self) -> Vec<Input> {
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
            Action::Send(command) => {
                if let Some(link) = &mut self.link
                    && let Err(error) = link.send(command).await
                {
                    return Ok(Some(self.reopen(&error)));
                }
            }
            Action::Log(news) => info!("{news}"),
            Action::Save(record) => self.volumes.save(record)?,
            Action::Recovered => {
                self.backoff.reset();
                self.refusal_backoff.reset();
                self.user_log.recovered();
            }
            Action::Reopen(why) => {
                let complaints = self
                    .link
                    .as_ref()
                    .map(Link::complaints)
                    .filter(|text| text.contains("error"));
                let why = complaints.map_or_else(|| why.clone(), |complaints| format!("{why}: {complaints}"));
                return Ok(Some(self.reopen(&anyhow!(why))));
            }
            Action::HandOver { why, report } => {
                info!("{why}.");
                self.hand_over(report);
            }
            Action::HangUp => self.link = None,
            Action::Dial => self.dial(Duration::ZERO),
            Action::Report(report) => {
                if report == Report::Blind {
                    warn!("{KEEPER_IS_BLIND}");
                }
                let webhook = self.webhook.clone();
                tokio::spawn(async move { webhook.report(&report).await });
            }
            Action::OpenGate => self.set_gate(true)?,
            Action::Record(outcome) => self.record(outcome).await,
            Action::End(_) => {}
        }
        Ok(None)
    }

    async fn record(&mut self, outcome: Outcome) {
        let record = async {
            match (&mut self.agent, &mut self.link) {
                (Some(agent), _) if self.tracker.has_agent() => agent.record(outcome).await.is_some(),
                (_, Some(link)) if self.tracker.has_tether() => link.record(outcome).await.is_ok(),
                _ => false,
            }
        };
        self.is_recorded = timeout(RECORD_TIMEOUT, record).await.unwrap_or(false);
    }

    fn reopen(&mut self, why: &anyhow::Error) -> Input {
        let words = format!("{why:#}");
        self.user_log.warn_once(&words);
        self.link = None;
        // The tasks that are left go to the webhook and to the pods that run.
        let makes_way = lacks_tasks(&words) && !self.tracker.record().started;
        let delay = match makes_way || why.downcast_ref().is_some_and(ssh::Error::is_penalised) {
            true => self.refusal_backoff.next_delay(),
            false => self.backoff.next_delay(),
        };
        self.dial(delay);
        Input::Closed
    }

    /// No session stays open meanwhile, so pods that wait cost the login host nothing.
    fn hand_over(&mut self, report: Report) {
        let webhook = self.webhook.clone();
        (self.link, self.tasks) = (None, JoinSet::new());
        self.tasks.spawn(async move {
            let (mut backoff, mut log) = (Backoff::up_to(Duration::from_secs(60)), UserLog::default());
            report_until_heard(&webhook, &report, &mut backoff, &mut log).await;
            TaskResult::HandedOver
        });
    }

    /// Asks for new credentials first, since hosts and their keys may have changed, but can do with the old ones.
    fn dial(&mut self, delay: Duration) {
        let (webhook, key, old) = (self.webhook.clone(), self.key.clone(), self.access.clone());
        let transport = self.transport.clone();
        self.tasks = JoinSet::new();
        self.tasks.spawn(async move {
            sleep(delay).await;
            let limit = if old.is_some() { WEBHOOK_TIMEOUT } else { Duration::MAX };
            let fetched = timeout(limit, SshAccess::fetch(&webhook, &key))
                .await
                .map_err(Into::into)
                .flatten();
            let mut access = match (fetched, old) {
                (Ok(Fetched::Access(access)), _) | (_, Some(access)) => access,
                (Ok(Fetched::NoJob(why)), None) => return TaskResult::NoJob(why),
                (Ok(Fetched::Later), None) => return TaskResult::Postponed,
                (Err(error), None) => return TaskResult::NoAccess(error),
            };
            let link = access.open(&*transport).await.map(Box::new);
            TaskResult::Dialled(access, link)
        });
    }

    fn renew_if_due(&mut self) {
        // A pod can start beside an agent with no credentials, and needs some if the agent goes.
        let due = match &self.access {
            Some(access) => access.credentials.renew_at <= common::now(),
            None => self.gate_is_open,
        };
        if due && self.tasks.is_empty() {
            let (webhook, key) = (self.webhook.clone(), self.key.clone());
            self.tasks.spawn(async move {
                let mut backoff = Backoff::up_to(Duration::from_secs(60));
                loop {
                    backoff.wait().await;
                    if let Ok(Fetched::Access(access)) = SshAccess::fetch(&webhook, &key).await {
                        return TaskResult::Renewed(access);
                    }
                }
            });
        }
    }

    fn finish(&mut self, result: TaskResult) -> anyhow::Result<Vec<Input>> {
        Ok(match result {
            TaskResult::Dialled(access, link) => {
                let opened = Input::Opened {
                    may_submit: access.credentials.submit_until > common::now(),
                    stop_on_suspend: access.credentials.stop_on_suspend,
                };
                let over_time = self.keep(access);
                match link {
                    Ok(link) => {
                        self.link = Some(*link);
                        vec![over_time, opened]
                    }
                    Err(error) => vec![over_time, self.reopen(&error)],
                }
            }
            TaskResult::Renewed(access) => vec![self.keep(access)],
            TaskResult::HandedOver => vec![],
            TaskResult::Postponed => vec![Input::Postponed],
            TaskResult::NoAccess(error) => vec![self.reopen(&error)],
            TaskResult::NoJob(why) => {
                info!("{why}.");
                self.has_job = false;
                self.set_gate(true)?;
                vec![]
            }
        })
    }

    fn keep(&mut self, access: Box<SshAccess>) -> Input {
        Input::OverTime(self.access.insert(access).credentials.over_time_seconds)
    }

    /// The webhook records the stop at once, and takes its last step when the agent is done. An eviction would only cut
    /// the app's time short and lose its logs, so there is none unless the agent fails.
    async fn report_the_agents_stop(&mut self, mut agent: AgentLink, job: u32) -> anyhow::Result<()> {
        self.has_job = false;
        self.backoff.reset();
        let (stopping, ending) = (Report::Stopping { job }, Report::Ending { job, reason: None });
        let first = report_until_heard(&self.webhook, &stopping, &mut self.backoff, &mut self.user_log);
        let start = Instant::now();
        let (heard, has_stopped) = tokio::join!(timeout(WEBHOOK_TIMEOUT, first), agent.wait_for_stop());
        if !has_stopped {
            let seconds = start.elapsed().as_secs().try_into().unwrap_or(u32::MAX);
            return self.have_the_pod_stopped(&Report::AgentLost { job, seconds }).await;
        }
        let rest = async {
            for report in heard.is_err().then_some(&stopping).into_iter().chain([&ending]) {
                report_until_heard(&self.webhook, report, &mut self.backoff, &mut self.user_log).await;
            }
        };
        let mut rest = std::pin::pin!(rest);
        if timeout(LAST_REPORT_TIMEOUT, &mut rest).await.is_err() {
            // The agent leaves the shim alive while it is connected, and Slurm waits for that.
            drop(agent);
            rest.await;
        }
        Ok(())
    }

    async fn have_the_pod_stopped(&mut self, report: &Report) -> anyhow::Result<()> {
        self.backoff.reset();
        let reported = report_until_heard(&self.webhook, report, &mut self.backoff, &mut self.user_log);
        tokio::pin!(reported);
        if timeout(WEBHOOK_TIMEOUT, &mut reported).await.is_err() {
            if self.tracker.record().started {
                info!("Having the kubelet evict the pod.");
                self.volumes.evict()?;
            }
            reported.await;
        }
        Ok(())
    }

    /// Has the job end as the pod did, or else cancels it.
    async fn release(&mut self, request: &Request) {
        if !self.has_job {
            return;
        }
        let (record, deadline) = (self.tracker.record(), Instant::now() + RELEASE_TIMEOUT);
        // A gang's job ends with its last member, and the reaper sees to that. So no device waits for one member.
        if request.gang.is_some() {
            return self.record_outcome(RELEASE_TIMEOUT - RECORD_TIMEOUT).await;
        }
        if let Err(error) = self.volumes.save(Record {
            released: true,
            ..record
        }) {
            warn!("{error:#}");
        }
        self.record_outcome(OUTCOME_TIMEOUT).await;
        match record.job {
            Some(job) if self.is_recorded => info!("Released job {job}."),
            job => self.cancel(job, deadline).await,
        }
    }

    async fn record_outcome(&mut self, limit: Duration) {
        let reaches_keeper = self.tracker.has_agent() || self.tracker.has_tether();
        if reaches_keeper
            && !self.is_recorded
            && let Ok(Some(outcome)) = timeout(limit, self.webhook.outcome()).await
        {
            self.record(outcome).await;
        }
    }

    async fn cancel(&mut self, job: Option<u32>, deadline: Instant) {
        let Some(access) = &mut self.access else { return };
        // Many queued pods can be deleted at once. While the webhook answers, its reaper spares each of them a login.
        if self.tracker.has_hung_up_in_the_queue()
            && let Ok(Ok(_)) = timeout(RELEASE_TIMEOUT / 2, SshAccess::fetch(&self.webhook, &self.key)).await
        {
            return;
        }
        let release = async {
            if let Some(link) = &mut self.link
                && link.release().await.is_ok()
            {
                return Ok(());
            }
            access.open(&*self.transport).await?.release().await
        };
        match (
            timeout_at(deadline, release)
                .await
                .context("no answer in time")
                .flatten(),
            job,
        ) {
            (Ok(()), Some(job)) => {
                self.has_job = false;
                info!("Released job {job}.");
            }
            (Ok(()), None) => {}
            (Err(error), _) => warn!("Could not release the job: {error:#}. It ends when the pod's processes have."),
        }
    }
}

/// Whether the account is at its limit of tasks on the login host, in the words of dash, tcsh or the C library.
fn lacks_tasks(failure: &str) -> bool {
    ["Cannot fork", "No more processes", "Resource temporarily unavailable"]
        .iter()
        .any(|words| failure.contains(words))
}

async fn report_until_heard(webhook: &Arc<dyn Webhook>, report: &Report, backoff: &mut Backoff, log: &mut UserLog) {
    while let Err(error) = webhook.report(report).await {
        log.warn_once(&format!("{error:#}"));
        backoff.wait().await;
    }
}
