//! The kinds of fault, and what the promises say of each.

use std::fmt::{self, Display, Formatter};

use super::{AGENT_NODE, Depth, PLAIN_NODE};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Part {
    Sshd,
    /// The login host's packets are dropped.
    Link,
    Slurmctld,
    ApiServer,
    /// Both replicas are frozen.
    Webhook,
    Kubelet(&'static str),
    /// The agent's.
    Runtime,
}

/// What else happens during a suspension.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Meanwhile {
    Nothing,
    /// The jobs are resumed and suspended again, as under gang scheduling.
    TimeSlices,
    AgentKilled,
    AgentRemoved,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Preemption,
    ShortOutage(Part),
    /// Longer than the lease and than `KillWait`.
    LongOutage(Part),
    SubmitLimit,
    RateLimit,
    NodeDown(&'static str),
    CleanedTmp,
    AgentKilled,
    AgentFrozen,
    AgentRemoved,
    /// On the agent's node.
    NoNri,
    Suspension(Meanwhile),
}

impl Depth {
    pub fn faults(self) -> Vec<Fault> {
        use Fault::*;
        use Part::*;
        if self == Self::Light {
            return vec![Preemption, ShortOutage(Sshd), ShortOutage(Webhook), CleanedTmp];
        }
        let kubelets = [AGENT_NODE, PLAIN_NODE].map(Kubelet);
        let parts = [Sshd, Link, Slurmctld, ApiServer, Webhook, Runtime]
            .into_iter()
            .chain(kubelets);
        let mut deck = Vec::from_iter(parts.flat_map(|part| [ShortOutage(part), LongOutage(part)]));
        deck.extend([SubmitLimit, RateLimit, AgentKilled, AgentFrozen, AgentRemoved, NoNri]);
        deck.extend(
            [
                Meanwhile::Nothing,
                Meanwhile::TimeSlices,
                Meanwhile::AgentKilled,
                Meanwhile::AgentRemoved,
            ]
            .map(Suspension),
        );
        deck.extend([AGENT_NODE, AGENT_NODE, PLAIN_NODE].map(NodeDown));
        deck.extend([CleanedTmp; 2]);
        deck.extend([Preemption; 5]);
        deck
    }
}

impl Fault {
    /// The node on which, by `docs/promises.md`, a pod whose job ends during this fault can outlast `KillWait`. Beside
    /// the agent that also takes a slow hook.
    pub fn delays_stops_on(self) -> Option<&'static str> {
        match self {
            Self::LongOutage(Part::Sshd | Part::Link | Part::Kubelet(PLAIN_NODE)) | Self::NodeDown(PLAIN_NODE) => {
                Some(PLAIN_NODE)
            }
            Self::AgentKilled
            | Self::AgentFrozen
            | Self::AgentRemoved
            | Self::Suspension(Meanwhile::AgentKilled | Meanwhile::AgentRemoved) => Some(AGENT_NODE),
            _ => None,
        }
    }

    pub fn kills_kubelet_of(self, node: &str) -> bool {
        matches!(self, Self::ShortOutage(Part::Kubelet(own)) | Self::LongOutage(Part::Kubelet(own)) if own == node)
    }
}

impl Display for Part {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sshd => f.write_str("sshd"),
            Self::Link => f.write_str("the link"),
            Self::Slurmctld => f.write_str("slurmctld"),
            Self::ApiServer => f.write_str("apiserver"),
            Self::Webhook => f.write_str("the webhook"),
            Self::Kubelet(node) => write!(f, "{node}-kubelet"),
            Self::Runtime => write!(f, "{AGENT_NODE}-containerd"),
        }
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Preemption => f.write_str("preemption"),
            Self::ShortOutage(part) => write!(f, "short outage of {part}"),
            Self::LongOutage(part) => write!(f, "long outage of {part}"),
            Self::SubmitLimit => f.write_str("submit limit"),
            Self::RateLimit => f.write_str("rate limit"),
            Self::NodeDown(node) => write!(f, "{node} DOWN"),
            Self::CleanedTmp => f.write_str("cleaned /tmp"),
            Self::AgentKilled => f.write_str("agent killed"),
            Self::AgentFrozen => f.write_str("agent frozen"),
            Self::AgentRemoved => f.write_str("agent removed"),
            Self::NoNri => f.write_str("no NRI"),
            Self::Suspension(Meanwhile::Nothing) => f.write_str("suspension"),
            Self::Suspension(Meanwhile::TimeSlices) => f.write_str("suspension in time slices"),
            Self::Suspension(Meanwhile::AgentKilled) => f.write_str("suspension with the agent killed"),
            Self::Suspension(Meanwhile::AgentRemoved) => f.write_str("suspension with the agent removed"),
        }
    }
}
