//! The webhook's logins to Slurm, and what they last told us.

mod cache;
mod enrolment;
pub mod forced_command;
mod hosts;
mod logins;
pub mod owners;
mod pool;

use std::sync::Arc;
use std::time::Duration;

pub use cache::{ClusterCache, Snapshot};
use common::budget::Budget;
use common::slurm::script::{Script, Site};
use common::ssh::Transport;
pub use enrolment::READINESS;
pub use hosts::Hosts;
use kube::Client;
pub use logins::{Logins, SshLogin, key_in};
use parking_lot::Mutex;
pub use pool::ConnectionPool;

use self::owners::Owners;
use crate::k8s::State;
use crate::readiness::Readiness;

use crate::flags::SlurmFlags;

pub struct Slurm {
    pub site: Site,
    pub logins: Arc<Logins>,
    pub hosts: Arc<Hosts>,
    pub cache: ClusterCache,
    pub owners: Owners,
    pools: Mutex<Vec<Arc<ConnectionPool>>>,
}

impl Slurm {
    pub fn over(transport: Arc<dyn Transport>, flags: &SlurmFlags, user: String, state: Arc<State>) -> Self {
        let logins = Arc::new(Logins::new(user, flags));
        let hosts = Arc::new(Hosts::over(transport, flags.endpoints(), logins.clone(), state));
        Self {
            site: flags.site(),
            owners: Owners::new(hosts.clone()),
            logins,
            hosts,
            cache: ClusterCache::default(),
            pools: Mutex::default(),
        }
    }

    /// Keeps the logins, the hosts' checks and the cache current. Never returns.
    pub async fn follow(&self, client: &Client, flags: &SlurmFlags, readiness: &Readiness) {
        let close_idle_connections = async {
            loop {
                tokio::time::sleep(Duration::from_secs(10)).await;
                self.pools.lock().retain(|pool| {
                    pool.close_idle() > 0 || Arc::strong_count(pool) > 1 || pool.recent_refusal().is_some()
                });
                self.owners.close_idle();
            }
        };
        tokio::join!(
            self.logins.follow(client),
            enrolment::run(self, flags, readiness),
            cache::run(self),
            close_idle_connections
        );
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
        self.pool_of(login, self.logins.site().is_ok_and(|site| site == *login))
    }

    /// For a login that an administrator has given.
    pub fn trusted_pool(&self, login: &SshLogin) -> Arc<ConnectionPool> {
        self.pool_of(login, true)
    }

    fn pool_of(&self, login: &SshLogin, is_trusted: bool) -> Arc<ConnectionPool> {
        let mut pools = self.pools.lock();
        pools
            .iter()
            .find(|pool| pool.account() == login)
            .cloned()
            .unwrap_or_else(|| {
                let pool = ConnectionPool::new(login.clone(), self.hosts.clone());
                let pool = Arc::new(if is_trusted { pool } else { pool.of_a_tenant() });
                pools.push(pool.clone());
                pool
            })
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
        Ok(self.trusted_pool(&self.logins.site()?))
    }
}
