//! Connects to Slurm: credentials from the webhook, and an SSH session that runs the session script.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use common::api::Outcome;
use common::api::protocol::{Credentials, CredentialsResponse, Proof};
use common::slurm::reply::{Message, Reader};
use common::slurm::script::{SessionCommand, silence_timeout_seconds};
use common::ssh::{self, Certificate, Connection, Identity, KnownHosts, Login, PrivateKey, Session, Transport};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::webhook::Webhook;

/// The session script is silent while a command of Slurm's waits for the controller.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

/// Everything needed to open a session. It lives in memory only, and outlasts an outage of the webhook.
#[derive(Clone)]
pub struct SshAccess {
    pub credentials: Credentials,
    login: Login,
    command: String,
}

pub enum Fetched {
    Access(Box<SshAccess>),
    NoJob(String),
    /// No session is needed before the grant.
    Later,
}

impl SshAccess {
    pub async fn fetch(webhook: &Arc<dyn Webhook>, key: &Arc<PrivateKey>) -> anyhow::Result<Fetched> {
        let mut key = key.clone();
        let mut response = webhook.credentials(key.public_key().to_openssh()?).await?;
        if matches!(&response, Some(CredentialsResponse::Credentials(credentials)) if credentials.needs_ecdsa) {
            key = ssh::generate_ecdsa_key()?.into();
            response = webhook.credentials(key.public_key().to_openssh()?).await?;
        }
        let credentials = match response {
            Some(CredentialsResponse::Credentials(credentials)) => credentials,
            Some(CredentialsResponse::NoJob(why)) => return Ok(Fetched::NoJob(why)),
            None => return Ok(Fetched::Later),
        };
        let (key, certificate, command) = match &credentials.proof {
            // sshd runs the certificate's forced command, whatever we ask for.
            Proof::Certificate(text) => (key, Some(Certificate::from_openssh(text)?), "session".to_owned()),
            Proof::OwnKey { key, command } => (ssh::parse_private_key(key)?.into(), None, command.clone()),
        };
        let login = Login {
            user: credentials.user.clone(),
            identity: Identity { key, certificate },
            known_hosts: KnownHosts::parse(&credentials.known_hosts),
        };
        Ok(Fetched::Access(Box::new(Self {
            credentials,
            login,
            command,
        })))
    }

    pub async fn open(&mut self, transport: &dyn Transport) -> anyhow::Result<Link> {
        let connection = transport
            .connect_any(&self.login, &mut self.credentials.endpoints)
            .await?;
        let session = connection.start(&self.command).await?;
        let period = Duration::from_secs(self.credentials.heartbeat_seconds.clamp(1, 3600));
        let mut heartbeat = tokio::time::interval_at(Instant::now() + period, period);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Link {
            _connection: connection,
            session,
            reader: Reader::default(),
            heartbeat,
            timeout: Duration::from_secs(silence_timeout_seconds(period.as_secs())),
            last_heard: Instant::now(),
            unanswered: 0,
        })
    }
}

pub struct Link {
    _connection: Connection,
    session: Session,
    reader: Reader,
    heartbeat: Interval,
    timeout: Duration,
    last_heard: Instant,
    unanswered: u32,
}

impl Link {
    pub async fn send(&mut self, command: SessionCommand) -> anyhow::Result<()> {
        self.unanswered += u32::from(command != SessionCommand::Beat);
        Ok(self.session.send_line(command.into()).await?)
    }

    /// The next message. Meanwhile it sends the heartbeats. Dropping the future loses no message.
    pub async fn hear(&mut self) -> anyhow::Result<Message> {
        loop {
            let timeout = if self.unanswered > 0 {
                COMMAND_TIMEOUT
            } else {
                self.timeout
            };
            tokio::select! {
                line = self.session.next_line() => {
                    let line = line?.ok_or_else(|| self.session.lost())?;
                    let Some(message) = self.reader.read(&line) else { continue };
                    self.last_heard = Instant::now();
                    if ends_a_command(&message) {
                        self.unanswered = self.unanswered.saturating_sub(1);
                    }
                    return Ok(message);
                }
                _ = self.heartbeat.tick() => self.session.send_line(SessionCommand::Beat.into()).await?,
                () = tokio::time::sleep_until(self.last_heard + timeout) => bail!("heartbeats go unanswered"),
            }
        }
    }

    pub fn complaints(&self) -> String {
        self.session.complaints()
    }

    pub async fn release(&mut self) -> anyhow::Result<()> {
        self.send(SessionCommand::Release).await?;
        self.await_answer("release").await.context("scancel failed")
    }

    /// Needs the tether.
    pub async fn record(&mut self, outcome: Outcome) -> anyhow::Result<()> {
        self.session.send_line(&outcome.to_line()).await?;
        self.await_answer("outcome").await
    }

    async fn await_answer(&mut self, tag: &str) -> anyhow::Result<()> {
        loop {
            if let Message::Answer(answer) = self.hear().await?
                && answer.tag == tag
            {
                return answer.result().map(drop).map_err(anyhow::Error::msg);
            }
        }
    }
}

fn ends_a_command(message: &Message) -> bool {
    match message {
        Message::Answer(answer) => !answer.tag.starts_with("sbatch"),
        Message::Attached { .. } | Message::Detached => true,
        Message::Beat | Message::Signalled | Message::Ended => false,
    }
}
