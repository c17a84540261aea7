//! A pod on this node, injected or not: its grant, and its socket.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use common::api::agent::SignedGrant;
use common::api::protocol::SHIM_CONTAINER;

use crate::cdi::Handover;
use crate::cgroup::{Cgroup, Cores, Hierarchy};
use crate::job::{Job, Look};
use crate::settings::Settings;
use crate::socket::ShimSocket;
use crate::target::Target;
use crate::volumes::{GrantFile, PodDirectory};

pub enum Grant {
    /// It is not injected, or needs no job.
    Needless,
    Awaited,
    /// Its signature is not that of our key. A tenant cannot cause that in an injected pod, so the pod is left alone.
    Unverified,
    Verified(Box<Job>),
}

pub struct Pod {
    pub target: Target,
    pub grant: Grant,
    /// The names of the containers that have run with `SYS_ADMIN`. The runtime does not tell that beforehand.
    pub sys_admins: HashSet<String>,
    /// Those that kept their GPUs because an annotation says that they have it.
    pub claimed_sys_admins: HashSet<String>,
    /// By the name of a container, from its creation until it starts.
    pub handovers: HashMap<String, Handover>,
    has_warned: bool,
}

impl Pod {
    pub fn new(uid: &str, cgroup: Cgroup, kubelet_dir: &Path) -> Self {
        Self {
            target: Target {
                uid: uid.to_owned(),
                namespace: String::new(),
                name: String::new(),
                cgroup,
                directory: PodDirectory::new(kubelet_dir, uid),
                containers: BTreeMap::new(),
                socket: None,
            },
            grant: Grant::Awaited,
            sys_admins: HashSet::new(),
            claimed_sys_admins: HashSet::new(),
            handovers: HashMap::new(),
            has_warned: false,
        }
    }

    pub fn job(&self) -> Option<&Job> {
        match &self.grant {
            Grant::Verified(job) => Some(job),
            _ => None,
        }
    }

    pub fn is_ours(&self) -> bool {
        matches!(self.grant, Grant::Awaited | Grant::Verified(_))
    }

    pub fn has_shim(&self) -> bool {
        let mut names = self.target.containers.values().map(|it| it.name.as_deref());
        names.any(|name| name == Some(SHIM_CONTAINER))
    }

    /// A shim connects when it has seen the grant.
    pub fn has_waiting_shim(&self) -> bool {
        matches!(self.grant, Grant::Awaited) && self.target.socket.as_ref().is_some_and(ShimSocket::is_connected)
    }

    /// Only a verified job is final. Any other result may come of a read that failed, or of a volume that is yet to come.
    pub fn read_grant(&mut self, settings: &Settings) {
        if self.job().is_some() {
            return;
        }
        self.grant = match self.target.directory.grant() {
            GrantFile::Absent => Grant::Needless,
            GrantFile::Empty => Grant::Awaited,
            GrantFile::Written(text) => {
                // Read each time, since the kubelet brings a new key in the same file.
                let key = std::fs::read_to_string(&settings.key_file).unwrap_or_default();
                SignedGrant::verify(&text, &key, &self.target.uid).map_or(Grant::Unverified, |it| self.accept(it))
            }
        };
        if !self.is_ours() {
            self.target.socket = None;
        }
    }

    fn accept(&mut self, grant: SignedGrant) -> Grant {
        if !grant.name.is_empty() {
            (self.target.namespace, self.target.name) = (grant.namespace, grant.name);
        }
        grant
            .job
            .map_or(Grant::Needless, |job| Grant::Verified(Job::new(job).into()))
    }

    /// A shim that finds no socket starts its tether at once.
    pub fn listen(&mut self) {
        if !self.is_ours() || self.target.socket.is_some() {
            return;
        }
        match self.target.directory.listen() {
            Ok(listener) => self.target.socket = Some(ShimSocket::serve(listener)),
            // Before the shim runs, its volume may be yet to come.
            Err(error) if self.has_shim() && !std::mem::replace(&mut self.has_warned, true) => {
                tracing::warn!("{error:#}. The heartbeat of {} goes by SSH", self.target.title());
            }
            Err(_) => {}
        }
    }

    pub fn reconcile(&mut self, look: Look<'_>) {
        if let Grant::Verified(job) = &mut self.grant {
            job.reconcile(&mut self.target, look);
        }
    }

    /// `cores` is all of the node's and those that jobs hold, where pods without a job are to keep off the latter.
    pub fn confine(&mut self, again: bool, cores: Option<(&Cores, &Cores)>, cgroups: &Hierarchy) -> anyhow::Result<()> {
        if let Grant::Verified(job) = &mut self.grant {
            job.confine(&mut self.target, again, cgroups)?;
        }
        let has_cores = self
            .job()
            .and_then(|job| job.confinement.as_ref())
            .is_some_and(|it| it.has_cores());
        let Some((all, held)) = cores.filter(|_| !has_cores) else {
            return Ok(());
        };
        let mut named = self.target.containers.values().filter(|it| it.name.is_some());
        named.try_for_each(|container| container.keep_off(cgroups, all, held))
    }

    pub fn leave(&mut self, cgroups: &Hierarchy) {
        if let Grant::Verified(job) = &mut self.grant {
            job.leave(&self.target, cgroups);
        }
    }
}
