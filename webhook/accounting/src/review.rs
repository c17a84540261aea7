//! Refuses at apply what the settings forbid. The CRDs' own rules refuse the rest.

use admission::{AdmissionRequest, Decision, Denial};
use serde::Deserialize;

use super::entry::Entry;
use super::policy::Policy;
use super::resources::{Account, User};
use crate::context::Context;

/// Gives no decision on other kinds.
pub fn review(context: &Context, review: &AdmissionRequest) -> Option<Decision> {
    let entry = match review.kind.kind.as_str() {
        "Account" => Account::deserialize(&review.object).map(Entry::from),
        "User" => User::deserialize(&review.object).map(Entry::from),
        _ => return None,
    };
    // The schema is checked after us, and names the field of what cannot be read.
    let allowed = entry.map_or(Ok(()), |mut entry| {
        entry.metadata.namespace = Some(review.namespace.clone());
        let policy = Policy::of(context);
        policy.check_scope(&entry).and_then(|()| policy.check_spec(&entry))
    });
    Some(Decision {
        result: allowed.map(|()| admission::Patch::default()).map_err(Denial::Invalid),
        warnings: Vec::new(),
    })
}
