//! The sidecar's life: it carries out what [`Hold`] decides, and releases the job on SIGTERM.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use common::backoff::Backoff;
use common::protocol::{KEEPER_IS_BLIND, Report, STATE_DIR, env};
use common::request::Request;
use common::ssh::{self, PrivateKey};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::gate::{self, OpenGate};
use crate::hold::{Action, End, Hold, Input};
use crate::link::{Admission, Link, Ticket};
use crate::patience::Patience;
use crate::pod::{self, MarksWatch, Record};
use crate::story::Story;
use crate::webhook::Webhook;

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// How long the webhook has to stop a pod whose job is over, before the shim turns to the kubelet.
const WEBHOOK_PATIENCE: Duration = Duration::from_secs(3);
/// The kubelet may allow only 2 s. What is not released by then falls to the reaper and the keeper.
const RELEASE_PATIENCE: Duration = Duration::from_millis(1800);

pub async fn run(termination: impl Future<Output = ()>) -> anyhow::Result<()> {
    let variable = |name| std::env::var(name).with_context(|| format!("{name} is not set: the webhook sets it"));
    let request: Request = serde_json::from_str(&variable(env::REQUEST)?).context("cannot read the pod's request")?;
    let ip = variable(env::WEBHOOK_IP).ok().and_then(|ip| ip.parse().ok());
    let mut sidecar = Sidecar {
        webhook: Webhook::new(variable(env::WEBHOOK)?, ip, &variable(env::AUTHORITY)?)?,
        key: ssh::generate_key()?.into(),
        hold: Hold::new(Record::load(), common::now()),
        story: Story::default(),
        backoff: Backoff::up_to(LONGEST_BACKOFF),
        errands: JoinSet::new(),
        ticket: None,
        link: None,
        gate: None,
        has_job: true,
    };
    info!("Asking Slurm for {request}.");
    tokio::select! {
        result = sidecar.live() => result?,
        () = termination => {}
    }
    sidecar.gate = None;
    // A gang's job ends with its last member, and the reaper sees to that.
    if sidecar.has_job && request.gang.is_none() {
        sidecar.release().await;
    }
    Ok(())
}

struct Sidecar {
    webhook: Webhook,
    key: Arc<PrivateKey>,
    hold: Hold,
    story: Story,
    backoff: Backoff,
    /// Slow work, kept off the loop so that the time limit is watched meanwhile.
    errands: JoinSet<Errand>,
    ticket: Option<Box<Ticket>>,
    link: Option<Link>,
    gate: Option<OpenGate>,
    has_job: bool,
}

enum Errand {
    Dialled(Box<Ticket>, anyhow::Result<Box<Link>>),
    Renewed(Box<Ticket>),
    NoJob(String),
    NoTicket(anyhow::Error),
}

impl Sidecar {
    /// Returns only on a fault of the pod's own volumes. A sidecar that exited would just be restarted.
    async fn live(&mut self) -> anyhow::Result<()> {
        if let Some(end) = self.hold_the_job().await? {
            self.gate = None;
            info!("{}. Stopping the pod.", end.why);
            if let Some(report) = end.report {
                self.have_the_pod_stopped(&report).await?;
            }
        }
        std::future::pending().await
    }

    async fn hold_the_job(&mut self) -> anyhow::Result<Option<End>> {
        self.dial(Duration::ZERO);
        let (mut marks, patience) = (MarksWatch::default(), Patience::from_now());
        let mut inputs = VecDeque::from([Input::Tick(marks.look())]);
        let mut tick = Box::pin(sleep(Duration::ZERO));
        while self.has_job {
            while let Some(input) = inputs.pop_front() {
                for action in self.hold.step(input, common::now()) {
                    match action {
                        Action::End(end) => return Ok(Some(end)),
                        action => inputs.extend(self.perform(action).await?),
                    }
                }
            }
            let input = tokio::select! {
                Some(heard) = async { Some(self.link.as_mut()?.hear().await) } => match heard {
                    Ok(message) => Some(Input::Heard(message)),
                    Err(error) => Some(self.reopen(&error)),
                },
                Some(errand) = self.errands.join_next() => self.finish(errand?)?,
                () = &mut tick => {
                    tick = Box::pin(sleep(if self.gate.is_some() { Duration::from_secs(1) } else { patience.pause() }));
                    self.renew_if_due();
                    Some(Input::Tick(marks.look()))
                }
            };
            inputs.extend(input);
        }
        Ok(None)
    }

