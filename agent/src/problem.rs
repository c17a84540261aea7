//! What keeps the agent from some of its work. One list feeds the log, the metric and `kubectl slurm doctor`.

use std::collections::BTreeMap;

use common::api::agent::ProblemReport;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Problem {
    NoRuntime,
    RuntimeCrashes,
    WrongKubeletDir,
    NoSlurm,
    UnknownSignature,
    DropsCdiDevices,
    FaultyCdiFile,
    CannotConfine,
}

impl Problem {
    pub fn fix(self) -> &'static str {
        match self {
            Self::NoRuntime => {
                "The agent still confines, signals, suspends and stops pods. To also give GPUs as CDI devices and hide \
                 them from other pods, turn on NRI in the runtime, with nri.sock in agent.nriDir."
            }
            Self::RuntimeCrashes => {
                "The agent works as without NRI. Upgrade the runtime, or delete the pod whose containers have megabytes \
                 of env or annotations, and then delete the agent's pod."
            }
            Self::WrongKubeletDir => {
                "The node works as one without an agent. Set agent.kubeletDir to the kubelet's --root-dir."
            }
            Self::NoSlurm => {
                "The node works as one without an agent. The agent needs hostPID, and a slurmd that runs in no pod."
            }
            Self::UnknownSignature => {
                "The agent leaves it alone. If it is from before a reinstall, make it anew; if it is not injected, its grant is forged."
            }
            Self::DropsCdiDevices => "They need containerd 1.7.30 or 2.1, or CRI-O 1.34, or a later one.",
            Self::FaultyCdiFile => "Remove that file, or write it anew, as with `nvidia-ctk cdi generate`.",
            Self::CannotConfine => {
                "Check that the kubelet's cgroups have the cpuset and memory controllers, and all of Slurm's cores."
            }
        }
    }

    /// What to say of it in place of a message that may name a pod.
    fn without_names(self) -> Option<String> {
        let what = match self {
            Self::UnknownSignature => "the grant of a pod is not signed for it by our key",
            Self::CannotConfine => "cannot confine a pod",
            _ => return None,
        };
        Some(format!("{what} (the agent's log names the pod)"))
    }

    pub fn is_fatal(self) -> bool {
        matches!(self, Self::NoSlurm | Self::WrongKubeletDir)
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
