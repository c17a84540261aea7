//! All pods of the node: what the runtime says of them, and the loop that looks after them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use common::api::agent::{HIDING_FILE, Status};
use common::api::keys::annotation;
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior};

use crate::cgroup::{CPUS, Cores, Hierarchy, parse_cores};
use crate::container::{Container, is_users, predates_grant};
use crate::gpus::{self, CdiDevice};
use crate::hiding::{self, NewContainer};
use crate::job::Job;
use crate::nri::{self, PodMetadata, Sandbox};
use crate::pod::{Grant, Pod};
use crate::problem::{Problem, Problems};
use crate::settings::Settings;
use crate::steps::Steps;

/// How often each keeper is looked at. It bounds how late an app gets a signal.
const TICK: Duration = Duration::from_millis(50);
/// The process table costs more to read, so at most this often, and only while someone waits for it.
const SCAN_PAUSE: Duration = Duration::from_millis(90);
/// How often limits are put right, and what has exited is forgotten.
const UPKEEP: Duration = Duration::from_secs(1);
/// How often the process table is read with no other need, to know whether Slurm can be seen.
const IDLE_SCAN_PAUSE: Duration = Duration::from_secs(15);

pub type Shared = Arc<Mutex<Agent>>;

pub struct Agent {
    settings: Settings,
    cgroups: Hierarchy,
    /// By UID.
    pub pods: BTreeMap<String, Pod>,
    pub problems: Problems,
    runtime: Option<String>,
    /// The runtime's list, while it comes in parts.
    listed: (Vec<Sandbox>, Vec<nri::Container>),
    /// The CDI devices of each container that has been created, by its id and until it starts.
    handed_over: HashMap<String, (String, Vec<CdiDevice>)>,
    /// The cores that jobs hold, under `--reserve-job-cores`.
    held_cores: Option<Cores>,
    last_scan: Option<Instant>,
}

/// Never returns.
pub async fn run(agent: &Shared) {
    let (mut ticks, mut last_upkeep) = (tokio::time::interval(TICK), Instant::now());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let is_upkeep = last_upkeep.elapsed() >= UPKEEP;
        agent.lock().tick(is_upkeep);
        if is_upkeep {
            last_upkeep = Instant::now();
        }
    }
}

impl Agent {
    pub fn new(settings: Settings) -> Self {
        Self {
            cgroups: Hierarchy::at(&settings.cgroup_root),
            settings,
            pods: BTreeMap::new(),
            problems: Problems::default(),
            runtime: None,
            listed: Default::default(),
            handed_over: HashMap::new(),
            held_cores: None,
            last_scan: None,
        }
    }

    pub fn status(&self) -> Status {
        Status {
            runtime: self.runtime.clone(),
            problems: self.problems.reports(self.settings.metrics_names),
        }
    }

    pub fn lose_runtime(&mut self, why: &anyhow::Error) {
        (self.runtime, self.listed) = (None, Default::default());
        let message = format!("no connection to the container runtime: {why:#}");
        self.problems.set(Problem::NoRuntime, Some(message));
    }

    /// Takes stock. `runtime` comes with the list's last part.
    pub fn synchronize(&mut self, pods: Vec<Sandbox>, containers: Vec<nri::Container>, runtime: Option<&str>) {
        self.listed.0.extend(pods);
        self.listed.1.extend(containers);
        let Some(runtime) = runtime else { return };
        let (sandboxes, containers) = std::mem::take(&mut self.listed);
        let sandboxes: HashMap<_, _> = sandboxes.iter().map(|sandbox| (&sandbox.id, sandbox)).collect();
        for container in &containers {
            if let Some(sandbox) = sandboxes.get(&container.sandbox_id) {
                self.add_container(sandbox, container);
            }
        }
        self.tick(true);
        let jobs = self.pods.values().filter_map(Pod::job).count();
        tracing::info!(
            "Connected to {runtime}, which has {} pods, {jobs} of them with a job",
            self.pods.len()
        );
        self.runtime = Some(runtime.to_owned());
        self.problems.set(Problem::NoRuntime, None);
    }

    /// Nothing if the pod has no cgroup of its own.
    fn pod(&mut self, sandbox: &Sandbox) -> Option<&mut Pod> {
        if !self.pods.contains_key(&sandbox.uid) {
            self.pods
                .insert(sandbox.uid.clone(), Pod::new(sandbox, &self.settings.kubelet_dir)?);
        }
        let pod = self.pods.get_mut(&sandbox.uid)?;
        pod.read_grant(&self.settings);
        Some(pod)
    }

