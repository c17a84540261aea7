//! A pod's job: watches its keeper, and does to the pod what [`Lifecycle`] decides.

use std::time::Duration;

use common::Epoch;
use common::api::Outcome;
use common::api::agent::{GrantedJob, News};
use common::slurm::keeper::SUSPEND_SIGNAL;
use rustix::process::Signal;
use tokio::time::Instant;

use crate::cgroup::{Cgroup, Hierarchy, Limits};
use crate::container::{Container, is_users};
use crate::keeper::{Keeper, Records};
use crate::lifecycle::{Action, Facts, JobState, Lifecycle};
use crate::signals::{self, Delivery};
use crate::socket::{Inbox, ShimSocket};
use crate::steps::Steps;
use crate::volumes::PodDirectory;

/// For how long after the grant the keeper is looked for at the shortest pause.
const FIRST_SEARCH: Duration = Duration::from_secs(5);
/// What the shim and the sandbox may use beyond the job's memory.
const OVERHEAD_BYTES: u64 = 8 << 20;

pub struct Job {
    pub granted: GrantedJob,
    pub lifecycle: Lifecycle,
    keeper: Option<Keeper>,
    /// What the node showed when the keeper was last looked for.
    without_keeper: JobState,
    limits: Option<Limits>,
    known_since: Instant,
    last_news: News,
    last_action: Option<Action>,
    /// When the pod had its first signal for the job's end.
    stopped_at: Option<Epoch>,
}

/// The pod, as far as its job acts on it.
pub struct Target<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub uid: &'a str,
    pub cgroup: &'a Cgroup,
    pub directory: &'a PodDirectory,
    pub containers: Vec<&'a Container>,
    pub socket: Option<&'a ShimSocket>,
    pub cgroups: &'a Hierarchy,
}

impl Job {
    pub fn new(granted: GrantedJob) -> Self {
        Self {
            lifecycle: Lifecycle::new(&granted),
            granted,
            keeper: None,
            without_keeper: JobState::Unsure,
            limits: None,
            known_since: Instant::now(),
            last_news: News::Waiting,
            last_action: None,
            stopped_at: None,
        }
    }

    /// Whether someone waits for what the process table shows.
    pub fn needs_steps(&self, now: Instant) -> bool {
        let may_have_successor = self.lifecycle.successor_age(now).is_some();
        match self.keeper {
            Some(_) => may_have_successor && !self.granted.gpu_indexes.is_empty(),
            None => may_have_successor || (!self.lifecycle.is_over() && now < self.known_since + FIRST_SEARCH),
        }
    }

    pub fn lacks_keeper(&self) -> bool {
        self.keeper.is_none() && !self.lifecycle.is_over()
    }

    pub fn reconcile(&mut self, pod: &Target<'_>, steps: Option<&Steps>, now: Instant) {
        let records = self.look(pod.uid, steps);
        let inbox = pod.socket.map(ShimSocket::take_inbox).unwrap_or_default();
        if inbox.outcome.is_some_and(Outcome::is_early_stop) && !self.granted.restarts_always {
            self.lifecycle.stop_early(now);
        }
        let job = match &records {
            Some(records) => records.ending.map_or(JobState::Running, JobState::Ending),
            None => self.without_keeper,
        };
        // Reading the cgroups can wait until something is amiss.
        if job != JobState::Running || !self.lifecycle.is_running() {
            self.enforce(pod, job, steps, now);
        }
        for (name, age) in records.iter().flat_map(|records| &records.signals) {
            self.pass_on(pod, name, *age);
        }
        if let Some(keeper) = &self.keeper {
            keeper.hold(self.lifecycle.is_running() || pod.cgroups.has_tasks(pod.cgroup));
        }
        self.answer_shim(pod, &inbox);
    }

    fn look(&mut self, pod_uid: &str, steps: Option<&Steps>) -> Option<Records> {
        let gone_if = |is_sure| if is_sure { JobState::Gone } else { JobState::Unsure };
        if let Some(steps) = steps.filter(|_| self.lacks_keeper()) {
            self.keeper = Keeper::find(steps, &self.granted);
            self.without_keeper = gone_if(steps.lacks(self.granted.id));
        }
        let records = self.keeper.as_mut()?.look(pod_uid);
        if records.is_none() {
            // A gang's keepers are a step, which can die while the job runs on.
            self.without_keeper = gone_if(!self.granted.has_several_nodes);
            self.keeper = None;
        }
        records
    }

