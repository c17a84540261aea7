//! What the shim knows of the node's agent: whether it holds the pod, and what it does about a suspension.

use common::Epoch;
use common::api::agent::News;

/// For how long the agent may look for the keeper before a tether is started.
const SEARCH_SECONDS: Epoch = 3;
/// For how long a suspended pod waits for an agent that has gone, as for its upgrade.
const RETURN_SECONDS: Epoch = 60;
/// For how long the pod's annotation may be wrong before the webhook is told, and how soon it is told again.
const CORRECTION_SECONDS: Epoch = 3;
const REPEAT_SECONDS: Epoch = 30;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Link {
    #[default]
    Away,
    Searching {
        since: Epoch,
    },
    Attached,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Suspension {
    #[default]
    None,
    /// The agent sees to it. This is when it last said so.
    Agents { heard: Epoch },
    /// The agent leaves it to the shim.
    Shims,
}

#[derive(Debug, Default)]
pub struct AgentState {
    link: Link,
    suspension: Suspension,
    correct_at: Option<Epoch>,
}

impl AgentState {
    pub fn new(is_frozen: bool, now: Epoch) -> Self {
        Self {
            suspension: match is_frozen {
                true => Suspension::Agents { heard: now },
                false => Suspension::None,
            },
            ..Self::default()
        }
    }

    /// No news means that it has gone.
    pub fn hear(&mut self, news: Option<News>, now: Epoch) {
        match (news, self.link) {
            (None, _) => self.link = Link::Away,
            (Some(News::Waiting), Link::Away | Link::Attached) => self.link = Link::Searching { since: now },
            (Some(News::Attached), _) => {
                self.link = Link::Attached;
                if self.sees_to_a_suspension() {
                    self.suspension = Suspension::None;
                }
            }
            (Some(News::Frozen | News::Thawed), _) => {
                (self.link, self.suspension) = (Link::Attached, Suspension::Agents { heard: now });
            }
            (Some(News::GivenUp), _) => (self.link, self.suspension) = (Link::Attached, Suspension::Shims),
            (Some(News::Signalled), _) => self.suspension = Suspension::Shims,
            _ => {}
        }
    }

    pub fn is_attached(&self) -> bool {
        self.link == Link::Attached
    }

    pub fn is_searching(&self, now: Epoch) -> bool {
        matches!(self.link, Link::Searching { since } if now - since < SEARCH_SECONDS)
    }

    pub fn sees_to_a_suspension(&self) -> bool {
        matches!(self.suspension, Suspension::Agents { .. })
    }

    /// Whether Slurm's word that the job is suspended is no reason to stop the pod. It comes before the agent's.
    pub fn will_freeze(&self) -> bool {
        self.sees_to_a_suspension() || (self.is_attached() && self.suspension != Suspension::Shims)
    }

    /// Whether an agent that saw to a suspension has just been away for too long.
    pub fn abandons_suspension(&mut self, now: Epoch) -> bool {
        let is_late = matches!(self.suspension, Suspension::Agents { heard } if now - heard >= RETURN_SECONDS);
        if is_late && !self.is_attached() {
            self.suspension = Suspension::None;
        }
        is_late && !self.is_attached()
    }

    /// What to tell the webhook now, which takes the agent to hold the pod or not.
    pub fn correction(&mut self, believed: Option<bool>, now: Epoch) -> Option<bool> {
        let holds = self.is_attached() || self.sees_to_a_suspension();
        if believed != Some(!holds) {
            self.correct_at = None;
            return None;
        }
        let at = self.correct_at.get_or_insert(now + CORRECTION_SECONDS);
        (now >= *at).then(|| {
            *at = now + REPEAT_SECONDS;
            holds
        })
    }
}