    fn job(&self, uid: &str) -> Option<&Job> {
        self.pods.get(uid)?.job()
    }

    fn add_container(&mut self, sandbox: &Sandbox, container: &nri::Container) -> Option<()> {
        let started = Container::new(container, &self.cgroups)?;
        let pod = self.pod(sandbox)?;
        pod.sys_admins
            .extend((started.has_sys_admin == Some(true)).then(|| container.name.clone()));
        pod.containers.insert(container.id.clone(), started);
        pod.listen(None);
        Some(())
    }

    /// So that an answer to the runtime goes by the job as it is now.
    fn reconcile_now(&mut self, uid: &str) {
        let lacks_keeper = self.job(uid).is_some_and(Job::lacks_keeper);
        let steps = lacks_keeper.then(|| self.scan()).flatten();
        if let Some(pod) = self.pods.get_mut(uid) {
            pod.reconcile(&self.cgroups, steps.as_ref(), Instant::now());
        }
    }

    /// The variables to overwrite in a container that is about to be created.
    pub fn hide_gpus(
        &mut self,
        sandbox: &Sandbox,
        metadata: &PodMetadata,
        container: &nri::Container,
    ) -> Vec<(String, String)> {
        let hiding = hiding::read(&self.settings.key_file.with_file_name(HIDING_FILE));
        let Some(pod) = self.pod(sandbox) else {
            return Vec::new();
        };
        let new = NewContainer {
            namespace: &sandbox.namespace,
            env: &container.env,
            // Admission takes this label off any other pod.
            is_injected: metadata.labels.contains_key(annotation::STATUS),
            is_admin: container.is_privileged() || pod.sys_admins.contains(&container.name),
        };
        let variables = hiding::variables(&hiding, new);
        let claimed = metadata.annotations.get(annotation::SYS_ADMIN);
        if !variables.is_empty() && claimed.is_some_and(|names| names.split(',').any(|name| name == container.name)) {
            pod.claimed_sys_admins.insert(container.name.clone());
            return Vec::new();
        }
        variables
    }

    /// The CDI devices to add, or why the container must not be created. The kubelet tries again after a refusal.
    pub fn create_container(&mut self, sandbox: &Sandbox, container: &nri::Container) -> anyhow::Result<Vec<String>> {
        if let Some(pod) = self.pod(sandbox) {
            pod.listen(Some(&container.name));
        }
        self.reconcile_now(&sandbox.uid);
        let Some(pod) = self.pods.get(&sandbox.uid) else {
            return Ok(Vec::new());
        };
        pod.check_creation(&container.name)?;
        ensure!(
            pod.job().is_none() || !predates_grant(&container.env),
            "the container's variables are from before its grant"
        );
        let devices = pod.job().and_then(|Job { granted, .. }| {
            let (settings, gpus) = (&self.settings, granted.gpus.get(&container.name)?);
            gpus::resolve(&settings.cdi_dirs, &settings.cdi_kinds, &granted.gpu_resource, gpus)
        });
        let names = devices.iter().flatten().map(|device| device.name.clone()).collect();
        self.handed_over
            .extend(devices.map(|devices| (container.id.clone(), (sandbox.uid.clone(), devices))));
        Ok(names)
    }

    /// The container has its cgroup and its process by now, and has run nothing of the user's.
    pub fn start_container(&mut self, sandbox: &Sandbox, container: &nri::Container) -> anyhow::Result<()> {
        self.pod(sandbox);
        self.reconcile_now(&sandbox.uid);
        let job = self.job(&sandbox.uid).filter(|_| is_users(&container.name));
        let has_job = job.is_some();
        if let Some(job) = job {
            ensure!(!job.lifecycle.is_over(), "Slurm job {} has ended", job.granted.id);
        }
        self.add_container(sandbox, container);
        if let Some(pod) = self.pods.get(&sandbox.uid) {
            pod.check_claimed_capabilities(&container.id)?;
        }
        self.check_devices(&sandbox.uid, container)?;
        let all_cores = self.held_cores.as_ref().map(|_| self.cgroups.all_cores());
        let cores = all_cores.as_ref().zip(self.held_cores.as_ref());
        let pod = self.pods.get_mut(&sandbox.uid);
        match pod.map(|pod| pod.confine(&self.cgroups, cores)) {
            Some(confined) if has_job => confined.context("cannot confine the container to its job"),
            _ => Ok(()),
        }
    }