    /// Those of the user's that have a process: the apps, and the others.
    fn running<'a>(&self, pod: &Target<'a>) -> (Vec<&'a Container>, Vec<&'a Container>) {
        let users = pod.containers.iter().filter(|container| is_users(&container.name));
        users
            .filter(|container| !pod.cgroups.processes(&container.cgroup).is_empty())
            .partition(|container| self.granted.apps.contains(&container.name))
    }

    fn enforce(&mut self, pod: &Target<'_>, job: JobState, steps: Option<&Steps>, now: Instant) {
        let (apps, others) = self.running(pod);
        let facts = Facts {
            job,
            has_successor: steps.is_some_and(|steps| self.has_successor(steps, now)),
            apps_run: !apps.is_empty(),
            others_run: !others.is_empty(),
            has_passed_gate: !apps.is_empty()
                || others
                    .iter()
                    .any(|other| self.granted.init_containers.contains(&other.name)),
            shim_listens: pod.socket.is_some_and(ShimSocket::is_connected),
        };
        let action = self.lifecycle.step(facts, now);
        self.stopped_at = self.stopped_at.or(action.map(|_| common::now()));
        // Before the app can exit, and again for a shim that the kubelet has restarted since.
        if let Some(at) = self.stopped_at {
            pod.directory.note_stop(at);
        }
        let Some(action) = action else { return };
        match action {
            Action::TerminateApps => apps.iter().for_each(|app| app.signal(pod.cgroups, Signal::TERM)),
            Action::TerminateOthers => others.iter().for_each(|other| other.signal(pod.cgroups, Signal::TERM)),
            Action::Kill => apps
                .iter()
                .chain(&others)
                .for_each(|container| container.kill(pod.cgroups)),
            Action::KillPod => pod.cgroups.kill(pod.cgroup),
        }
        self.log(pod, action, facts);
    }

    fn log(&mut self, pod: &Target<'_>, action: Action, facts: Facts) {
        if self.last_action.replace(action) == Some(action) {
            return;
        }
        let what = match action {
            Action::TerminateApps => "sent the app SIGTERM",
            Action::TerminateOthers => "sent the user's other containers SIGTERM",
            Action::Kill if facts.has_successor => "killed the user's containers, since another job has their GPUs",
            Action::Kill => "killed the user's containers",
            Action::KillPod => "killed what the kubelet has left of the pod",
        };
        tracing::info!(pod.namespace, pod.name, "Job {} ends: {what}", self.granted.id);
    }

    fn has_successor(&self, steps: &Steps, now: Instant) -> bool {
        let Some(age) = self.lifecycle.successor_age(now) else {
            return false;
        };
        let others = steps.of_new_jobs(age).filter(|step| step.job != self.granted.id);
        let mut taken = others.flat_map(|step| step.gpus());
        taken.any(|gpu| self.granted.gpu_indexes.contains(&gpu))
    }

    fn pass_on(&self, pod: &Target<'_>, name: &str, age: Duration) {
        let (apps, _) = self.running(pod);
        let app_age = apps.iter().filter_map(|app| app.age(pod.cgroups)).max();
        let delivery = signals::delivery(name, age, self.granted.warning_signal, app_age);
        if delivery == Delivery::Wait
            || !self
                .keeper
                .as_ref()
                .is_some_and(|keeper| keeper.take_signal(name, pod.uid))
        {
            return;
        }
        let job = self.granted.id;
        match (delivery, pod.socket) {
            (Delivery::Send(number), _) if let Some(signal) = Signal::from_named_raw(number.into()) => {
                tracing::info!(pod.namespace, pod.name, "Passing signal {number} of job {job} on");
                apps.iter().for_each(|app| app.signal(pod.cgroups, signal));
            }
            (_, Some(socket)) if name == SUSPEND_SIGNAL => socket.tell(News::Signalled),
            _ => tracing::info!(
                pod.namespace,
                pod.name,
                "Dropping SIG{name} of job {job}: no app was there for it"
            ),
        }
    }

    fn answer_shim(&mut self, pod: &Target<'_>, inbox: &Inbox) {
        let Some(socket) = pod.socket else { return };
        let keeper = self.keeper.as_ref().filter(|it| it.has_directory());
        if keeper
            .zip(inbox.outcome)
            .and_then(|(keeper, outcome)| keeper.record(pod.uid, outcome))
            .is_some()
        {
            socket.tell(News::Recorded);
        }
        let news = self
            .lifecycle
            .end_news()
            .unwrap_or(keeper.map_or(News::Waiting, |_| News::Attached));
        let has_changed = std::mem::replace(&mut self.last_news, news) != news;
        if inbox.has_beat || (has_changed && socket.is_connected()) {
            keeper.inspect(|keeper| keeper.beat(pod.uid));
            socket.tell(news);
        }
    }

    /// Whether the pod's cores are the job's to set.
    pub fn has_cores(&self) -> bool {
        self.limits.as_ref().is_some_and(|limits| !limits.cpuset.is_empty())
    }

    /// It is repeated, since systemd and the kubelet can each put their own values back.
    pub fn confine(&mut self, pod: &Target<'_>) -> anyhow::Result<()> {
        // Slurm moves a task into its cgroups before the script runs, and an app starts only after that.
        let has_app = pod.containers.iter().any(|it| self.granted.apps.contains(&it.name));
        if self.limits.is_none()
            && let Some(keeper) = &self.keeper
            && (keeper.has_directory() || has_app)
        {
            self.limits = keeper.cgroups().map(|task| pod.cgroups.job_limits(&task));
            for (_, bytes) in self.limits.iter_mut().flat_map(|limits| &mut limits.memory) {
                // The kernel keeps whole pages.
                *bytes = self.granted.memory.map_or(*bytes, |part| part.of(*bytes >> 20) << 20);
            }
        }
        let Some(limits) = &self.limits else { return Ok(()) };
        for container in &pod.containers {
            for (file, list) in &limits.cpuset {
                pod.cgroups.set_cpuset(&container.cgroup, file, list)?;
            }
            // A container gets the limit too, and not only its pod, since runtimes such as the JVM size themselves by it.
            if is_users(&container.name) && !limits.memory.is_empty() {
                pod.cgroups.lower_memory(&container.cgroup, limits, 0)?;
                // Kubernetes says OOMKilled only of a container that has exited.
                if container.has_lost_a_process_for_memory(pod.cgroups) {
                    container.kill(pod.cgroups);
                }
            }
        }
        pod.cgroups.lower_memory(pod.cgroup, limits, OVERHEAD_BYTES)
    }
}
