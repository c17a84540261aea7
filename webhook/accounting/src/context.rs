//! What this crate takes of a replica.

use std::sync::Arc;

use kube::Client;
use runtime::k8s::Events;
use runtime::slurm::Slurm;

use crate::flags::AccountingFlags;

pub struct Context {
    pub client: Client,
    pub flags: AccountingFlags,
    pub slurm: Arc<Slurm>,
    pub events: Events,
}

impl Context {
    /// The account that runs `sacctmgr`.
    pub(crate) fn user(&self) -> &str {
        self.flags.ssh_user.as_deref().unwrap_or(self.slurm.logins.site_user())
    }

    /// The namespace that we run in.
    pub(crate) fn namespace(&self) -> &str {
        self.client.default_namespace()
    }
}
