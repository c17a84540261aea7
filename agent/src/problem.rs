//! What keeps the agent from some of its work. One list feeds the log, the metric and `kubectl slurm doctor`.

use std::collections::BTreeMap;

use common::api::agent::ProblemReport;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Problem {
    NoRuntime,
    WrongKubeletDir,
    NoSlurm,
    UnknownSignature,
    DropsCdiDevices,
    CannotConfine,
}

impl Problem {
    pub fn fix(self) -> &'static str {
        match self {
            Self::NoRuntime => {
                "The runtime must have NRI on, with nri.sock in the DaemonSet's volume `nri`. Keep the agent off other nodes by a nodeSelector."
            }
            Self::WrongKubeletDir => "Set agent.kubeletDir to the kubelet's --root-dir.",
            Self::NoSlurm => "Start slurmd. The agent needs hostPID, and slurmd must not run in a container.",
            Self::UnknownSignature => {
                "The agent leaves it alone. If it is from before a reinstall, make it anew; if it is not injected, its grant is forged."
            }
            Self::DropsCdiDevices => "Upgrade containerd to 1.7.30, or to 2.1 or later.",
            Self::CannotConfine => {
                "Check that the kubelet's cgroups have the cpuset and memory controllers, and all of Slurm's cores."
            }
        }
    }

    pub fn is_fatal(self) -> bool {
        matches!(self, Self::NoRuntime | Self::WrongKubeletDir)
    }
}

#[derive(Debug, Default)]
pub struct Problems(BTreeMap<Problem, String>);

impl Problems {
    /// It is logged when it begins.
    pub fn set(&mut self, problem: Problem, message: Option<String>) {
        let Some(message) = message else {
            self.0.remove(&problem);
            return;
        };
        if !self.has(problem) {
            tracing::warn!("{message}. {}", problem.fix());
        }
        self.0.insert(problem, message);
    }

    pub fn has(&self, problem: Problem) -> bool {
        self.0.contains_key(&problem)
    }

    pub fn reports(&self) -> Vec<ProblemReport> {
        let report = |(problem, message): (&Problem, &String)| ProblemReport {
            message: message.clone(),
            fix: problem.fix().into(),
            is_fatal: problem.is_fatal(),
        };
        self.0.iter().map(report).collect()
    }
}
