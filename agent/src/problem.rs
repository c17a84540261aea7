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

    /// What to say of it in place of a message that may name a pod.
    fn without_names(self) -> Option<String> {
        let what = match self {
            Self::NoRuntime | Self::WrongKubeletDir | Self::NoSlurm | Self::DropsCdiDevices => return None,
            Self::UnknownSignature => "the grant of a pod is not signed for it by our key",
            Self::CannotConfine => "cannot confine a pod",
        };
        Some(format!("{what} (the agent's log names the pod)"))
    }

    pub fn is_fatal(self) -> bool {
        matches!(self, Self::NoRuntime | Self::WrongKubeletDir)
    }
}

#[derive(Debug, Default)]
pub struct Problems(BTreeMap<Problem, String>);

impl Problems {
    /// It is logged when it begins. One that names a pod is logged when it changes too, as only the log has the name.
    pub fn set(&mut self, problem: Problem, message: Option<String>) {
        let Some(message) = message else {
            self.0.remove(&problem);
            return;
        };
        let is_news = |old: &String| *old != message && problem.without_names().is_some();
        if self.0.get(&problem).is_none_or(is_news) {
            tracing::warn!("{message}. {}", problem.fix());
        }
        self.0.insert(problem, message);
    }

    pub fn has(&self, problem: Problem) -> bool {
        self.0.contains_key(&problem)
    }

    pub fn reports(&self, with_names: bool) -> Vec<ProblemReport> {
        let report = |(problem, message): (&Problem, &String)| ProblemReport {
            message: problem
                .without_names()
                .filter(|_| !with_names)
                .unwrap_or_else(|| message.clone()),
            fix: problem.fix().into(),
            is_fatal: problem.is_fatal(),
        };
        self.0.iter().map(report).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_names_a_pod_only_if_the_administrator_asks() {
        for problem in [Problem::UnknownSignature, Problem::CannotConfine] {
            let mut problems = Problems::default();
            problems.set(problem, Some("physics/train".into()));
            let names_it = |with_names| problems.reports(with_names)[0].message.contains("physics");
            assert_eq!([false, true].map(names_it), [false, true]);
        }
    }
}
