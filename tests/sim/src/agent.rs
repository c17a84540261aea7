//! The node agent's part in one pod. The real [`Lifecycle`] and [`Suspension`] decide, and this does to the fakes what
//! the agent's `job.rs` does to a node.

use std::time::Duration;

use agent::{Action, Facts, Hold, JobState, Lifecycle, Suspended, Suspension};
use common::api::agent::{BEAT, GrantedJob, News, STOPPING, SignedGrant};
use common::api::{Outcome, stop_note};
use futures::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, Lines};
use tokio::time::Instant;

use crate::sandbox::Sandbox;
use crate::timeline::Sender;
use crate::{Fault, Safeguard};

/// How often it looks for a suspension, while nothing is amiss.
const UPKEEP: Duration = Duration::from_secs(1);
/// It freezes no container that is younger.
pub(crate) const STARTED: Duration = Duration::from_secs(3);

/// An agent that starts again knows nothing, so each start has a new one of these.
#[derive(Default)]
pub(crate) struct Agent {
    /// It cannot see Slurm, so it finds no keeper and has no socket.
    pub(crate) is_blind: bool,
    job: Option<Job>,
    socket: Socket,
}

struct Job {
    granted: GrantedJob,
    lifecycle: Lifecycle,
    suspension: Suspension,
    /// Nothing at first, when the pod may be as another agent left it.
    hold: Option<Hold>,
    next_upkeep: Instant,
    has_keeper: bool,
    was_suspended: bool,
    last_news: News,
}

#[derive(Default)]
struct Socket(Option<Lines<BufReader<DuplexStream>>>);

#[derive(Default)]
struct Inbox {
    has_beat: bool,
    is_stopping: bool,
    outcome: Option<Outcome>,
}

impl Agent {
    pub(crate) fn new(is_blind: bool) -> Self {
        Self {
            is_blind,
            ..Self::default()
        }
    }

    /// Whether it has anything to do that cannot wait for the usual tick.
    pub(crate) fn is_busy(&self) -> bool {
        !self.is_blind && self.job.as_ref().is_some_and(|job| !job.lifecycle.is_running())
    }

    pub(crate) fn allows_creation(&mut self, sandbox: &mut Sandbox) -> bool {
        self.job.iter_mut().for_each(|job| job.next_upkeep = Instant::now());
        self.reconcile(sandbox);
        let is_suspended = |job: &Job| job.hold.is_some_and(Hold::is_suspended);
        (self.job.as_ref().is_some_and(|job| !is_suspended(job)) && !self.is_busy())
            || sandbox.pod.cluster.lacks(Safeguard::CreationCheck)
    }

    pub(crate) fn reconcile(&mut self, sandbox: &mut Sandbox) {
        self.accept(sandbox);
        let inbox = self.socket.read();
        let Some(job) = &mut self.job else { return };
        let (cluster, now) = (sandbox.pod.cluster.clone(), Instant::now());
        if inbox.outcome.is_some_and(Outcome::is_early_stop) && !job.granted.restarts_always {
            job.lifecycle.stop_early(now);
        }
        let (state, is_suspended) = match self.is_blind {
            true => (JobState::Unsure, false),
            false => cluster.slurm().seen_from_node(job.granted.id),
        };
        let had_keeper = job.has_keeper;
        // A keeper is found by its directory, and is then known by its process.
        job.has_keeper = matches!(state, JobState::Running | JobState::Ending(_))
            && (job.has_keeper || !cluster.has(&Fault::CleanedTmp(sandbox.node)));
        if job.has_keeper
            && !had_keeper
            && let Some(age) = cluster.slurm().since_last_suspension(job.granted.id)
        {
            job.suspension.backdate(age, now);
        }
        job.enforce(sandbox, state, self.socket.0.is_some());
        if now >= job.next_upkeep || !job.lifecycle.is_running() || inbox.is_stopping {
            job.next_upkeep = now + UPKEEP;
            job.follow_suspension(sandbox, is_suspended, inbox.is_stopping);
        }
        if std::mem::replace(&mut job.was_suspended, is_suspended) != is_suspended && !job.granted.freezes {
            self.socket.tell(News::Signalled);
        }
        job.answer_shim(sandbox, &mut self.socket, &inbox);
    }

    /// On SIGTERM.
    pub(crate) fn leave(mut self, sandbox: &mut Sandbox) {
        if let Some(job) = self.job.as_mut().filter(|job| job.hold == Some(Hold::Frozen))
            && !sandbox.pod.cluster.lacks(Safeguard::ThawOnExit)
        {
            job.set_hold(sandbox, Hold::Thawed);
            job.answer_shim(sandbox, &mut self.socket, &Inbox::default());
        }
    }

    fn accept(&mut self, sandbox: &Sandbox) {
        let mut volumes = sandbox.volumes.lock();
        if let Some(stream) = volumes.incoming.take() {
            self.socket.0 = Some(BufReader::new(stream).lines());
        }
        if self.job.is_none()
            && let Some(mut granted) = SignedGrant::read_unverified(&volumes.signed_grant).and_then(|grant| grant.job)
        {
            let lacks_limit = sandbox.pod.cluster.lacks(Safeguard::ProbeLimit);
            granted.longest_freeze_seconds.take_if(|_| lacks_limit);
            self.job = Some(Job::new(granted));
        }
    }
}