    /// A runtime that knows no CDI devices in NRI ignores them. The variable may have given the GPUs all the same.
    fn check_devices(&mut self, uid: &str, container: &nri::Container) -> anyhow::Result<()> {
        let Some((_, devices)) = self.handed_over.remove(&container.id) else {
            return Ok(());
        };
        let mut files = devices.iter().flat_map(|device| &device.files);
        let dropped = files.find(|file| container.linux.devices.iter().all(|device| device.path != **file));
        let runtime = self.runtime.as_deref().unwrap_or_default();
        let message = format!("{runtime} drops the CDI devices that a plugin adds, so GPUs go by the variable alone");
        self.problems
            .set(Problem::DropsCdiDevices, dropped.map(|_| message.clone()));
        let process = self
            .pods
            .get(uid)
            .and_then(|pod| pod.containers.get(&container.id)?.main_process(&self.cgroups));
        if let Some((file, pid)) = dropped.zip(process) {
            let has_it = std::fs::symlink_metadata(format!("/proc/{}/root/{file}", pid.as_raw_pid())).is_ok();
            let fix = Problem::DropsCdiDevices.fix();
            ensure!(has_it, "{message}, and that gave no {file}. {fix}");
        }
        Ok(())
    }

    fn scan(&mut self) -> Option<Steps> {
        self.last_scan = Some(Instant::now());
        let steps = Steps::scan();
        let problem = match &steps {
            Ok(steps) => (!steps.sees_slurmd).then(|| "slurmd is not among the node's processes".to_owned()),
            Err(error) => Some(format!("cannot read the node's processes: {error}")),
        };
        self.problems.set(Problem::NoSlurm, problem);
        steps.ok()
    }

    fn tick(&mut self, is_upkeep: bool) {
        for pod in self.pods.values_mut().filter(|pod| is_upkeep || pod.has_waiting_shim()) {
            pod.read_grant(&self.settings);
            pod.listen(None);
        }
        let (now, jobs) = (Instant::now(), || self.pods.values().filter_map(Pod::job));
        let pause = if is_upkeep && (self.settings.reserve_job_cores || jobs().any(Job::lacks_keeper)) {
            Duration::ZERO
        } else if jobs().any(|job| job.needs_steps(now)) {
            SCAN_PAUSE
        } else {
            IDLE_SCAN_PAUSE
        };
        let is_due = self.last_scan.is_none_or(|last| now - last >= pause);
        let steps = is_due.then(|| self.scan()).flatten();
        for pod in self.pods.values_mut() {
            pod.reconcile(&self.cgroups, steps.as_ref(), now);
        }
        if is_upkeep {
            if let Some(steps) = steps.filter(|_| self.settings.reserve_job_cores) {
                self.held_cores = Some(self.cores_of(&steps));
            }
            self.prune();
            self.confine();
        }
    }

    fn cores_of(&self, steps: &Steps) -> Cores {
        let tasks = steps
            .steps
            .iter()
            .filter_map(|step| step.processes().next()?.cgroups().ok());
        let lists = tasks.flat_map(|task| self.cgroups.job_limits(&task.0).cpuset);
        lists
            .filter(|(file, _)| *file == CPUS)
            .flat_map(|(_, list)| parse_cores(&list))
            .collect()
    }

    fn prune(&mut self) {
        self.pods.retain(|_, pod| pod.prune(&self.cgroups));
        self.handed_over.retain(|_, (uid, _)| self.pods.contains_key(uid));
        // The agent's own pod is among them.
        let is_wrong = !self.pods.is_empty() && !self.pods.values().any(Pod::has_directory);
        let wrong = "the kubelet's directory has none of the node's pods".to_owned();
        self.problems.set(Problem::WrongKubeletDir, is_wrong.then_some(wrong));
        let unverified = self.pods.values().find(|pod| matches!(pod.grant, Grant::Unverified));
        let unverified = unverified.map(|pod| {
            format!(
                "the grant of {}/{} is not signed for it by our key",
                pod.namespace, pod.name
            )
        });
        self.problems.set(Problem::UnknownSignature, unverified);
    }

    fn confine(&mut self) {
        let all_cores = self.held_cores.as_ref().map(|_| self.cgroups.all_cores());
        let cores = all_cores.as_ref().zip(self.held_cores.as_ref());
        let failures = self.pods.values_mut().filter_map(|pod| {
            let error = pod.confine(&self.cgroups, cores).err()?;
            Some(format!("cannot confine {}/{}: {error:#}", pod.namespace, pod.name))
        });
        let failure = failures.last();
        self.problems.set(Problem::CannotConfine, failure);
    }

    /// Gives the pods without a job their cores back, since nothing would when the jobs end.
    pub fn leave(&mut self) {
        if let Some(held) = &mut self.held_cores {
            held.clear();
            self.confine();
        }
    }
}
