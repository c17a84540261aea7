//! A pod's job: watches its keeper, and does to the pod what [`Lifecycle`] and [`Suspension`] decide.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use common::Epoch;
use common::api::Outcome;
use common::api::agent::{GrantedJob, News};
use common::slurm::keeper::SUSPEND_SIGNAL;
use rustix::process::Signal;
use tokio::time::Instant;

use crate::cgroup::{Cgroup, Hierarchy};
use crate::confinement::Confinement;
use crate::keeper::Keeper;
use crate::lifecycle::{Action, Facts, JobState, Lifecycle};
use crate::records::{Mark, Records};
use crate::signals::{self, Delivery};
use crate::socket::{Inbox, ShimSocket};
use crate::steps::Steps;
use crate::suspension::{Hold, Suspended, Suspension};
use crate::target::{Target, signal_each};

pub struct Job {
    pub granted: GrantedJob,
    pub lifecycle: Lifecycle,
    pub confinement: Option<Confinement>,
    keeper: Option<Keeper>,
    records: Records,
    /// What the node showed when the keeper was last looked for.
    without_keeper: JobState,
    searching_since: Instant,
    suspension: Suspension,
    /// Nothing at first, when the pod may be as another agent left it.
    hold: Option<Hold>,
    last_news: News,
    last_action: Option<Action>,
    /// When the pod had its first signal for the job's end.
    stopped_at: Option<Epoch>,
    /// The user's containers that ran then.
    stopped_containers: BTreeSet<Cgroup>,
}

/// What a look at a job goes by.
#[derive(Clone, Copy)]
pub struct Look<'a> {
    pub cgroups: &'a Hierarchy,
    /// Present if the process table has just been read.
    pub steps: Option<&'a Steps>,
    /// Whether to read what costs more, which is done once a second.
    pub is_thorough: bool,
    pub now: Instant,
}

impl Job {
    pub fn new(granted: GrantedJob) -> Self {
        Self {
            lifecycle: Lifecycle::new(&granted),
            suspension: Suspension::new(&granted),
            granted,
            confinement: None,
            keeper: None,
            records: Records::default(),
            without_keeper: JobState::Unsure,
            searching_since: Instant::now(),
            hold: None,
            last_news: News::Waiting,
            last_action: None,
            stopped_at: None,
            stopped_containers: BTreeSet::new(),
        }
    }

    /// How soon it wants the process table read again. A keeper that has long been missing is not about to appear.
    pub fn scan_pause(&self, now: Instant) -> Option<Duration> {
        let may_have_successor = self.lifecycle.successor_age(now).is_some();
        match self.keeper {
            Some(_) => (may_have_successor && !self.granted.gpu_indexes.is_empty()).then_some(Duration::ZERO),
            None if may_have_successor => Some(Duration::ZERO),
            None => self.lacks_keeper().then(|| (now - self.searching_since) / 20),
        }
    }

    pub fn has_keeper(&self) -> bool {
        self.keeper.is_some()
    }

    pub fn lacks_keeper(&self) -> bool {
        self.keeper.is_none() && !self.lifecycle.is_over()
    }

    /// Why no container of the user's may be made now. A job that we cannot see is left to the shim, as without an agent.
    pub fn objection(&self) -> Option<String> {
        let is_gone = self.keeper.is_none() && self.without_keeper == JobState::Gone;
        let why = match self.hold {
            _ if is_gone || self.lifecycle.is_ending() => "does not run on this node",
            Some(hold) if hold.is_suspended() => "is suspended",
            _ => return None,
        };
        Some(format!("Slurm job {} {why}", self.granted.id))
    }

    pub fn reconcile(&mut self, pod: &mut Target, look: Look<'_>) {
        let had_keeper = self.keeper.is_some();
        let job = self.look(&pod.uid, look);
        let inbox = pod.socket.as_ref().map(ShimSocket::take_inbox).unwrap_or_default();
        if inbox.outcome.is_some_and(Outcome::is_early_stop) && !self.granted.restarts_always {
            self.lifecycle.stop_early(look.now);
        }
        // Reading the cgroups can wait until something is amiss.
        let is_amiss = match job {
            JobState::Running => !self.lifecycle.is_running(),
            JobState::Unsure => had_keeper || look.is_thorough || self.lifecycle.is_ending(),
            JobState::Ending(_) | JobState::Gone => true,
        };
        if is_amiss {
            self.enforce(pod, job, look);
        }
        if look.is_thorough || is_amiss || inbox.is_stopping {
            self.follow_suspension(pod, inbox.is_stopping, look);
        }
        for (name, age) in self.records.new_signals(look.now) {
            self.pass_on(pod, name, age, look);
        }
        if let Some(keeper) = &mut self.keeper {
            // For as long as the pod has processes. A shim that is connected is one, which saves a read.
            let has_shim = pod.socket.as_ref().is_some_and(ShimSocket::is_connected);
            keeper.hold(has_shim || look.cgroups.has_tasks(&pod.cgroup));
        }
        self.answer_shim(pod, &inbox);
    }

