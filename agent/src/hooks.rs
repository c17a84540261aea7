//! What the agent does when the runtime tells of a container, or asks before it creates or starts one.

use anyhow::{bail, ensure};
use common::api::agent::HIDING_FILE;
use common::api::keys::annotation;
use tokio::time::Instant;

use crate::agent::Agent;
use crate::cdi::{Handover, Specs};
use crate::cgroup::{Cgroup, parse_cores};
use crate::container::is_users;
use crate::hiding::{self, NewContainer};
use crate::nri::{self, ListedContainer, PodMetadata, Sandbox};
use crate::pod::{Grant, Pod};
use crate::problem::Problem;
use crate::process::Patient;

impl Agent {
    /// Nothing if the pod has no cgroup of its own.
    pub fn learn_pod(&mut self, sandbox: &Sandbox) -> Option<&mut Pod> {
        let pod = self.add_pod(&sandbox.uid, Cgroup::parse(&sandbox.linux.cgroup_parent)?);
        (pod.target.namespace, pod.target.name) = (sandbox.namespace.clone(), sandbox.name.clone());
        Some(pod)
    }

    /// Gives whether it has `SYS_ADMIN`, if it has a process.
    pub fn learn_container(&mut self, uid: &str, listed: &ListedContainer) -> Option<bool> {
        let (pod, cgroups) = (self.pods.get_mut(uid)?, &self.cgroups);
        let cgroup = Cgroup::parse(&listed.linux.cgroups_path).filter(|it| cgroups.exists(it))?;
        let container = pod.target.container(cgroup, cgroups, Instant::now());
        container.name = Some(listed.name.clone());
        container.own_cores = parse_cores(&listed.linux.resources.cpu.cpus);
        let has_sys_admin = container.status(cgroups)?.has_sys_admin();
        pod.sys_admins.extend(has_sys_admin.then(|| listed.name.clone()));
        Some(has_sys_admin)
    }

    /// The variables to overwrite in a container that is about to be created.
    pub fn hide_gpus(&mut self, sandbox: &Sandbox, meta: &PodMetadata, new: &nri::Container) -> Vec<(String, String)> {
        let hiding = hiding::read(&self.settings.key_file.with_file_name(HIDING_FILE));
        let Some(pod) = self.learn_pod(sandbox) else {
            return Vec::new();
        };
        let container = NewContainer {
            namespace: &sandbox.namespace,
            env: &new.env,
            // Admission takes this label off any other pod.
            is_injected: meta.labels.contains_key(annotation::STATUS),
            is_admin: new.linux.is_privileged() || pod.sys_admins.contains(&new.name),
        };
        let variables = hiding::variables(&hiding, container);
        let claimed = meta.annotations.get(annotation::SYS_ADMIN);
        if !variables.is_empty() && claimed.is_some_and(|names| names.split(',').any(|name| name == new.name)) {
            pod.claimed_sys_admins.insert(new.name.clone());
            return Vec::new();
        }
        variables
    }

    /// The CDI devices to add, or why the container must not be created. The kubelet tries again after a refusal.
    pub fn create_container(&mut self, sandbox: &Sandbox, new: &nri::Container) -> anyhow::Result<Vec<String>> {
        self.learn_pod(sandbox);
        self.reconcile_now(&sandbox.uid);
        let Some(pod) = self.pods.get_mut(&sandbox.uid).filter(|_| is_users(&new.name)) else {
            return Ok(Vec::new());
        };
        let job = match &pod.grant {
            // Another webhook can put a container before the shim, which cannot ask for a job until that has run.
            Grant::Awaited if pod.has_shim() => bail!("Slurm has not granted this pod's job yet"),
            Grant::Verified(job) if let Some(why) = job.objection() => bail!(why),
            Grant::Verified(job) => &job.granted,
            _ => return Ok(Vec::new()),
        };
        ensure!(
            !predates_grant(&new.env),
            "the container's variables are from before its grant"
        );
        let Some(gpus) = job.gpus.get(&new.name).filter(|_| !job.has_claims) else {
            return Ok(Vec::new());
        };
        let specs = Specs::read(&self.settings);
        let Some(handover) = specs.hand_over(&job.gpu_resource, gpus, pod.handovers.get(&new.name)) else {
            return Ok(Vec::new());
        };
        let devices = handover.devices.clone();
        pod.handovers.insert(new.name.clone(), handover);
        Ok(devices)
    }

    pub fn note_creation(&mut self, sandbox: &Sandbox, container: &ListedContainer) {
        let pod = self.pods.get_mut(&sandbox.uid);
        if let Some(handover) = pod.and_then(|pod| pod.handovers.get_mut(&container.name)) {
            handover.note_creation();
        }
    }

