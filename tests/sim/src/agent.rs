//! The node agent's part in one pod. The real [`Lifecycle`] decides, and this does to the fakes what the agent's `job.rs`
//! does to a node.

use agent::{Action, Facts, JobState, Lifecycle};
use common::api::agent::{BEAT, GrantedJob, News, SignedGrant};
use common::api::{Outcome, stop_note};
use futures::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, Lines};
use tokio::time::Instant;

use crate::sandbox::Sandbox;
use crate::{Fault, Safeguard};

/// An agent that starts again knows nothing, so each start has a new one of these.
#[derive(Default)]
pub(crate) struct Agent {
    job: Option<(GrantedJob, Lifecycle)>,
    socket: Option<Lines<BufReader<DuplexStream>>>,
    last_news: Option<News>,
    was_suspended: bool,
}

impl Agent {
    /// Whether it has anything to do that cannot wait for the usual tick.
    pub(crate) fn is_busy(&self) -> bool {
        self.job.as_ref().is_some_and(|(_, lifecycle)| !lifecycle.is_running())
    }

    pub(crate) fn allows_creation(&mut self, sandbox: &mut Sandbox) -> bool {
        self.reconcile(sandbox);
        self.job.is_some() && !self.is_busy() || sandbox.pod.cluster.lacks(Safeguard::CreationCheck)
    }

    pub(crate) fn reconcile(&mut self, sandbox: &mut Sandbox) {
        self.accept(sandbox);
        let (has_beat, outcome) = self.read_inbox();
        let Some((granted, lifecycle)) = &mut self.job else {
            return;
        };
        let (cluster, now) = (sandbox.pod.cluster.clone(), Instant::now());
        if outcome.is_some_and(Outcome::is_early_stop) && !granted.restarts_always {
            lifecycle.stop_early(now);
        }
        let (job, is_suspended) = cluster.slurm().seen_from_node(granted.id);
        let is_successor = |age| {
            cluster
                .slurm()
                .has_new_job(sandbox.node, &granted.gpu_indexes, age, granted.id)
        };
        let facts = Facts {
            job,
            has_successor: lifecycle.successor_age(now).is_some_and(is_successor)
                && !cluster.lacks(Safeguard::SuccessorCheck),
            apps_run: sandbox.app_runs(),
            others_run: false,
            has_passed_gate: sandbox.app_runs(),
            shim_listens: self.socket.is_some(),
            is_opaque: false,
        };
        let action = lifecycle.step(facts, now);
        action.inspect(|action| tracing::info!("The agent decides on {action:?}"));
        if action.is_some() {
            sandbox.volumes.lock().message += &stop_note::line(common::now());
        }
        match action {
            Some(Action::TerminateApps) => sandbox.terminate_app(),
            Some(Action::Kill) if !cluster.lacks(Safeguard::AgentKill) => sandbox.kill_app(),
            Some(Action::KillPod) => sandbox.remove(),
            _ => {}
        }

        let has_keeper = job != JobState::Gone && !cluster.has(&Fault::CleanedTmp(sandbox.node));
        let news = lifecycle
            .end_news()
            .unwrap_or(if has_keeper { News::Attached } else { News::Waiting });
        let id = granted.id;
        if std::mem::replace(&mut self.was_suspended, is_suspended) != is_suspended {
            self.tell(News::Signalled);
        }
        if let Some(outcome) = outcome.filter(|_| has_keeper) {
            cluster.slurm().record_outcome(id, &sandbox.pod.uid, outcome);
            self.tell(News::Recorded);
        }
        let has_changed = self.last_news.replace(news).unwrap_or(News::Waiting) != news;
        if has_beat || (has_changed && self.socket.is_some()) {
            if has_keeper {
                cluster.slurm().beat(id, &sandbox.pod.uid);
            }
            self.tell(news);
        }
    }

    fn accept(&mut self, sandbox: &Sandbox) {
        let mut volumes = sandbox.volumes.lock();
        if let Some(stream) = volumes.incoming.take() {
            self.socket = Some(BufReader::new(stream).lines());
        }
        if self.job.is_none()
            && let Some(job) = SignedGrant::read_unverified(&volumes.signed_grant).and_then(|grant| grant.job)
        {
            self.job = Some((job.clone(), Lifecycle::new(&job)));
        }
    }

    fn read_inbox(&mut self) -> (bool, Option<Outcome>) {
        let (mut has_beat, mut outcome) = (false, None);
        while let Some(read) = self.socket.as_mut().and_then(|lines| lines.next_line().now_or_never()) {
            match read.unwrap() {
                Some(line) if line == BEAT => has_beat = true,
                Some(line) => outcome = Outcome::from_line(&line),
                None => self.socket = None,
            }
        }
        (has_beat, outcome)
    }

    fn tell(&mut self, news: News) {
        if let Some(lines) = &mut self.socket {
            lines.get_mut().write_all(format!("{news}\n").as_bytes()).now_or_never();
        }
    }
}