    fn look(&mut self, pod_uid: &str, look: Look<'_>) -> JobState {
        let gone_if = |is_sure| if is_sure { JobState::Gone } else { JobState::Unsure };
        let had_keeper = self.keeper.is_some();
        if let Some(steps) = look.steps.filter(|_| self.lacks_keeper()) {
            self.keeper = Keeper::find(steps, &self.granted, look.cgroups);
            self.without_keeper = gone_if(steps.lacks(self.granted.id));
        }
        let Some(keeper) = &mut self.keeper else {
            return self.without_keeper;
        };
        let Some(marks) = keeper.look().cloned() else {
            // A gang's keepers are a step, which can die while the job runs on.
            self.without_keeper = gone_if(!self.granted.has_several_nodes);
            (self.keeper, self.searching_since) = (None, look.now);
            return self.without_keeper;
        };
        let passed = |name: &str| keeper.passed(name, pod_uid);
        self.records.update(&marks, passed, (look.now, SystemTime::now()));
        if !had_keeper && let Some(age) = self.records.age(Mark::Signal(SUSPEND_SIGNAL), look.now) {
            self.suspension.backdate(age, look.now);
        }
        let ending = self.records.age(Mark::Ending, look.now);
        ending.map_or(JobState::Running, JobState::Ending)
    }

    fn enforce(
        &mut self,
        pod: &mut Target,
        job: JobState,
        Look {
            cgroups, steps, now, ..
        }: Look<'_>,
    ) {
        pod.find_containers(cgroups, now);
        let (apps, others) = pod.running(&self.granted.apps, cgroups);
        let facts = Facts {
            job,
            was_suspended: self.hold.is_some_and(Hold::is_suspended),
            has_successor: steps.is_some_and(|steps| self.has_successor(steps, now)),
            apps_run: !apps.is_empty(),
            others_run: !others.is_empty(),
            has_passed_gate: !apps.is_empty() || others.iter().any(|it| it.is_among(&self.granted.init_containers)),
            shim_listens: pod.socket.as_ref().is_some_and(ShimSocket::is_connected),
            is_opaque: pod.is_opaque(cgroups),
        };
        let action = self.lifecycle.step(facts, now);
        let running = apps.iter().chain(&others);
        if action.is_some() && self.stopped_at.is_none() {
            self.stopped_at = Some(common::now());
            self.stopped_containers = running.clone().map(|it| it.cgroup.clone()).collect();
        }
        if let Some(at) = self.stopped_at {
            // Before the app can exit, and again for a shim that the kubelet has restarted since.
            pod.directory.note_stop(at);
            // A runtime that could ask us would not have started these.
            let late = running
                .clone()
                .filter(|it| !self.stopped_containers.contains(&it.cgroup));
            late.for_each(|container| container.kill(cgroups));
        }
        let Some(action) = action else { return };
        let terminate = |containers: &[_], whom| {
            let took_it = signal_each(containers, Signal::TERM, cgroups);
            format!("sent SIGTERM to {took_it} of {} {whom}", containers.len())
        };
        let done = match action {
            Action::TerminateApps => terminate(&apps, "app containers"),
            Action::TerminateOthers => terminate(&others, "other containers of the user's"),
            Action::Kill => {
                running.for_each(|container| container.kill(cgroups));
                let since = if facts.has_successor {
                    ", since another job has their GPUs"
                } else {
                    ""
                };
                format!("killed the user's containers{since}")
            }
            Action::KillPod => {
                pod.kill(cgroups);
                "killed what the kubelet has left of the pod".into()
            }
        };
        if self.last_action.replace(action) != Some(action) {
            tracing::info!("Job {} of {} ends: {done}", self.granted.id, pod.title());
        }
    }

    fn has_successor(&self, steps: &Steps, now: Instant) -> bool {
        let Some(age) = self.lifecycle.successor_age(now) else {
            return false;
        };
        let others = steps.of_new_jobs(age).filter(|step| step.job != self.granted.id);
        // Two jobs with shards of one GPU are neighbours.
        let others = others.filter(|step| self.granted.shards.is_empty() || !step.has_shards());
        let mut taken = others.flat_map(|step| step.gpus());
        taken.any(|gpu| self.granted.gpu_indexes.contains(&gpu))
    }

    fn follow_suspension(&mut self, pod: &Target, is_stopping: bool, Look { cgroups, now, .. }: Look<'_>) {
        let keeper = self
            .keeper
            .as_ref()
            .filter(|_| self.granted.freezes && self.lifecycle.is_running());
        let is_suspended = keeper.is_some_and(|keeper| keeper.is_suspended(cgroups));
        let suspended = is_suspended.then(|| Suspended {
            is_told_to_stop: is_stopping || pod.users().any(|it| it.is_told_to_stop(cgroups)),
            is_opaque: pod.is_opaque(cgroups),
        });
        let hold = self.suspension.step(suspended, now);
        self.set_hold(pod, hold, cgroups);
    }