    /// The container has its cgroup and its process by now, and has run nothing of the user's. CRI-O starts it even
    /// after a refusal, so it is killed too.
    pub fn start_container(&mut self, sandbox: &Sandbox, container: &ListedContainer) -> anyhow::Result<()> {
        self.learn_pod(sandbox);
        let has_sys_admin = self.learn_container(&sandbox.uid, container);
        self.reconcile_now(&sandbox.uid);
        let checked = self.check_start(&sandbox.uid, container, has_sys_admin);
        if let (Err(why), Some(cgroup)) = (&checked, Cgroup::parse(&container.linux.cgroups_path)) {
            tracing::warn!(
                "Killing container {} of {}/{}: {why:#}",
                container.name,
                sandbox.namespace,
                sandbox.name
            );
            self.cgroups.kill(&cgroup);
        }
        checked
    }

    fn check_start(
        &mut self,
        uid: &str,
        container: &ListedContainer,
        has_sys_admin: Option<bool>,
    ) -> anyhow::Result<()> {
        let Some(pod) = self.pods.get_mut(uid) else {
            return Ok(());
        };
        if let Some(job) = pod.job().filter(|_| is_users(&container.name)) {
            ensure!(!job.lifecycle.is_over(), "Slurm job {} has ended", job.granted.id);
        }
        // A tenant can write that annotation too.
        ensure!(
            has_sys_admin != Some(false) || !pod.claimed_sys_admins.contains(&container.name),
            "the container lacks SYS_ADMIN, though the annotation {} names it: remove that",
            annotation::SYS_ADMIN
        );
        if let Some(handover) = pod.handovers.remove(&container.name) {
            self.check_devices(uid, container, &handover)?;
        }
        // It would run unconfined without an agent too.
        if let Err(error) = self.confine(uid, false) {
            let message = format!("cannot confine pod {uid}: {error:#}");
            self.problems.set(Problem::CannotConfine, Some(message));
        }
        Ok(())
    }

    /// A runtime that knows no CDI devices in NRI ignores them. The variable may have given the GPUs all the same.
    fn check_devices(&mut self, uid: &str, container: &ListedContainer, handover: &Handover) -> anyhow::Result<()> {
        let is_missing = |file: &&String| container.linux.devices.iter().all(|device| device.path != **file);
        let missing = handover.files.iter().find(is_missing).cloned();
        let runtime = self.runtime.as_deref().unwrap_or_default();
        let dropped = format!("{runtime} drops the CDI devices that a plugin adds");
        let (cause, problem) = match &handover.fault {
            Some(fault) => (fault.clone(), Problem::FaultyCdiFile),
            None => (dropped, Problem::DropsCdiDevices),
        };
        let message = format!("{cause}, so GPUs go by the variable alone");
        self.last_cdi_fault.clone_from(&handover.fault);
        if handover.fault.is_none() {
            self.problems.set(problem, missing.as_ref().map(|_| message.clone()));
        }
        let process = Cgroup::parse(&container.linux.cgroups_path).and_then(|cgroup| {
            self.pods
                .get(uid)?
                .target
                .containers
                .get(&cgroup)?
                .main_process(&self.cgroups)
        });
        let Some((file, pid)) = missing.zip(process) else {
            return Ok(());
        };
        let pid = pid.as_raw_pid();
        let path = format!("/proc/{pid}/root/{file}");
        let lacks_it = Patient::Process(pid).read(move || std::fs::symlink_metadata(path).is_err());
        ensure!(
            lacks_it != Some(true),
            "{message}, and that gave no {file}. {}",
            problem.fix()
        );
        Ok(())
    }
}

/// The kubelet takes its copy of a pod before it waits for the containers' state. So it can find the gate open, and yet
/// make the variables from annotations that have no grant. A user may empty `SLURM_JOB_ID`, and hardly all of these.
fn predates_grant(env: &[bytes::Bytes]) -> bool {
    [
        "SLURM_JOB_NAME=",
        "SLURM_JOB_USER=",
        "SLURM_CLUSTER_NAME=",
        "SLURM_LOCALID=",
    ]
    .iter()
    .all(|empty| env.iter().any(|variable| variable == empty.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_container_whose_job_variables_are_all_empty_predates_its_grant() {
        let predates = |env: &'static str| predates_grant(&Vec::from_iter(env.split(' ').map(Into::into)));
        assert!(predates(
            "A=b SLURM_JOB_NAME= SLURM_JOB_USER= SLURM_CLUSTER_NAME= SLURM_LOCALID="
        ));
        assert!(!predates("SLURM_JOB_NAME= SLURM_JOB_USER= SLURM_CLUSTER_NAME= SLURM_LOCALID=0") && !predates("A=b"));
    }
}
