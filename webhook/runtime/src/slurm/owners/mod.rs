//! The users whom a rule's `runAs` names: whether pods may run as one, and logging in as one.
//!
//! Such a login can print anything, so it is used to act and never to learn what a job holds.

mod authority;
mod record;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use common::Epoch;
use common::slurm::reply::Answers;
use common::slurm::script::{READ_FROM_STDIN, Script};
use common::slurm::{Account, AdminLevel};
use common::ssh::{self, CertificateTerms, Connection, Endpoint, Login, PrivateKey};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use self::record::Record;
use super::forced_command::{self, CheckResult};
use super::pool::{IDLE, TIMEOUT};
use super::pools::Pools;
use super::{ClusterCache, Hosts};

/// For how long a check of a user holds.
pub const RECHECK: Duration = Duration::from_secs(60);
/// Under `PerSourcePenalties` each refused login counts 5 s against our address, which all users share.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(8);
/// Our own certificates never leave this process, and must outlast a clock that is ahead.
const CERTIFICATE_SECONDS: Epoch = 600;

#[derive(Debug, thiserror::Error)]
pub enum OwnerError {
    #[error("no pod runs as {0}, who {1}")]
    Forbidden(String, String),
    #[error(
        "{0} has not enrolled, or has withdrawn. Add the line that `kubectl slurm enroll {0}` prints to \
         ~{0}/.ssh/authorized_keys on the login host"
    )]
    NotEnrolled(String),
    #[error("{0:#}")]
    Unavailable(anyhow::Error),
}

impl From<anyhow::Error> for OwnerError {
    fn from(error: anyhow::Error) -> Self {
        Self::Unavailable(error)
    }
}

impl From<ssh::Error> for OwnerError {
    fn from(error: ssh::Error) -> Self {
        Self::Unavailable(error.into())
    }
}

pub struct Owners {
    hosts: Arc<Hosts>,
    known: Mutex<HashMap<String, (Arc<Owner>, Instant)>>,
    /// When the next login that may be refused can be tried, whoever's it is.
    next_trial: tokio::sync::Mutex<Instant>,
}

#[derive(Default)]
struct Owner {
    account_checked: tokio::sync::Mutex<Option<Instant>>,
    /// The hosts that run a certificate's own command for this user, and when that was seen.
    proved: Mutex<Option<(Vec<Endpoint>, Instant)>>,
    /// With the time of its login.
    connection: tokio::sync::Mutex<Option<(Connection, Instant)>>,
    was_accepted: AtomicBool,
}

fn check_level(answers: &Answers, user: &str) -> Result<AdminLevel, OwnerError> {
    match AdminLevel::parse(answers.get("level").map_err(anyhow::Error::msg)?, user) {
        AdminLevel::Raised(level) => Err(OwnerError::Forbidden(user.to_owned(), format!("is a Slurm {level}"))),
        level => Ok(level),
    }
}

impl Owners {
    pub(super) fn new(hosts: Arc<Hosts>) -> Self {
        Self {
            hosts,
            known: Mutex::default(),
            next_trial: Instant::now().into(),
        }
    }

    pub(super) async fn verify(
        &self,
        pools: &Pools,
        cache: &ClusterCache,
        namespace: &str,
        user: &str,
        age: Duration,
    ) -> Result<Vec<Endpoint>, OwnerError> {
        let owner = self.owner(user);
        let mut checked = owner.account_checked.lock().await;
        if self.is_refused(user) {
            return Err(OwnerError::NotEnrolled(user.to_owned()));
        }
        let is_due = checked.is_none_or(|at| at.elapsed() >= age);
        let level = if is_due {
            Some(self.check_account(pools, cache, user).await?)
        } else {
            None
        };
        // Before any job, so that a later leader looks for it.
        Record::edit(&self.hosts.state, user, |record| record.serve(namespace, common::now())).await?;
        let hosts = self.prove(user, &owner).await?;
        // Under `PrivateData=users` only the user can ask. One who lies then risks their own rights.
        if level == Some(AdminLevel::Unknown) {
            let answers = self.run(user, pools.script().admin_level(user), Duration::ZERO).await?;
            check_level(&answers, user)?;
        }
        if is_due {
            *checked = Some(Instant::now());
        }
        Ok(hosts)
    }