    async fn perform(&mut self, action: Action) -> anyhow::Result<Option<Input>> {
        match action {
            Action::Send(word) => {
                if let Some(link) = &mut self.link
                    && let Err(error) = link.send(word).await
                {
                    return Ok(Some(self.reopen(&error)));
                }
            }
            Action::Tell(news) => info!("{news}"),
            Action::Save(record) => record.save()?,
            Action::Recovered => {
                self.backoff.reset();
                self.story.recovered();
            }
            Action::Reopen(why) => {
                let complaints = self.link.as_ref().map(Link::complaints).filter(|text| text.contains("error"));
                let why = complaints.map_or_else(|| why.clone(), |complaints| format!("{why}: {complaints}"));
                return Ok(Some(self.reopen(&anyhow!(why))));
            }
            Action::ReportBlind => {
                warn!("{KEEPER_IS_BLIND}");
                let webhook = self.webhook.clone();
                tokio::spawn(async move { webhook.report(&Report::Blind).await });
            }
            Action::OpenGate => self.gate = Some(gate::open(Path::new(STATE_DIR))?),
            Action::End(_) => {}
        }
        Ok(None)
    }

    fn reopen(&mut self, why: &anyhow::Error) -> Input {
        self.story.trouble(&format!("{why:#}"));
        self.link = None;
        let delay = self.backoff.next_delay();
        self.dial(delay);
        Input::Closed
    }

    /// Asks for a new ticket first, since hosts and their keys may have changed, but can do with the old one.
    fn dial(&mut self, delay: Duration) {
        let (webhook, key, old) = (self.webhook.clone(), self.key.clone(), self.ticket.clone());
        self.errands = JoinSet::new();
        self.errands.spawn(async move {
            sleep(delay).await;
            let patience = if old.is_some() { WEBHOOK_PATIENCE } else { Duration::MAX };
            let fetched = timeout(patience, Ticket::fetch(&webhook, &key)).await.map_err(Into::into).flatten();
            let mut ticket = match (fetched, old) {
                (Ok(Admission::Ticket(ticket)), _) | (_, Some(ticket)) => ticket,
                (Ok(Admission::NoJob(why)), None) => return Errand::NoJob(why),
                (Err(error), None) => return Errand::NoTicket(error),
            };
            let link = ticket.open().await.map(Box::new);
            Errand::Dialled(ticket, link)
        });
    }

    fn renew_if_due(&mut self) {
        let due = self.ticket.as_ref().is_some_and(|ticket| ticket.credentials.renew_at <= common::now());
        if due && self.errands.is_empty() {
            let (webhook, key) = (self.webhook.clone(), self.key.clone());
            self.errands.spawn(async move {
                let mut backoff = Backoff::up_to(Duration::from_secs(60));
                loop {
                    backoff.wait().await;
                    if let Ok(Admission::Ticket(ticket)) = Ticket::fetch(&webhook, &key).await {
                        return Errand::Renewed(ticket);
                    }
                }
            });
        }
    }

    fn finish(&mut self, errand: Errand) -> anyhow::Result<Option<Input>> {
        Ok(match errand {
            Errand::Dialled(ticket, link) => {
                let credentials = &ticket.credentials;
                let opened = Input::Opened {
                    may_submit: credentials.submit_until > common::now(),
                    stop_on_suspend: credentials.stop_on_suspend,
                };
                self.ticket = Some(ticket);
                Some(match link {
                    Ok(link) => {
                        self.link = Some(*link);
                        opened
                    }
                    Err(error) => self.reopen(&error),
                })
            }
            Errand::Renewed(ticket) => {
                self.ticket = Some(ticket);
                None
            }
            Errand::NoTicket(error) => Some(self.reopen(&error)),
            Errand::NoJob(why) => {
                info!("{why}.");
                (self.has_job, self.gate) = (false, Some(gate::open(Path::new(STATE_DIR))?));
                None
            }
        })
    }

    async fn have_the_pod_stopped(&mut self, report: &Report) -> anyhow::Result<()> {
        let webhook = self.webhook.clone();
        let reported = async {
            self.backoff.reset();
            while let Err(error) = webhook.report(report).await {
                self.story.trouble(&format!("{error:#}"));
                self.backoff.wait().await;
            }
        };
        tokio::pin!(reported);
        if timeout(WEBHOOK_PATIENCE, &mut reported).await.is_err() {
            if self.hold.record().started {
                info!("Having the kubelet evict the pod.");
                pod::evict()?;
            }
            reported.await;
        }
        Ok(())
    }

    async fn release(&mut self) {
        let record = self.hold.record();
        if let Err(error) = (Record { released: true, ..record }).save() {
            warn!("{error:#}");
        }
        let Some(ticket) = &mut self.ticket else { return };
        let release = async {
            if let Some(link) = &mut self.link
                && link.release().await.is_ok()
            {
                return Ok(());
            }
            ticket.open().await?.release().await
        };
        match (timeout(RELEASE_PATIENCE, release).await.context("no answer in time").flatten(), record.job) {
            (Ok(()), Some(job)) => info!("Released job {job}."),
            (Ok(()), None) => {}
            (Err(error), _) => warn!("Could not release the job: {error:#}. It ends when the pod's processes have."),
        }
    }
}
