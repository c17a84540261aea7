//! A pod on this node, injected or not.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{bail, ensure};
use common::api::agent::SignedGrant;
use common::api::keys::annotation;
use common::api::protocol::SHIM_CONTAINER;
use tokio::time::Instant;

use crate::cgroup::{Cgroup, Cores, Hierarchy};
use crate::container::{Container, is_users};
use crate::job::{Job, Target};
use crate::nri::Sandbox;
use crate::settings::Settings;
use crate::socket::ShimSocket;
use crate::steps::Steps;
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
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub grant: Grant,
    /// By id.
    pub containers: HashMap<String, Container>,
    /// The names of the containers that have run with `SYS_ADMIN`. The runtime does not tell that beforehand.
    pub sys_admins: HashSet<String>,
    /// Those that kept their GPUs because an annotation says that they have it.
    pub claimed_sys_admins: HashSet<String>,
    cgroup: Cgroup,
    directory: PodDirectory,
    /// Present once its shim has been created.
    socket: Option<anyhow::Result<ShimSocket>>,
}

impl Pod {
    pub fn new(sandbox: &Sandbox, kubelet_dir: &Path) -> Option<Self> {
        Some(Self {
            uid: sandbox.uid.clone(),
            namespace: sandbox.namespace.clone(),
            name: sandbox.name.clone(),
            grant: Grant::Awaited,
            containers: HashMap::new(),
            sys_admins: HashSet::new(),
            claimed_sys_admins: HashSet::new(),
            cgroup: Cgroup::parse(&sandbox.linux.cgroup_parent)?,
            directory: PodDirectory::new(kubelet_dir, &sandbox.uid),
            socket: None,
        })
    }

    pub fn job(&self) -> Option<&Job> {
        match &self.grant {
            Grant::Verified(job) => Some(job),
            _ => None,
        }
    }

    pub fn has_directory(&self) -> bool {
        self.directory.exists()
    }

    fn socket(&self) -> Option<&ShimSocket> {
        self.socket.as_ref()?.as_ref().ok()
    }

    /// A shim connects when it has seen the grant.
    pub fn has_waiting_shim(&self) -> bool {
        matches!(self.grant, Grant::Awaited) && self.socket().is_some_and(ShimSocket::is_connected)
    }

    /// Only a verified job is final. Any other result may come of a read that failed.
    pub fn read_grant(&mut self, settings: &Settings) {
        if self.job().is_some() {
            return;
        }
        self.grant = match self.directory.grant() {
            GrantFile::Absent => Grant::Needless,
            GrantFile::Empty => Grant::Awaited,
            GrantFile::Written(text) => {
                // Read each time, since the kubelet brings a new key in the same file.
                let key = std::fs::read_to_string(&settings.key_file).unwrap_or_default();
                match SignedGrant::verify(&text, &key, &self.uid).map(|grant| grant.job) {
                    Some(Some(job)) => Grant::Verified(Job::new(job).into()),
                    Some(None) => Grant::Needless,
                    None => Grant::Unverified,
                }
            }
        };
        // A shim that finds no socket starts its tether at once.
        self.socket
            .take_if(|_| matches!(self.grant, Grant::Needless | Grant::Unverified));
    }

    /// Listens, if the pod has a shim.
    pub fn listen(&mut self, is_creating: Option<&str>) {
        let mut names = self.containers.values().map(|it| it.name.as_str()).chain(is_creating);
        let is_ours = matches!(self.grant, Grant::Awaited | Grant::Verified(_));
        if is_ours && self.socket.is_none() && names.any(|name| name == SHIM_CONTAINER) {
            let listener = self.directory.listen();
            let listener = listener.inspect_err(|error| {
                tracing::warn!(self.namespace, self.name, "{error:#}. The pod's heartbeat goes by SSH")
            });
            self.socket = Some(listener.map(ShimSocket::serve));
        }
    }

    fn with_job<T>(&mut self, cgroups: &Hierarchy, act: impl FnOnce(&mut Job, &Target<'_>) -> T) -> Option<T> {
        let Grant::Verified(job) = &mut self.grant else {
            return None;
        };
        let target = Target {
            namespace: &self.namespace,
            name: &self.name,
            uid: &self.uid,
            cgroup: &self.cgroup,
            directory: &self.directory,
            containers: self.containers.values().collect(),
            socket: self.socket.iter().flatten().next(),
            cgroups,
        };
        Some(act(job, &target))
    }

    pub fn reconcile(&mut self, cgroups: &Hierarchy, steps: Option<&Steps>, now: Instant) {
        self.with_job(cgroups, |job, target| job.reconcile(target, steps, now));
    }

    /// `cores` is all of the node's and those that jobs hold, where pods without a job are to keep off the latter.
    pub fn confine(&mut self, cgroups: &Hierarchy, cores: Option<(&Cores, &Cores)>) -> anyhow::Result<()> {
        self.with_job(cgroups, Job::confine).transpose()?;
        match cores.filter(|_| !self.job().is_some_and(Job::has_cores)) {
            Some((all, held)) => self
                .containers
                .values()
                .try_for_each(|it| it.keep_off(cgroups, all, held)),
            None => Ok(()),
        }
    }

    pub fn check_creation(&self, container: &str) -> anyhow::Result<()> {
        match &self.grant {
            _ if !is_users(container) => {}
            // Another webhook can put a container before the shim, which cannot ask for a job until that has run.
            Grant::Awaited => ensure!(self.socket.is_none(), "Slurm has not granted this pod's job yet"),
            Grant::Verified(job) if !job.lifecycle.is_running() => {
                bail!("Slurm job {} does not run on this node", job.granted.id)
            }
            _ => {}
        }
        Ok(())
    }

    /// A tenant can write that annotation too.
    pub fn check_claimed_capabilities(&self, id: &str) -> anyhow::Result<()> {
        let is_false = |it: &Container| self.claimed_sys_admins.contains(&it.name) && it.has_sys_admin == Some(false);
        ensure!(
            !self.containers.get(id).is_some_and(is_false),
            "the container lacks SYS_ADMIN, though the annotation {} names it: remove that",
            annotation::SYS_ADMIN
        );
        Ok(())
    }

    /// Forgets the containers that have exited, and tells whether anything of the pod is left.
    pub fn prune(&mut self, cgroups: &Hierarchy) -> bool {
        self.containers
            .retain(|_, container| cgroups.has_tasks(&container.cgroup));
        cgroups.has_tasks(&self.cgroup)
    }
}
