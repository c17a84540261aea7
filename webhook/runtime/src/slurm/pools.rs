//! One pool of connections for each user and key.

use std::sync::Arc;

use common::slurm::script::{Script, Site};
use parking_lot::Mutex;

use super::{ConnectionPool, Hosts, Logins, SshLogin};

pub(crate) struct Pools {
    pub site: Site,
    pub logins: Arc<Logins>,
    pub hosts: Arc<Hosts>,
    pub open: Mutex<Vec<Arc<ConnectionPool>>>,
}

impl Pools {
    pub(crate) fn script(&self) -> Script {
        Script::new(&self.site)
    }

    pub(crate) fn of(&self, login: &SshLogin, is_trusted: bool) -> Arc<ConnectionPool> {
        let mut pools = self.open.lock();
        if let Some(pool) = pools.iter().find(|pool| pool.login == *login) {
            return pool.clone();
        }
        let pool = Arc::new(ConnectionPool::new(login.clone(), self.hosts.clone(), is_trusted));
        pools.push(pool.clone());
        pool
    }

    pub(crate) fn of_the_site(&self) -> anyhow::Result<Arc<ConnectionPool>> {
        Ok(self.of(&self.logins.site()?, true))
    }

    pub(crate) fn close_idle(&self) {
        let mut pools = self.open.lock();
        pools.retain(|pool| pool.close_idle() > 0 || Arc::strong_count(pool) > 1 || pool.recent_refusal().is_some());
    }
}
