//! All pods of the node, as its cgroups show them, and the loop that looks after them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use common::api::agent::Status;
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior};

use crate::cdi::Specs;
use crate::cgroup::{CPUS, Cgroup, Cores, Hierarchy, parse_cores};
use crate::job::{Job, Look};
use crate::pod::{Grant, Pod};
use crate::problem::{Problem, Problems};
use crate::settings::Settings;
use crate::steps::Steps;

/// How often each keeper is looked at. It bounds how late an app gets a signal.
const TICK: Duration = Duration::from_millis(50);
/// The process table costs more to read, so at most this often, and only while someone waits for it.
const SCAN_PAUSE: Duration = Duration::from_millis(90);
/// How often new pods and containers are looked for, and suspended jobs.
const UPKEEP: Duration = Duration::from_secs(1);
/// How often limits are put right, and the node is checked for what would keep the agent from its work.
const CHECKUP: Duration = Duration::from_secs(10);

pub type Shared = Arc<Mutex<Agent>>;

pub struct Agent {
    pub settings: Settings,
    pub cgroups: Hierarchy,
    /// By UID.
    pub pods: BTreeMap<String, Pod>,
    pub problems: Problems,
    /// The container runtime, while it tells of each new container.
    pub runtime: Option<String>,
    /// Why the last container with GPUs could not have them as CDI devices.
    pub last_cdi_fault: Option<String>,
    has_cdi: bool,
    pods_roots: Vec<Cgroup>,
    /// The cores that jobs hold, under `--reserve-job-cores`.
    held_cores: Option<Cores>,
    last_scan: Option<Instant>,
    last_upkeep: Option<Instant>,
    last_checkup: Option<Instant>,
}

/// Never returns.
pub async fn run(agent: &Shared) {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        agent.lock().tick(Instant::now());
    }
}

/// If so, it counts as done now.
fn is_due(last: &mut Option<Instant>, pause: Duration, now: Instant) -> bool {
    let is_due = last.is_none_or(|last| now - last >= pause);
    *last = if is_due { Some(now) } else { *last };
    is_due
}

impl Agent {
    pub fn new(settings: Settings) -> Self {
        Self {
            cgroups: Hierarchy::at(&settings.cgroup_root),
            settings,
            pods: BTreeMap::new(),
            problems: Problems::default(),
            runtime: None,
            last_cdi_fault: None,
            has_cdi: false,
            pods_roots: Vec::new(),
            held_cores: None,
            last_scan: None,
            last_upkeep: None,
            last_checkup: None,
        }
    }

    pub fn status(&self) -> Status {
        Status {
            has_cdi: self.has_cdi,
            runtime: self.runtime.clone(),
            problems: self.problems.reports(self.settings.metrics_names),
        }
    }

    pub fn add_pod(&mut self, uid: &str, cgroup: Cgroup) -> &mut Pod {
        let entry = self.pods.entry(uid.to_owned());
        entry.or_insert_with(|| Pod::new(uid, cgroup, &self.settings.kubelet_dir))
    }

    pub fn tick(&mut self, now: Instant) {
        let is_upkeep = is_due(&mut self.last_upkeep, UPKEEP, now);
        let is_checkup = is_upkeep && is_due(&mut self.last_checkup, CHECKUP, now);
        if is_upkeep {
            self.find_pods(is_checkup, now);
        }
        for pod in self.pods.values_mut().filter(|pod| pod.has_waiting_shim()) {
            pod.read_grant(&self.settings);
        }
        let wanted = self.pods.values().filter_map(|pod| pod.job()?.scan_pause(now)).min();
        // A keeper shows that Slurm can be seen, and a full node has thousands of processes.
        let sees_slurm =
            || !self.problems.has(Problem::NoSlurm) && self.pods.values().filter_map(Pod::job).any(Job::has_keeper);
        let pause = match wanted {
            _ if (is_checkup && !sees_slurm()) || (is_upkeep && self.settings.reserve_job_cores) => Duration::ZERO,
            Some(pause) if self.problems.has(Problem::NoSlurm) => pause.max(UPKEEP),
            Some(pause) => pause.max(SCAN_PAUSE),
            None => Duration::MAX,
        };
        let steps = is_due(&mut self.last_scan, pause, now).then(|| self.scan()).flatten();
        let look = Look {
            cgroups: &self.cgroups,
            steps: steps.as_ref(),
            is_thorough: is_upkeep,
            now,
        };
        self.pods.values_mut().for_each(|pod| pod.reconcile(look));
        if let Some(steps) = steps.as_ref().filter(|_| self.settings.reserve_job_cores) {
            self.held_cores = Some(self.cores_of(steps));
        }
        // Where the runtime does not wait for us, a job's limits should be there before its shim opens the gate.
        if is_upkeep || steps.is_some() {
            self.confine_all(is_checkup);
        }
        if is_upkeep && !self.problems.has(Problem::NoSlurm) {
            self.pods.values_mut().for_each(Pod::listen);
        }
        if is_checkup {
            self.check_node();
        }
    }

