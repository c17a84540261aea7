//! The webhook's logins to Slurm, and what they last told us.

mod cache;
mod enrolment;
pub mod forced_command;
mod hosts;
mod logins;
pub mod owners;
mod pool;
mod pools;

use std::sync::Arc;
use std::time::Duration;

pub use cache::ClusterCache;
use common::budget::Budget;
use common::slurm::script::{Script, Site};
use common::ssh::{Endpoint, Transport};
pub use enrolment::READINESS;
pub(crate) use hosts::Hosts;
use kube::Client;
pub use logins::{Logins, SshLogin, key_in};
pub use pool::ConnectionPool;

use self::forced_command::CertificateChecks;
use self::owners::{OwnerError, Owners};
use self::pools::Pools;
use crate::flags::SlurmFlags;
use crate::k8s::State;
use crate::readiness::Readiness;

pub struct Slurm {
    pub site: Site,
    pub logins: Arc<Logins>,
    pub hosts: Arc<Hosts>,
    pub cache: ClusterCache,
    pub owners: Owners,
    pools: Pools,
}

impl Slurm {
    pub fn over(transport: Arc<dyn Transport>, flags: &SlurmFlags, user: String, state: Arc<State>) -> Self {
        let logins = Arc::new(Logins::new(user, flags));
        let hosts = Arc::new(Hosts {
            endpoints: flags.endpoints().into(),
            logins: logins.clone(),
            checks: CertificateChecks::new(state.clone()),
            state,
            transport,
        });
        Self {
            site: flags.site(),
            owners: Owners::new(hosts.clone()),
            pools: Pools {
                site: flags.site(),
                logins: logins.clone(),
                hosts: hosts.clone(),
                open: Default::default(),
            },
            logins,
            hosts,
            cache: ClusterCache::default(),
        }
    }

    /// Keeps the logins, the hosts' checks and the cache current. Never returns.
    pub async fn follow(&self, client: &Client, flags: &SlurmFlags, readiness: &Readiness) {
        let close_idle_connections = async {
            loop {
                tokio::time::sleep(Duration::from_secs(10)).await;
                self.pools.close_idle();
                self.owners.close_idle();
            }
        };
        tokio::join!(
            self.logins.follow(client),
            enrolment::run(&self.pools, flags, readiness),
            cache::run(&self.cache, &self.pools),
            close_idle_connections
        );
    }

    /// The hosts on which a namespace's pod may log in as the user. The check of the account may be `age` old.
    pub async fn verify_owner(&self, namespace: &str, user: &str, age: Duration) -> Result<Vec<Endpoint>, OwnerError> {
        self.owners.verify(&self.pools, &self.cache, namespace, user, age).await
    }

    pub fn budget(&self) -> Budget {
        self.cache.last().map(|it| it.config.budget()).unwrap_or_default()
    }

    pub fn script(&self) -> Script {
        Script::new(&self.site)
    }

    pub fn stores_comments(&self) -> bool {
        self.cache
            .last()
            .is_some_and(|snapshot| snapshot.config.stores_comments)
    }

    /// The one pool of connections for this user and key.
    pub fn pool(&self, login: &SshLogin) -> Arc<ConnectionPool> {
        self.pools
            .of(login, self.logins.site().is_ok_and(|site| site == *login))
    }

    /// For a login that an administrator has given.
    pub fn trusted_pool(&self, login: &SshLogin) -> Arc<ConnectionPool> {
        self.pools.of(login, true)
    }

    /// The account that submits for a namespace, if its pods' shims could log in as well.
    pub fn submitter(&self, namespace: &str) -> anyhow::Result<SshLogin> {
        match self.logins.own(namespace)? {
            Some(own) => Ok(own),
            None => self
                .logins
                .shared()
                .and_then(|site| self.hosts.for_certificates(&site.user).map(|_| site)),
        }
    }

    /// The site's login. Only what it says is believed: a tenant can make its own account say anything.
    pub fn site_pool(&self) -> anyhow::Result<Arc<ConnectionPool>> {
        self.pools.of_the_site()
    }
}
