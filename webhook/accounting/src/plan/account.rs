//! How an account differs from its Account.

use super::case::{Case, Draft};
use crate::db::Place;
use crate::resources::AccountSpec;
use crate::state::{Reason, SyncState};
use crate::values::Wanted;
use crate::writes::Target;

pub(super) fn draft(case: &Case<'_>, spec: &AccountSpec) -> Draft {
    let Case { entry, cluster, db, .. } = case;
    let wanted = Wanted::new(spec.limits.as_ref(), &db.known);
    let mut draft = Draft {
        rewrites: wanted.rewrites.clone(),
        ..Draft::default()
    };
    draft
        .obstacles
        .extend(wanted.faults.iter().map(|fault| Reason::SyncFailed.because(fault)));
    let description = as_kept(
        "description",
        spec.description.as_ref().unwrap_or(&entry.name),
        &mut draft,
    );
    let organization = as_kept("organization", &spec.organization, &mut draft);
    let parent = &spec.parent_account;
    let place = Place::of_account(cluster, &entry.key);
    let association = Target::Association(&place);

    let Some(present) = db.associations.get(&place) else {
        match case.check_account(parent) {
            Err(obstacle) => draft.obstacles.push(obstacle),
            Ok(()) => {
                let texts = [
                    ("Parent", parent),
                    ("Description", &description),
                    ("Organization", &organization),
                ];
                let texts = texts.map(|(option, text)| format!("{option}={text}"));
                draft
                    .writes
                    .push(association.add(texts.into_iter().chain(wanted.options())));
            }
        }
        return draft;
    };
    if let Some(record) = db.accounts.get(&entry.key) {
        let account = Target::Account(&entry.key);
        draft
            .writes
            .extend(account.set("Description", &record.description, &description));
        draft
            .writes
            .extend(account.set("Organization", &record.organization, &organization));
    }
    draft.writes.extend(association.set_limits(&present.limits, &wanted));
    if let Some(write) = association.set("Parent", &present.parent, parent) {
        match check_not_below(case, parent).and_then(|()| case.check_account(parent)) {
            Ok(()) => draft.writes.push(write),
            Err(obstacle) => draft.obstacles.push(obstacle),
        }
    }
    draft
}

/// To put an account under its own descendant, Slurm would move the descendant, which may not be ours.
fn check_not_below(case: &Case<'_>, parent: &str) -> Result<(), SyncState> {
    let above = |name: &&str| case.db.account(case.cluster, name).map(|record| record.parent.as_str());
    if std::iter::successors(Some(parent), above)
        .take(case.db.associations.len())
        .any(|name| name == case.entry.key)
    {
        let message = format!("parentAccount {parent} is below this account: move it out first");
        return Err(Reason::AccountNotReady.because(message));
    }
    Ok(())
}

/// The text as sacctmgr stores it.
fn as_kept(field: &str, text: &str, draft: &mut Draft) -> String {
    let kept = text.to_ascii_lowercase().replace(['"', '\''], "`");
    if kept != text {
        draft.rewrites.push(format!("{field} as \"{kept}\""));
    }
    kept
}