    async fn check_account(&self, pools: &Pools, cache: &ClusterCache, user: &str) -> Result<AdminLevel, OwnerError> {
        let answers = pools.of_the_site()?.run(pools.script().describe_user(user)).await?;
        let forbidden = |why: String| OwnerError::Forbidden(user.to_owned(), why);
        let Some(account) = Account::parse(answers.get("user").map_err(anyhow::Error::msg)?) else {
            // For a user who was known, it is more likely that the directory service is down.
            return Err(match self.record(user) {
                Some(_) => anyhow!("the login host cannot look up {user}").into(),
                None => forbidden("is unknown to the login host".into()),
            });
        };
        let snapshot = cache.last().context("Slurm's configuration is not known yet")?;
        match account.objection(user, snapshot.config.slurm_uid) {
            Some(why) => Err(forbidden(why)),
            None => check_level(&answers, user),
        }
    }

    pub async fn authority(&self) -> anyhow::Result<PrivateKey> {
        authority::load(&self.hosts.state).await
    }

    /// Has the user's waiting pods tried again soon.
    pub async fn expect_enrolment(&self, user: &str) -> anyhow::Result<()> {
        Record::edit(&self.hosts.state, user, |record| record.is_enrolling(common::now())).await
    }

    /// Those whom any pod has needed since then.
    pub fn used_since(&self, time: Epoch) -> Vec<String> {
        self.select(|record| record.last_day() >= time)
    }

    pub fn of_namespace(&self, namespace: &str) -> Vec<String> {
        self.select(|record| record.has_served(namespace))
    }

    fn select(&self, keep: impl Fn(&Record) -> bool) -> Vec<String> {
        let entries = self.hosts.state.now();
        Record::all(&entries)
            .filter(|(_, record)| keep(record))
            .map(|(user, _)| user)
            .collect()
    }

    fn record(&self, user: &str) -> Option<Record> {
        Record::of(&self.hosts.state.now(), user)
    }

    pub fn is_known(&self, user: &str) -> bool {
        self.record(user).is_some()
    }

    fn is_refused(&self, user: &str) -> bool {
        self.record(user).is_some_and(|record| !record.may_try(common::now()))
    }

    /// Whether no command can be run as the user just now.
    pub fn is_shut_out(&self, user: &str) -> bool {
        self.is_refused(user) && self.owner(user).connection.try_lock().is_ok_and(|open| open.is_none())
    }

    /// Keeps the user's connection open for another while. It can still cancel jobs after the user has withdrawn.
    pub fn keep_connection(&self, user: &str) {
        if let Some((_, used)) = self.known.lock().get_mut(user) {
            *used = Instant::now();
        }
    }

    pub(super) fn close_idle(&self) {
        self.known
            .lock()
            .retain(|_, (owner, used)| used.elapsed() < IDLE || Arc::strong_count(owner) > 1);
    }

    fn owner(&self, user: &str) -> Arc<Owner> {
        let mut known = self.known.lock();
        let new = || (Arc::default(), Instant::now());
        let (owner, used) = known.entry(user.to_owned()).or_insert_with(new);
        *used = Instant::now();
        owner.clone()
    }

    /// The login may be so old. What starts work needs a new one, since only that shows that the user still consents.
    pub async fn run(&self, user: &str, script: Script, age: Duration) -> Result<Answers, OwnerError> {
        let (owner, input) = (self.owner(user), script.for_stdin());
        let mut open = owner.connection.lock().await;
        if let Some((connection, _)) = open.as_ref().filter(|(_, since)| since.elapsed() < age) {
            match connection.run(READ_FROM_STDIN, &input, TIMEOUT).await {
                Ok(output) => return Ok(Answers::parse(&output)),
                Err(_) => *open = None,
            }
        }
        let proved = owner.proved.lock().clone();
        let hosts = proved.map_or_else(|| self.hosts.endpoints(), |(hosts, _)| hosts);
        let (connection, _) = self
            .log_in(user, &owner, &self.login(user, READ_FROM_STDIN).await?, hosts)
            .await?;
        let output = connection.run(READ_FROM_STDIN, &input, TIMEOUT).await?;
        *open = Some((connection, Instant::now()));
        Ok(Answers::parse(&output))
    }

