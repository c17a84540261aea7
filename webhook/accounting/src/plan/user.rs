//! How a user differs from its User.

use super::case::{Case, Draft};
use crate::db::{AssociationRecord, Place};
use crate::resources::{Association, UserSpec};
use crate::state::Reason;
use crate::values::Wanted;
use crate::writes::{Target, Write, remove_from_default};

pub(super) fn draft(case: &Case<'_>, spec: &UserSpec) -> Draft {
    let Case { entry, cluster, db, .. } = case;
    let default = spec.default_account();
    let mut draft = Draft::default();
    let is_new = present(case).next().is_none();
    let mut additions = Vec::new();
    for association in &spec.associations {
        additions.extend(compare(case, association, &mut draft).map(|write| (&association.account, write)));
    }
    if is_new {
        // A user's first association becomes its default, so that one goes ahead of the others.
        let first = additions.into_iter().find(|(account, _)| *account == default);
        draft
            .writes
            .extend(first.map(|(_, write)| write).filter(|_| draft.obstacles.is_empty()));
        return draft;
    }
    draft.writes.extend(additions.into_iter().map(|(_, write)| write));

    if let Some(record) = db.users.get(&entry.key) {
        draft.writes.extend(Target::User(&record.name).set(
            "AdminLevel",
            &record.admin_level,
            spec.admin_level.as_ref(),
        ));
        if record.name != entry.name {
            draft.rewrites.push(format!("userName as {}", record.name));
        }
    }
    let present_default = present(case)
        .find(|(_, record)| record.is_default)
        .map_or("", |(place, _)| &place.account);
    let kept = present(case)
        .map(|(place, _)| place)
        .filter(|place| place.account == default && is_listed(spec, place));
    let kept: Vec<_> = kept.map(|place| place.partition.as_str()).collect();
    if !kept.is_empty() {
        draft
            .writes
            .extend(Target::UserOn(&entry.name, cluster).set("DefaultAccount", present_default, default));
    }
    for place in unlisted(case, spec) {
        let place = Place {
            user: entry.name.clone(),
            ..place.clone()
        };
        // What is in the default account goes once the user has its new default, so it is never left with nothing.
        if place.account != present_default {
            draft.writes.push(Target::Association(&place).delete());
        } else if present_default == default && !kept.is_empty() {
            draft.writes.push(remove_from_default(&place, &kept));
        }
    }
    draft
}

/// Notes how a listed association differs. Returns the write that adds it, if it is missing and may be added.
fn compare(case: &Case<'_>, association: &Association, draft: &mut Draft) -> Option<Write> {
    let key = Place {
        user: case.entry.key.clone(),
        cluster: case.cluster.to_owned(),
        account: association.account.clone(),
        partition: association.partition.clone(),
    };
    // A site with PreserveCaseUser needs the name as it is spelled.
    let place = Place {
        user: case.entry.name.clone(),
        ..key.clone()
    };
    let target = Target::Association(&place);
    let wanted = Wanted::new(association.limits.as_ref(), &case.db.known);
    draft.obstacles.extend(
        wanted
            .faults
            .iter()
            .map(|fault| Reason::SyncFailed.because(format!("{target}: {fault}"))),
    );
    draft.rewrites.extend_from_slice(&wanted.rewrites);

    if let Some(record) = case.db.associations.get(&key) {
        draft.writes.extend(target.set_limits(&record.limits, &wanted));
        None
    } else if let Err(obstacle) = case.check_account(&place.account) {
        draft.obstacles.push(obstacle);
        None
    } else {
        wanted.faults.is_empty().then(|| target.add(wanted.options()))
    }
}

/// The user's associations on its cluster.
pub(super) fn present<'a>(case: &Case<'a>) -> impl Iterator<Item = (&'a Place, &'a AssociationRecord)> {
    let cluster = case.cluster;
    case.db
        .of_user(&case.entry.key)
        .filter(move |(place, _)| place.cluster == cluster)
}

pub(super) fn unlisted<'a>(case: &Case<'a>, spec: &UserSpec) -> impl Iterator<Item = &'a Place> {
    present(case)
        .map(|(place, _)| place)
        .filter(|place| !is_listed(spec, place))
}

fn is_listed(spec: &UserSpec, place: &Place) -> bool {
    spec.associations
        .iter()
        .any(|listed| listed.account == place.account && listed.partition == place.partition)
}
