//! Our annotations on a pod, parsed. [`annotation`] says what each means.

use std::collections::BTreeMap;

use crate::Epoch;
use crate::api::keys::annotation;
use crate::api::layout::Layout;
use crate::api::request::{Mode, Request};
use crate::api::{Edit, Reason};
use crate::slurm::JobState;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Annotations {
    pub job: Option<u32>,
    pub user: Option<String>,
    pub state: Option<JobState>,
    pub reason: Option<Reason>,
    pub start: Option<Epoch>,
    pub end: Option<Epoch>,
    pub time_limit: Option<String>,
    pub edit: Option<Edit>,
    pub edit_sent: Option<u32>,
    pub granted: bool,
    pub restarts: Option<u32>,
    pub agent: Option<bool>,
    pub held: bool,
    pub warning: Option<String>,
    pub stopped: Option<String>,
    pub ended_at: Option<Epoch>,
    pub placed_by: Option<Mode>,
    pub pinned: Option<String>,
    pub pinned_at: Option<Epoch>,
    pub gang_id: Option<String>,
    pub rank: Option<u32>,
    pub layout: Option<Box<Layout>>,
    pub master: Option<String>,
    /// The job's, once it is granted.
    pub partition: Option<String>,
}

impl Annotations {
    /// An edit on which Slurm has yet to be heard.
    pub fn unsent_edit(&self) -> Option<Edit> {
        let edit = self.edit.as_ref().filter(|edit| Some(edit.number) != self.edit_sent)?;
        Some(edit.after(self.edit_sent.unwrap_or(0)))
    }

    pub(super) fn read(annotations: &BTreeMap<String, String>, request: &Request) -> Self {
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
            time_limit: text(annotation::TIME_LIMIT),
            edit: annotations
                .get(annotation::EDIT)
                .and_then(|json| Edit::read(json, request)),
            edit_sent: number(annotation::EDIT_SENT),
            granted: annotations.contains_key(annotation::GRANTED),
            restarts: number(annotation::RESTARTS),
            agent: text(annotation::AGENT).and_then(|holds| holds.parse().ok()),
            held: annotations.contains_key(annotation::HELD),
            warning: text(annotation::WARNING),
            stopped: text(annotation::STOPPED),
            ended_at: time(annotation::ENDED_AT),
            placed_by: text(annotation::PLACED_BY).and_then(|mode| mode.parse().ok()),
            pinned: text(annotation::PINNED),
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
