//! Refuses at apply what the settings forbid. The CRDs' own rules refuse the rest.

use serde::Deserialize;

use super::entry::Entry;
use super::policy::Policy;
use super::resources::{Account, User};
use crate::admission::{Denial, Subject, Verdict};
use crate::context::Context;

/// Gives no verdict on other kinds.
pub fn review(context: &Context, subject: &Subject) -> Option<Verdict> {
    let entry = match subject.kind.kind.as_str() {
        "Account" => Account::deserialize(&subject.object).map(Entry::from),
        "User" => User::deserialize(&subject.object).map(Entry::from),
        _ => return None,
    };
    // The schema is checked after us, and names the field of what cannot be read.
    let allowed = entry.map_or(Ok(()), |mut entry| {
        entry.metadata.namespace = Some(subject.namespace.clone());
        let policy = Policy::of(context);
        policy.check_standing(&entry).and_then(|()| policy.check_spec(&entry))
    });
    Some(Verdict {
        result: allowed.map(|()| crate::admission::Patch::default()).map_err(Denial::Invalid),
        warnings: Vec::new(),
    })
}
