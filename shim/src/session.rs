//! Keeps the SSH session: dials, dials again after a failure, and renews the credentials.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use common::api::protocol::Report;
use common::backoff::Backoff;
use common::budget::Budget;
use common::slurm::script::SessionCommand;
use common::ssh::{self, PrivateKey, Transport};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::link::{Fetched, Link, SshAccess};
use crate::tracker::Input;
use crate::user_log::UserLog;
use crate::webhook::Webhook;

pub const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_IDLE_BACKOFF: Duration = Duration::from_secs(60);
/// sshd blocks an address that is refused too often, and a node's pods may share one.
const AFTER_A_REFUSAL: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(120)];
/// Of the time for a release, what may go to finding out whether the webhook answers.
const REAPER_TIMEOUT: Duration = Duration::from_millis(900);

pub struct Session {
    webhook: Arc<dyn Webhook>,
    transport: Arc<dyn Transport>,
    key: Arc<PrivateKey>,
    user_log: UserLog,
    backoff: Backoff,
    refusal_backoff: Backoff,
    /// Slow work, kept off the loop so that the time limit is watched meanwhile.
    tasks: JoinSet<TaskResult>,
    access: Option<Box<SshAccess>>,
    pub link: Option<Link>,
    /// The pod's containers may have started.
    pub has_started: bool,
}

enum TaskResult {
    Dialled(Box<SshAccess>, anyhow::Result<Box<Link>>),
    Renewed(Box<SshAccess>),
    NoAccess(anyhow::Error),
    Told(Input),
    HandedOver,
}

impl Session {
    pub fn new(webhook: Arc<dyn Webhook>, transport: Arc<dyn Transport>, has_started: bool) -> anyhow::Result<Self> {
        Ok(Self {
            key: ssh::generate_key()?.into(),
            user_log: UserLog::default(),
            backoff: Backoff::up_to(LONGEST_BACKOFF),
            refusal_backoff: Backoff::between(AFTER_A_REFUSAL[0], AFTER_A_REFUSAL[1]),
            tasks: JoinSet::new(),
            access: None,
            link: None,
            webhook,
            transport,
            has_started,
        })
    }

    /// Nothing while there is nothing to wait for. Dropping the future loses no input.
    pub async fn hear(&mut self) -> Option<anyhow::Result<Vec<Input>>> {
        tokio::select! {
            Some(heard) = async { Some(self.link.as_mut()?.hear().await) } => {
                Some(Ok(vec![heard.map_or_else(|error| self.reopen(&error), Input::Heard)]))
            }
            Some(result) = self.tasks.join_next() => Some(result.map(|result| self.finish(result)).map_err(Into::into)),
            else => None,
        }
    }

    pub async fn send(&mut self, command: SessionCommand) -> Option<Input> {
        let error = self.link.as_mut()?.send(command).await.err()?;
        Some(self.reopen(&error))
    }

    pub fn recovered(&mut self) {
        self.backoff.reset();
        self.refusal_backoff.reset();
        self.user_log.recovered();
    }

    pub fn reopen_because(&mut self, why: &str) -> Input {
        let complaints = self.link.as_ref().map(Link::complaints);
        match complaints.filter(|text| text.contains("error")) {
            Some(complaints) => self.reopen(&anyhow!("{why}: {complaints}")),
            None => self.reopen(&anyhow!("{why}")),
        }
    }

    fn reopen(&mut self, why: &anyhow::Error) -> Input {
        let words = format!("{why:#}");
        self.user_log.warn_once(&words);
        self.link = None;
        // The tasks that are left go to the webhook and to the pods that run.
        let makes_way = lacks_tasks(&words) && !self.has_started;
        let delay = match makes_way || why.downcast_ref().is_some_and(ssh::Error::is_penalised) {
            true => self.refusal_backoff.next_delay(),
            false => self.backoff.next_delay(),
        };
        self.dial(delay);
        Input::Closed
    }

    /// No session stays open meanwhile, so pods that wait cost the login host nothing.
    pub fn hand_over(&mut self, report: Report) {
        let webhook = self.webhook.clone();
        (self.link, self.tasks) = (None, JoinSet::new());
        self.tasks.spawn(async move {
            webhook.report_until_heard(&report, LONGEST_IDLE_BACKOFF).await;
            TaskResult::HandedOver
        });
    }

    /// Asks for new credentials first, since hosts and their keys may have changed, but can do with the old ones.
    pub fn dial(&mut self, delay: Duration) {
        let (webhook, key, old) = (self.webhook.clone(), self.key.clone(), self.access.clone());
        let transport = self.transport.clone();
        self.tasks = JoinSet::new();
        self.tasks.spawn(async move {
            sleep(delay).await;
            let limit = if old.is_some() {
                Budget::WEBHOOK_TIME
            } else {
                Duration::MAX
            };
            let fetched = timeout(limit, SshAccess::fetch(&webhook, &key)).await;
            let mut access = match (fetched.map_err(Into::into).flatten(), old) {
                (Ok(Fetched::Access(access)), _) | (_, Some(access)) => access,
                (Ok(Fetched::NoJob(why)), None) => return TaskResult::Told(Input::NoJob(why)),
                (Ok(Fetched::Later), None) => return TaskResult::Told(Input::Postponed),
                (Err(error), None) => return TaskResult::NoAccess(error),
            };
            let link = access.open(&*transport).await.map(Box::new);
            TaskResult::Dialled(access, link)
        });
    }

    pub fn renew_if_due(&mut self) {
        // A pod can start beside an agent with no credentials, and needs some if the agent goes.
        let due = match &self.access {
            Some(access) => access.credentials.renew_at <= common::now(),
            None => self.has_started,
        };
        if due && self.tasks.is_empty() {
            let (webhook, key) = (self.webhook.clone(), self.key.clone());
            self.tasks.spawn(async move {
                let mut backoff = Backoff::up_to(LONGEST_IDLE_BACKOFF);
                loop {
                    backoff.wait().await;
                    if let Ok(Fetched::Access(access)) = SshAccess::fetch(&webhook, &key).await {
                        return TaskResult::Renewed(access);
                    }
                }
            });
        }
    }

    fn finish(&mut self, result: TaskResult) -> Vec<Input> {
        match result {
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
            TaskResult::NoAccess(error) => vec![self.reopen(&error)],
            TaskResult::Told(input) => vec![input],
            TaskResult::HandedOver => vec![],
        }
    }

    fn keep(&mut self, access: Box<SshAccess>) -> Input {
        Input::OverTime(self.access.insert(access).credentials.over_time_seconds)
    }

    /// Tells whether the job was cancelled from here.
    pub async fn cancel(&mut self, in_the_queue: bool, deadline: Instant) -> anyhow::Result<bool> {
        let Some(access) = &mut self.access else {
            return Ok(false);
        };
        // Many queued pods can be deleted at once. While the webhook answers, its reaper spares each of them a login.
        if in_the_queue && let Ok(Ok(_)) = timeout(REAPER_TIMEOUT, SshAccess::fetch(&self.webhook, &self.key)).await {
            return Ok(false);
        }
        let release = async {
            if let Some(link) = &mut self.link
                && link.release().await.is_ok()
            {
                return Ok(());
            }
            access.open(&*self.transport).await?.release().await
        };
        timeout_at(deadline, release).await.context("no answer in time")??;
        Ok(true)
    }
}

/// Whether the account is at its limit of tasks on the login host, in the words of dash, tcsh or the C library.
fn lacks_tasks(failure: &str) -> bool {
    ["Cannot fork", "No more processes", "Resource temporarily unavailable"]
        .iter()
        .any(|words| failure.contains(words))
}
