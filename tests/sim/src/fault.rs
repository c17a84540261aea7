//! What can go wrong for a while, and what that does to the fakes.

use std::time::Duration;

use tokio::time::sleep;

use crate::{Cluster, up_to};

/// For how long the API server goes on showing a dead agent as Ready.
const PROBE_DELAY: Duration = Duration::from_secs(10);

/// A number is a node's index.
#[derive(Debug, Clone, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Fault {
    Webhook,
    ApiServer,
    /// Half of the writes to the API server fail.
    RefusedWrites,
    SlowApiServer,
    LoginHost,
    Controller,
    SlowSlurm,
    SlowSqueue,
    /// Half of the calls to `slurmctld` fail.
    RateLimit,
    SubmitLimit,
    /// `sbatch` times out, and its job still arrives, at once or later.
    LateSubmissions,
    /// No step can start.
    BlockedSteps,
    Kubelet(usize),
    /// The kubelet runs, and cannot reach the API server.
    KubeletCutOff(usize),
    /// The container runtime is down. Containers and the agent go on, and the kubelet can do nothing for them.
    Runtime(usize),
    /// The runtime creates containers without asking the agent.
    NoNri(usize),
    /// It is killed, and another starts afterwards.
    Agent(usize),
    /// The same with SIGTERM, as in an upgrade.
    AgentRemoved(usize),
    /// One that cannot see Slurm takes its place.
    BlindAgent(usize),
    /// It works, and its node loses the label.
    AgentUnready(usize),
    NodeDown(usize),
    /// A cleaner has removed the keepers' directories, and they have yet to make them again.
    CleanedTmp(usize),
    /// No file can be made in the keepers' directories, so no heartbeat or outcome reaches them.
    FullTmp(usize),
    /// The shim of the pod of this name is dead, and starts again afterwards.
    Shim(String),
    /// This user has taken our line out of `authorized_keys`.
    Withdrawal(&'static str),
}

impl Fault {
    pub(crate) fn stops_agent_of(&self, node: usize) -> bool {
        matches!(self, Self::Agent(own) | Self::AgentRemoved(own) | Self::BlindAgent(own) if *own == node)
    }

    /// Whether a write to a pod may be late.
    pub(crate) fn slows_the_webhook(&self) -> bool {
        matches!(
            self,
            Self::Webhook | Self::ApiServer | Self::RefusedWrites | Self::SlowApiServer
        )
    }

    /// Whether that or a look at the queue may be.
    pub(crate) fn slows_the_leader(&self) -> bool {
        use Fault::*;
        self.slows_the_webhook() || matches!(self, LoginHost | Controller | SlowSlurm | SlowSqueue | RateLimit)
    }
}

impl Cluster {
    pub(crate) fn has(&self, fault: &Fault) -> bool {
        self.faults.lock().contains(fault)
    }

    /// Faults may overlap, also with one of their own kind.
    pub async fn suffer(&self, fault: Fault, length: Duration) {
        tracing::info!("{fault:?}: the fault begins, for {length:.1?}");
        self.slurm().timeline.add_fault(fault.clone(), length);
        self.faults.lock().push(fault.clone());
        self.apply(&fault);
        sleep(length).await;
        tracing::info!("{fault:?}: the fault ends");
        {
            let mut faults = self.faults.lock();
            let place = faults.iter().position(|other| *other == fault).unwrap();
            faults.swap_remove(place);
        }
        self.apply(&fault);
    }

    fn apply(&self, fault: &Fault) {
        let on = self.has(fault);
        let seconds = |seconds| Duration::from_secs(seconds) * u32::from(on);
        match *fault {
            Fault::Webhook if on => self.stop_webhook(),
            Fault::Webhook => self.launch_webhook(),
            Fault::ApiServer => self.api.set_up(!on),
            Fault::RefusedWrites => self.api.faults().refused_writes = if on { 0.5 } else { 0.0 },
            Fault::SlowApiServer => self.api.faults().latency = seconds(3),
            Fault::LoginHost => self.slurm().sshd_is_up = !on,
            Fault::Controller => self.slurm().controller_is_up = !on,
            Fault::SlowSlurm => self.slurm().latency = seconds(20).max(crate::slurm::LATENCY),
            Fault::SlowSqueue => self.slurm().squeue_delay = seconds(25),
            Fault::RateLimit => self.slurm().refuses_calls = on,
            Fault::SubmitLimit => self.slurm().most_jobs = if on { 3 } else { usize::MAX },
            Fault::LateSubmissions => self.slurm().delays_submissions = on,
            Fault::BlockedSteps => self.slurm().blocks_steps = on,
            Fault::NodeDown(node) => self.slurm().set_down(node, on),
            Fault::FullTmp(node) if on => _ = self.slurm().full_tmp.insert(node),
            Fault::FullTmp(node) => _ = self.slurm().full_tmp.remove(&node),
            Fault::Agent(node) | Fault::AgentRemoved(node) | Fault::BlindAgent(node) | Fault::AgentUnready(node) => {
                tokio::spawn(self.clone().probe_agent(node));
            }
            Fault::Withdrawal(user) if on => _ = self.slurm().withdrawn.insert(user),
            Fault::Withdrawal(user) => {
                self.slurm().withdrawn.remove(user);
                tokio::spawn(crate::replica::enroll(self.clone(), user));
            }
            // Each pod's node looks these up as it goes.
            Fault::Kubelet(_)
            | Fault::KubeletCutOff(_)
            | Fault::Runtime(_)
            | Fault::NoNri(_)
            | Fault::CleanedTmp(_)
            | Fault::Shim(_) => {}
        }
    }

    async fn probe_agent(self, node: usize) {
        sleep(up_to(PROBE_DELAY)).await;
        if self.site.agents.contains(&node) {
            let is_unready = |fault: &Fault| fault.stops_agent_of(node) || *fault == Fault::AgentUnready(node);
            let is_ready = !self.faults.lock().iter().any(is_unready);
            self.api.set_agent(node, is_ready);
        }
    }
}