    /// A `Match` block can give one group a `ForceCommand`, so the site's own check says nothing of this user.
    async fn prove(&self, user: &str, owner: &Owner) -> Result<Vec<Endpoint>, OwnerError> {
        let mut hosts = self.hosts.endpoints();
        match owner.proved.lock().clone() {
            Some((good, at)) if at.elapsed() < RECHECK => return Ok(good),
            Some((good, _)) => hosts.sort_by_key(|host| !good.contains(host)),
            None => {}
        }
        let login = self.login(user, forced_command::OWN_COMMAND).await?;
        let (connection, first) = self.log_in(user, owner, &login, hosts.clone()).await?;
        let mut results = vec![(Some(forced_command::check(&connection, &first).await?), first.clone())];
        for host in hosts.into_iter().filter(|host| *host != first) {
            let result = async {
                let connection = self.hosts.transport.connect(&login, &host).await?;
                forced_command::check(&connection.of_a_tenant(), &host).await
            };
            results.push((result.await.ok(), host));
        }
        let danger = |(result, host): &(Option<CheckResult>, Endpoint)| (*result)?.danger(user, host);
        if let Some((fault, _)) = results.iter().find_map(danger) {
            return Err(anyhow!("for {user}, {fault}. The site must exempt that user").into());
        }
        let good: Vec<_> = results
            .into_iter()
            .filter_map(|(result, host)| result.and(Some(host)))
            .collect();
        *owner.proved.lock() = Some((good.clone(), Instant::now()));
        Ok(good)
    }

    async fn login(&self, user: &str, command: &str) -> anyhow::Result<Login> {
        let (key, until) = (ssh::generate_ecdsa_key()?, common::now() + CERTIFICATE_SECONDS);
        let terms = CertificateTerms {
            id: common::api::NAME,
            user,
            command,
            until,
        };
        let certificate = Some(ssh::certify(&self.authority().await?, key.public_key(), &terms)?);
        Ok(self.hosts.login_with(user, key.into(), certificate))
    }

    /// Stops at the first host that answers, so that a user who has not enrolled costs one failed login.
    async fn log_in(
        &self,
        user: &str,
        owner: &Owner,
        login: &Login,
        mut hosts: Vec<Endpoint>,
    ) -> Result<(Connection, Endpoint), OwnerError> {
        let record = self
            .record(user)
            .with_context(|| format!("no pod has been allowed to run as {user}"))?;
        if !record.may_try(common::now()) {
            return Err(OwnerError::NotEnrolled(user.to_owned()));
        }
        let mut trial = None;
        if !owner.was_accepted.load(Ordering::Relaxed) {
            sleep_until(**trial.insert(self.next_trial.lock().await)).await;
        }
        // The host that trusts the authority may not be the first.
        let first = record.refusals().checked_rem(hosts.len()).unwrap_or(0);
        hosts.rotate_left(first);
        let mut failure = ssh::Error::Lost("no login host is configured".into());
        for host in hosts {
            match self.hosts.transport.connect(login, &host).await {
                Ok(connection) => {
                    drop(trial);
                    owner.was_accepted.store(true, Ordering::Relaxed);
                    Record::edit(&self.hosts.state, user, Record::was_accepted).await?;
                    return Ok((connection.of_a_tenant(), host));
                }
                Err(ssh::Error::CertificateRefused { .. }) => {
                    trial
                        .into_iter()
                        .for_each(|mut next| *next = Instant::now() + AFTER_A_REFUSAL);
                    owner.was_accepted.store(false, Ordering::Relaxed);
                    *owner.proved.lock() = None;
                    Record::edit(&self.hosts.state, user, |record| record.was_refused(common::now())).await?;
                    return Err(OwnerError::NotEnrolled(user.to_owned()));
                }
                Err(error) => failure = error,
            }
        }
        Err(failure.into())
    }
}
