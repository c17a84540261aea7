//! Runs scripts on a login host as one user, over a few connections that stay open.

use std::sync::Arc;
use std::time::Duration;

use common::slurm::reply::Answers;
use common::slurm::script::{READ_FROM_STDIN, Script};
use common::ssh::{self, Connection};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::{Hosts, SshLogin};
use crate::metrics::{METRICS, SshFailure};

/// Each carries one command at a time, which any `MaxSessions` allows.
const CONNECTIONS: usize = 3;
/// Under `PerSourcePenalties` each refused login counts 5 s against our address, and 15 s block it. Replicas may share one.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(20);
pub(super) const IDLE: Duration = Duration::from_secs(90);
pub(super) const TIMEOUT: Duration = Duration::from_secs(120);

pub struct ConnectionPool {
    pub(super) login: SshLogin,
    hosts: Arc<Hosts>,
    is_trusted: bool,
    turns: Semaphore,
    /// One less, so that urgent work always finds a connection.
    ordinary_turns: Semaphore,
    /// One login at a time, so that a refusal is heard before the next is tried.
    logging_in: Semaphore,
    refusal: Mutex<Option<(ssh::Error, Instant)>>,
    /// The one used last is at the end, so spare ones grow old and are closed.
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl ConnectionPool {
    pub fn new(login: SshLogin, hosts: Arc<Hosts>, is_trusted: bool) -> Self {
        Self {
            login,
            hosts,
            is_trusted,
            turns: Semaphore::new(CONNECTIONS),
            ordinary_turns: Semaphore::new(CONNECTIONS - 1),
            logging_in: Semaphore::new(1),
            refusal: Mutex::default(),
            idle: Mutex::default(),
        }
    }

    /// The script may run twice, if an old connection turns out to be dead.
    pub async fn run(&self, script: Script) -> Result<Answers, ssh::Error> {
        let _turn = self.ordinary_turns.acquire().await;
        self.run_urgent(script).await
    }

    /// For what stops a pod or frees a job. It does not wait behind the rest.
    pub async fn run_urgent(&self, script: Script) -> Result<Answers, ssh::Error> {
        let _turn = self.turns.acquire().await;
        let input = script.for_stdin();
        let old = self.idle.lock().pop().filter(|(connection, _)| !connection.is_closed());
        if let Some((connection, _)) = old
            && let Ok(answers) = self.run_on(connection, &input).await
        {
            return Ok(answers);
        }
        let result = async { self.run_on(self.log_in().await?, &input).await }.await;
        result.inspect_err(|error| _ = METRICS.ssh_errors.of(kind(error).into()).inc())
    }

    async fn log_in(&self) -> Result<Connection, ssh::Error> {
        let _turn = self.logging_in.acquire().await;
        if let Some(refusal) = self.recent_refusal() {
            return Err(refusal);
        }
        let result = self.hosts.connect(&self.login).await;
        let refusal = result.as_ref().err().filter(|error| error.is_penalised());
        *self.refusal.lock() = refusal.map(|error| (error.clone(), Instant::now()));
        if self.is_trusted {
            result
        } else {
            result.map(Connection::of_a_tenant)
        }
    }

    pub(super) fn recent_refusal(&self) -> Option<ssh::Error> {
        let refusal = self.refusal.lock().clone();
        refusal
            .filter(|(_, at)| at.elapsed() < AFTER_A_REFUSAL)
            .map(|(error, _)| error)
    }

    async fn run_on(&self, connection: Connection, input: &str) -> Result<Answers, ssh::Error> {
        let output = connection.run(READ_FROM_STDIN, input, TIMEOUT).await?;
        self.idle.lock().push((connection, Instant::now()));
        Ok(Answers::parse(&output))
    }

    /// Returns how many idle connections stay open.
    pub(crate) fn close_idle(&self) -> usize {
        let mut idle = self.idle.lock();
        idle.retain(|(connection, since)| !connection.is_closed() && since.elapsed() < IDLE);
        idle.len()
    }
}

fn kind(error: &ssh::Error) -> SshFailure {
    match error {
        ssh::Error::Unreachable { .. } => SshFailure::Unreachable,
        ssh::Error::UnknownHost { .. } | ssh::Error::HostKeyChanged { .. } => SshFailure::HostKey,
        ssh::Error::KeyRefused { .. } | ssh::Error::CertificateRefused { .. } => SshFailure::Refused,
        ssh::Error::Lost(_) => SshFailure::Lost,
        ssh::Error::EncryptedKey | ssh::Error::BadKey(_) => SshFailure::BadKey,
    }
}
