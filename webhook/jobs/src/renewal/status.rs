//! What a replica's annotation `renewal` and its Events say.

use std::fmt;

use common::api::RENEWAL_EVENT;

use runtime::k8s::EventType;

/// All but the last two hold the budget's name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Status {
    Planned(String),
    /// It is due, and another replica is not Ready.
    Waiting(String),
    /// It is due, and the budget allows no eviction at present.
    NotAllowed(String),
    NeverAllowed(String),
    Evicted(String),
    SeveralBudgets(Vec<String>),
    Failed(String),
}

impl Status {
    /// The type and the reason of the Event that tells of it.
    pub fn event(&self) -> Option<(EventType, &'static str)> {
        match self {
            Self::Planned(_) => None,
            Self::Waiting(_) => Some((EventType::Normal, "SlurmRenewalWaiting")),
            Self::Evicted(_) => Some((EventType::Normal, RENEWAL_EVENT)),
            Self::NotAllowed(_) | Self::NeverAllowed(_) | Self::SeveralBudgets(_) | Self::Failed(_) => {
                Some((EventType::Warning, "SlurmRenewalBlocked"))
            }
        }
    }
}

/// The words hold no time and no count, since each change is a write to the pod and an Event.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NEVER: &str = "The pod cannot be renewed before its time limit";
        match self {
            Self::Planned(budget) => write!(
                f,
                "The pod is to be renewed before its time limit, within PodDisruptionBudget {budget}"
            ),
            Self::Waiting(budget) => write!(
                f,
                "The pod is due for renewal, and waits for another replica of PodDisruptionBudget {budget} to be \
                 Ready. Its time limit still holds"
            ),
            Self::NotAllowed(budget) => write!(
                f,
                "The pod is due for renewal, and PodDisruptionBudget {budget} allows no eviction now. Its time limit \
                 still holds"
            ),
            Self::NeverAllowed(budget) => write!(
                f,
                "{NEVER}: PodDisruptionBudget {budget} allows no eviction even with every replica Ready. Add a \
                 replica, or let the budget spare one"
            ),
            Self::Evicted(budget) => write!(
                f,
                "The pod was evicted ahead of its time limit, within PodDisruptionBudget {budget}, so that its \
                 replacement gets a new Slurm job"
            ),
            Self::SeveralBudgets(budgets) => write!(
                f,
                "{NEVER}: Kubernetes evicts no pod that has several PodDisruptionBudgets. Keep one of {}",
                budgets.join(", ")
            ),
            Self::Failed(why) => write!(f, "The pod is due for renewal, and its eviction failed: {why}"),
        }
    }
}