    /// A container is thawed once, since another program may pause it too. It is frozen again and again, as new ones come.
    fn set_hold(&mut self, pod: &Target, hold: Hold, cgroups: &Hierarchy) {
        let before = self.hold.replace(hold);
        let may_be_frozen = self.granted.freezes && matches!(before, None | Some(Hold::Frozen));
        if (hold == Hold::Frozen || may_be_frozen)
            && let Err(error) = pod.set_frozen(hold == Hold::Frozen, cgroups)
        {
            tracing::warn!("{error:#}");
        }
        let what = match hold {
            _ if before.unwrap_or_default() == hold => return,
            Hold::None => "is suspended no more: thawed the pod",
            Hold::Frozen => "is suspended: froze the pod",
            Hold::Thawed => "is still suspended: thawed the pod, since it or the agent is being stopped",
            Hold::GivenUp if pod.is_opaque(cgroups) => {
                "is still suspended: thawed the pod to be stopped, since it has a container that cannot be told from ours"
            }
            Hold::GivenUp => "is still suspended: thawed the pod to be stopped, since a liveness probe would fail",
        };
        tracing::info!("Job {} of {} {what}", self.granted.id, pod.title());
    }

    /// Before the agent exits, since no other may come.
    pub fn leave(&mut self, pod: &Target, cgroups: &Hierarchy) {
        if self.hold == Some(Hold::Frozen) {
            self.set_hold(pod, Hold::Thawed, cgroups);
            self.answer_shim(pod, &Inbox::default());
        }
    }

    fn pass_on(&mut self, pod: &mut Target, name: &'static str, age: Duration, Look { cgroups, now, .. }: Look<'_>) {
        pod.find_containers(cgroups, now);
        let (apps, _) = pod.running(&self.granted.apps, cgroups);
        let app_age = apps.iter().filter_map(|app| app.age(cgroups)).max();
        let delivery = signals::delivery(name, age, self.granted.warning_signal, app_age);
        if delivery == Delivery::Wait {
            return;
        }
        if let Some((written, keeper)) = self.records.take(name).zip(self.keeper.as_ref()) {
            keeper.note_passed(name, &pod.uid, written);
        }
        let (job, title) = (self.granted.id, pod.title());
        match (delivery, &pod.socket) {
            (Delivery::Send(number), _) if let Some(signal) = Signal::from_named_raw(number.into()) => {
                let (took_it, all) = (signal_each(&apps, signal, cgroups), apps.len());
                tracing::info!(
                    "Passed signal {number} of job {job} on to {took_it} of {all} app containers of {title}"
                );
            }
            // The keeper itself shows whether the job is suspended.
            _ if name == SUSPEND_SIGNAL && self.granted.freezes => {}
            (_, Some(socket)) if name == SUSPEND_SIGNAL => socket.tell(News::Signalled),
            _ => tracing::info!("Dropped SIG{name} of job {job}: {title} had no app for it"),
        }
    }

    fn answer_shim(&mut self, pod: &Target, inbox: &Inbox) {
        let Some(socket) = &pod.socket else { return };
        let (keeper, hold) = (self.keeper.as_ref(), self.hold.unwrap_or_default());
        // A suspended keeper cannot end its job, so the shim must cancel that.
        let outcome = inbox.outcome.filter(|_| !hold.is_suspended());
        if keeper
            .zip(outcome)
            .is_some_and(|(keeper, outcome)| keeper.record(&pod.uid, outcome).is_some())
        {
            socket.tell(News::Recorded);
        }
        let news = self
            .lifecycle
            .end_news()
            .unwrap_or(keeper.map_or(News::Waiting, |_| hold.news()));
        let has_changed = std::mem::replace(&mut self.last_news, news) != news;
        if inbox.has_beat || (has_changed && socket.is_connected()) {
            keeper.inspect(|keeper| keeper.beat(&pod.uid));
            socket.tell(news);
            // An older shim skips that news, and asks Slurm after this one.
            if news == News::GivenUp {
                socket.tell(News::Signalled);
            }
        }
    }

    pub fn confine(&mut self, pod: &mut Target, again: bool, cgroups: &Hierarchy) -> anyhow::Result<()> {
        if let (None, Some(keeper)) = (&self.confinement, &self.keeper) {
            self.confinement = Some(Confinement::new(&self.granted, &keeper.cgroups, pod, cgroups));
        }
        self.confinement
            .as_ref()
            .map_or(Ok(()), |it| it.apply(pod, again, cgroups))
    }
}
