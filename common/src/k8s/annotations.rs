//! Our annotations on a pod, parsed. [`annotation`] says what each means.

use std::collections::BTreeMap;

use crate::Epoch;
use crate::api::Reason;
use crate::api::keys::annotation;
use crate::api::layout::Layout;
use crate::slurm::JobState;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Annotations {
    pub job: Option<u32>,
    pub user: Option<String>,
    pub state: Option<JobState>,
    pub reason: Option<Reason>,
    pub start: Option<Epoch>,
    pub end: Option<Epoch>,
    pub granted: bool,
    pub restarts: Option<u32>,
    pub agent: Option<bool>,
    pub held: bool,
    pub warning: Option<String>,
    pub stopped: Option<String>,
    pub ended_at: Option<Epoch>,
    pub pinned_at: Option<Epoch>,
    pub gang_id: Option<String>,
    pub rank: Option<u32>,
    pub layout: Option<Box<Layout>>,
    pub master: Option<String>,
    /// The job's, once it is granted.
    pub partition: Option<String>,
}

impl Annotations {
    pub(super) fn read(annotations: &BTreeMap<String, String>) -> Self {
        let text = |name: &str| annotations.get(name).cloned();
        let number = |name: &str| annotations.get(name)?.parse().ok();
        let time = |name: &str| annotations.get(name)?.parse().ok().map(jiff::Timestamp::as_second);
        Self {
            job: number(annotation::JOB_ID),
            user: text(annotation::USER),
            state: text(annotation::STATE).as_deref().map(JobState::from),
            reason: Reason::read(annotations),
            start: time(annotation::START),
            end: time(annotation::END),
            granted: annotations.contains_key(annotation::GRANTED),
            restarts: number(annotation::RESTARTS),
            agent: text(annotation::AGENT).and_then(|holds| holds.parse().ok()),
            held: annotations.contains_key(annotation::HELD),
            warning: text(annotation::WARNING),
            stopped: text(annotation::STOPPED),
            ended_at: time(annotation::ENDED_AT),
            pinned_at: time(annotation::PINNED_AT),
            gang_id: text(annotation::GANG_ID),
            rank: number(annotation::RANK),
            layout: annotations
                .get(annotation::GANG_LAYOUT)
                .and_then(|json| serde_json::from_str(json).ok()),
            master: text(&format!("{}MASTER_ADDR", annotation::ENV)),
            partition: text(&format!("{}SLURM_JOB_PARTITION", annotation::ENV)),
        }
    }
}