impl Job {
    fn new(granted: GrantedJob) -> Self {
        Self {
            lifecycle: Lifecycle::new(&granted),
            suspension: Suspension::new(&granted),
            granted,
            hold: None,
            next_upkeep: Instant::now(),
            has_keeper: false,
            was_suspended: false,
            last_news: News::Waiting,
        }
    }

    fn enforce(&mut self, sandbox: &mut Sandbox, job: JobState, shim_listens: bool) {
        let (cluster, now, granted) = (sandbox.pod.cluster.clone(), Instant::now(), &self.granted);
        let is_successor = |age| {
            cluster
                .slurm()
                .has_new_job(sandbox.node, &granted.gpu_indexes, age, granted.id)
        };
        let facts = Facts {
            job,
            was_suspended: self.hold.is_some_and(Hold::is_suspended),
            has_successor: self.lifecycle.successor_age(now).is_some_and(is_successor)
                && !cluster.lacks(Safeguard::SuccessorCheck),
            apps_run: sandbox.app_runs(),
            others_run: false,
            has_passed_gate: sandbox.app_runs(),
            shim_listens,
            is_opaque: false,
        };
        let Some(action) = self.lifecycle.step(facts, now) else {
            return;
        };
        tracing::info!("The agent decides on {action:?}");
        sandbox.volumes.lock().message += &stop_note::line(common::now());
        match action {
            Action::TerminateApps => sandbox.terminate_app(Sender::Agent),
            Action::Kill if !cluster.lacks(Safeguard::AgentKill) => sandbox.kill_app(),
            Action::KillPod => sandbox.remove(),
            _ => {}
        }
    }

    fn follow_suspension(&mut self, sandbox: &mut Sandbox, is_suspended: bool, is_stopping: bool) {
        let is_suspended = is_suspended && self.has_keeper && self.lifecycle.is_running();
        let is_told_to_stop =
            (is_stopping || sandbox.has_pending_sigterm()) && !sandbox.pod.cluster.lacks(Safeguard::ThawOnSigterm);
        let suspended = is_suspended.then_some(Suspended {
            is_told_to_stop,
            is_opaque: false,
        });
        let hold = self.suspension.step(suspended, Instant::now());
        self.set_hold(sandbox, hold);
    }

    fn set_hold(&mut self, sandbox: &mut Sandbox, hold: Hold) {
        let (before, cluster) = (self.hold.replace(hold), sandbox.pod.cluster.clone());
        if before.unwrap_or_default() != hold {
            tracing::info!("The agent's hold is {hold:?}");
        }
        match (before, hold) {
            (_, Hold::Frozen) if cluster.lacks(Safeguard::Freeze) => {}
            (_, Hold::Frozen) => sandbox.freeze_app_from(STARTED),
            (None, _) if cluster.lacks(Safeguard::ThawOnStart) => {}
            (None | Some(Hold::Frozen), _) if self.granted.freezes => sandbox.thaw_app(),
            _ => {}
        }
    }

    fn answer_shim(&mut self, sandbox: &Sandbox, socket: &mut Socket, inbox: &Inbox) {
        let (pod, hold) = (&sandbox.pod, self.hold.unwrap_or_default());
        let (cluster, id) = (&pod.cluster, self.granted.id);
        let has_directory = self.has_keeper && !cluster.has(&Fault::CleanedTmp(sandbox.node));
        if let Some(outcome) = inbox.outcome.filter(|_| has_directory && !hold.is_suspended())
            && cluster.slurm().record_outcome(id, &pod.uid, outcome)
        {
            socket.tell(News::Recorded);
        }
        let usual = if self.has_keeper { hold.news() } else { News::Waiting };
        let news = match self.lifecycle.end_news().unwrap_or(usual) {
            News::Frozen if cluster.lacks(Safeguard::FrozenNews) => News::Attached,
            News::Stopping if cluster.lacks(Safeguard::StoppingNews) => News::Ended,
            news => news,
        };
        let has_changed = std::mem::replace(&mut self.last_news, news) != news;
        if inbox.has_beat || (has_changed && socket.0.is_some()) {
            if has_directory {
                cluster.slurm().beat(id, &pod.uid);
            }
            socket.tell(news);
            if news == News::GivenUp {
                socket.tell(News::Signalled);
            }
        }
    }
}

impl Socket {
    fn read(&mut self) -> Inbox {
        let mut inbox = Inbox::default();
        while let Some(read) = self.0.as_mut().and_then(|lines| lines.next_line().now_or_never()) {
            match read.unwrap() {
                Some(line) if line == BEAT => inbox.has_beat = true,
                Some(line) if line == STOPPING => inbox.is_stopping = true,
                Some(line) => inbox.outcome = Outcome::from_line(&line),
                None => self.0 = None,
            }
        }
        inbox
    }

    fn tell(&mut self, news: News) {
        if let Some(lines) = &mut self.0 {
            lines.get_mut().write_all(format!("{news}\n").as_bytes()).now_or_never();
        }
    }
}
