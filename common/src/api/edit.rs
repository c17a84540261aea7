//! A change to what a waiting pod asks for. The request itself cannot change, so admission records this beside it.

use serde::{Deserialize, Serialize};

use super::keys::Key;
use super::request::Request;

/// All of a pod's edits so far. Pods carry this as JSON, so a field may be added with a default, and never renamed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Edit {
    /// It counts the edits. Each is sent to Slurm once, so that none undoes what an administrator does afterwards.
    pub number: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minutes: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
    /// The number of the edit that set each.
    pub set_by: [u32; 2],
}

impl Edit {
    pub const KEYS: [Key; 2] = [Key::Time, Key::Partition];

    /// Without what a rule enforces. Admission refuses that, but a replica of an earlier release checks no edit.
    pub fn read(json: &str, request: &Request) -> Option<Self> {
        let edit: Self = serde_json::from_str(json).ok()?;
        Some(Self {
            minutes: edit
                .minutes
                .filter(|minutes| *minutes > 0 && !request.is_enforced(Key::Time)),
            partition: edit.partition.filter(|_| !request.is_enforced(Key::Partition)),
            ..edit
        })
    }

    /// With one more edit.
    pub fn then(self, minutes: Option<u32>, partition: Option<String>) -> Self {
        let number = self.number.saturating_add(1);
        let set_by = |is_new: bool, before| if is_new { number } else { before };
        Self {
            number,
            set_by: [
                set_by(minutes.is_some(), self.set_by[0]),
                set_by(partition.is_some(), self.set_by[1]),
            ],
            minutes: minutes.or(self.minutes),
            partition: partition.or(self.partition),
        }
    }

    /// What the edits after this one have set.
    pub fn after(&self, number: u32) -> Self {
        Self {
            minutes: self.minutes.filter(|_| self.set_by[0] > number),
            partition: self.partition.clone().filter(|_| self.set_by[1] > number),
            ..*self
        }
    }

    pub fn apply_to(&self, request: &mut Request) {
        request.minutes = self.minutes.or(request.minutes);
        request.partition = self.partition.clone().or(request.partition.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_never_overrides_what_a_rule_enforces() {
        let mut request = Request {
            partition: Some("main".into()),
            enforced: ["partition".into()].into(),
            ..Request::default()
        };
        let edit = Edit::read(r#"{"number":1,"minutes":5,"partition":"urgent"}"#, &request).unwrap();
        edit.apply_to(&mut request);
        assert_eq!((request.minutes, request.partition.as_deref()), (Some(5), Some("main")));
    }

    #[test]
    fn an_edit_that_has_been_sent_is_not_sent_again_with_the_next() {
        let edit = Edit::default().then(Some(5), None).then(None, Some("short".into()));
        let unsent = |sent| (edit.after(sent).minutes, edit.after(sent).partition.is_some());
        assert_eq!([0, 1, 2].map(unsent), [(Some(5), true), (None, true), (None, false)]);
    }
}
