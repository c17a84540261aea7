//! A pod, as far as its job acts on it.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::process::Signal;
use tokio::time::Instant;

use crate::cgroup::{Cgroup, Hierarchy};
use crate::container::{Container, is_users};
use crate::socket::ShimSocket;
use crate::volumes::PodDirectory;

/// The runtime cannot start a container that was frozen after its creation. One this old has started.
const STARTED: Duration = Duration::from_secs(3);

pub struct Target {
    pub uid: String,
    /// Empty until the grant or the runtime has told.
    pub namespace: String,
    pub name: String,
    pub cgroup: Cgroup,
    pub directory: PodDirectory,
    pub containers: BTreeMap<Cgroup, Container>,
    pub socket: Option<ShimSocket>,
}

impl Target {
    /// For the log.
    pub fn title(&self) -> String {
        match self.name.is_empty() {
            true => format!("pod {}", self.uid),
            false => format!("{}/{}", self.namespace, self.name),
        }
    }

    pub fn container(&mut self, cgroup: Cgroup, cgroups: &Hierarchy, now: Instant) -> &mut Container {
        let entry = self.containers.entry(cgroup);
        entry.or_insert_with_key(|cgroup| Container::new(cgroup.clone(), cgroups, now))
    }

    /// Each cgroup below the pod's is a container or the sandbox, until the runtime removes it.
    pub fn find_containers(&mut self, cgroups: &Hierarchy, now: Instant) {
        let children = cgroups.children(&self.cgroup);
        self.containers.retain(|cgroup, _| children.contains(cgroup));
        for child in children.into_iter().filter(|child| !child.is_monitor()) {
            self.container(child, cgroups, now);
        }
        self.containers
            .values_mut()
            .for_each(|it| it.identify(&self.uid, cgroups, now));
    }

    pub fn users(&self) -> impl Iterator<Item = &Container> {
        self.containers.values().filter(|container| container.is_users())
    }

    /// Those of the user's that have a process: the apps, and the others.
    pub fn running(&self, apps: &[String], cgroups: &Hierarchy) -> (Vec<&Container>, Vec<&Container>) {
        let running = self.users().filter(|it| !cgroups.processes(&it.cgroup).is_empty());
        running.partition(|container| container.is_among(apps))
    }

    /// Whether the app may be among processes that we cannot name, as in gVisor or Kata, or after a `chroot`.
    pub fn is_opaque(&self, cgroups: &Hierarchy) -> bool {
        let running = self.containers.values().filter(|it| cgroups.has_tasks(&it.cgroup));
        hides_a_container(&Vec::from_iter(running.map(|it| it.name.as_deref())))
    }

    /// The shim stays awake, to tell the webhook and to stop the pod if no agent will thaw it.
    pub fn set_frozen(&self, is_frozen: bool, cgroups: &Hierarchy) -> anyhow::Result<()> {
        let is_due = |it: &&Container| !is_frozen || it.age(cgroups).is_some_and(|age| age >= STARTED);
        let results = self
            .users()
            .filter(is_due)
            .map(|it| cgroups.set_frozen(&it.cgroup, is_frozen));
        results.fold(Ok(()), Result::and)
    }

    /// The sandbox too.
    pub fn kill(&self, cgroups: &Hierarchy) {
        self.containers.keys().for_each(|cgroup| cgroups.kill(cgroup));
    }
}

/// By the names of those that run. Only the sandbox has none, and once the gate is open only the shim has one of ours.
fn hides_a_container(names: &[Option<&str>]) -> bool {
    let named = names.iter().flatten();
    let (known, ours) = (named.clone().count(), named.filter(|name| !is_users(name)).count());
    known == 0 || names.len() - known > 1 || ours > 1
}

/// How many of them took it.
pub fn signal_each(containers: &[&Container], signal: Signal, cgroups: &Hierarchy) -> usize {
    containers.iter().filter(|it| it.signal(cgroups, signal)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_container_without_a_name_or_with_one_of_ours_may_be_the_app() {
        let beside_the_shim = |name| hides_a_container(&[None, Some("slurm-shim"), name]);
        let names = [Some("app"), None, Some("slurm-shim"), Some("slurm-wait")];
        assert_eq!(names.map(beside_the_shim), [false, true, true, true]);
        assert!(hides_a_container(&[None]));
    }
}