    fn find_pods(&mut self, is_checkup: bool, now: Instant) {
        if is_checkup {
            self.pods_roots = self.cgroups.pods_roots();
        }
        let found = BTreeMap::from_iter(self.pods_roots.iter().flat_map(|root| self.cgroups.pods(root)));
        // The runtime may have told of one that is somewhere else.
        self.pods
            .retain(|uid, pod| found.contains_key(uid) || self.cgroups.exists(&pod.target.cgroup));
        for (uid, cgroup) in found {
            self.add_pod(&uid, cgroup);
        }
        for pod in self.pods.values_mut() {
            pod.read_grant(&self.settings);
            if pod.is_ours() || self.settings.reserve_job_cores {
                pod.target.find_containers(&self.cgroups, now);
            }
        }
    }

    /// So that an answer to the runtime goes by the pod and its job as they are now.
    pub fn reconcile_now(&mut self, uid: &str) {
        let Some(pod) = self.pods.get_mut(uid) else { return };
        pod.read_grant(&self.settings);
        let steps = pod.job().is_some_and(Job::lacks_keeper).then(|| self.scan()).flatten();
        let Some(pod) = self.pods.get_mut(uid).filter(|pod| pod.is_ours()) else {
            return;
        };
        let now = Instant::now();
        pod.target.find_containers(&self.cgroups, now);
        if !self.problems.has(Problem::NoSlurm) {
            pod.listen();
        }
        pod.reconcile(Look {
            cgroups: &self.cgroups,
            steps: steps.as_ref(),
            is_thorough: true,
            now,
        });
    }

    fn scan(&mut self) -> Option<Steps> {
        let steps = Steps::scan();
        let problem = match &steps {
            Ok(steps) => (!steps.shows_slurm()).then(|| "slurmd is not among the node's processes".to_owned()),
            Err(error) => Some(format!("cannot read the node's processes: {error}")),
        };
        self.problems.set(Problem::NoSlurm, problem);
        steps.ok()
    }

    fn cores_of(&self, steps: &Steps) -> Cores {
        let of_task = |task: procfs::process::Process| {
            let mut lists = self.cgroups.job_limits(&task.cgroups().ok()?.0).cpuset.into_iter();
            lists.find_map(|(file, list)| (file == CPUS).then(|| parse_cores(&list)))
        };
        let of_steps = steps.steps.iter().filter_map(|step| step.processes().find_map(of_task));
        of_steps.flatten().collect()
    }

    fn check_node(&mut self) {
        // The agent's own pod is among them.
        let wrong = match self.pods.is_empty() {
            true => Some("the node's cgroups have no pods"),
            false => (!self.pods.values().any(|pod| pod.target.directory.exists()))
                .then_some("the kubelet's directory has none of the node's pods"),
        };
        self.problems.set(Problem::WrongKubeletDir, wrong.map(Into::into));
        let unverified = self.pods.values().find(|pod| matches!(pod.grant, Grant::Unverified));
        let unverified =
            unverified.map(|it| format!("the grant of {} is not signed for it by our key", it.target.title()));
        self.problems.set(Problem::UnknownSignature, unverified);
        let specs = Specs::read(&self.settings);
        self.has_cdi = !specs.is_empty();
        let faulty = specs.first_fault();
        // One that we can see for ourselves is forgotten once it is mended.
        self.last_cdi_fault.take_if(|_| faulty.is_some());
        let faulty = faulty.or_else(|| self.last_cdi_fault.clone());
        self.problems.set(Problem::FaultyCdiFile, faulty);
    }

    pub fn confine(&mut self, uid: &str, again: bool) -> anyhow::Result<()> {
        let all_cores = self.held_cores.as_ref().map(|_| self.cgroups.all_cores());
        let cores = all_cores.as_ref().zip(self.held_cores.as_ref());
        let pod = self.pods.get_mut(uid);
        pod.map_or(Ok(()), |pod| pod.confine(again, cores, &self.cgroups))
    }

    fn confine_all(&mut self, again: bool) {
        let all_cores = self.held_cores.as_ref().map(|_| self.cgroups.all_cores());
        let cores = all_cores.as_ref().zip(self.held_cores.as_ref());
        let failures = self.pods.values_mut().filter_map(|pod| {
            let error = pod.confine(again, cores, &self.cgroups).err()?;
            Some(format!("cannot confine {}: {error:#}", pod.target.title()))
        });
        let failure = failures.last();
        if again || failure.is_some() {
            self.problems.set(Problem::CannotConfine, failure);
        }
    }

    /// Thaws what is frozen, and gives the pods without a job their cores back, since nothing would later.
    pub fn leave(&mut self) {
        self.pods.values_mut().for_each(|pod| pod.leave(&self.cgroups));
        if let Some(held) = &mut self.held_cores {
            held.clear();
            self.confine_all(false);
        }
    }
}
