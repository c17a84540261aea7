//! Deleting a record. It goes from its cluster first, and from the database only if no other cluster has it.

use std::collections::{BTreeSet, HashSet};

use super::case::{Case, Draft, some_of};
use super::claim::Claims;
use super::{account, user};
use crate::db::Place;
use crate::entry::{Entry, Kind, Spec};
use crate::resources::{AccountSpec, DeletionPolicy};
use crate::state::{Reason, SyncState};
use crate::writes::{Target, Write};

/// An error is the last word on the resource.
pub(super) fn draft(case: &Case<'_>, claims: &Claims<'_>, terminating: &HashSet<String>) -> Result<Draft, SyncState> {
    let Case { entry, cluster, db, .. } = case;
    let (record, exists, is_in_use) = match &entry.spec {
        Spec::User(_) if user::present(case).next().is_some() => {
            return Ok(remove_user(case));
        }
        Spec::Account(spec) if db.account(cluster, &entry.key).is_some() => {
            return leave_cluster(case, spec, claims, terminating);
        }
        Spec::User(_) => {
            let is_in_use = db.of_user(&entry.key).next().is_some();
            (Target::User(&entry.name), db.users.contains_key(&entry.key), is_in_use)
        }
        Spec::Account(_) => {
            let is_in_use = db.clusters.iter().any(|other| db.account(other, &entry.key).is_some());
            (
                Target::Account(&entry.key),
                db.accounts.contains_key(&entry.key),
                is_in_use,
            )
        }
    };
    if exists && !is_in_use {
        return Ok(only(record.delete()));
    }
    Err(Reason::Deleted.because(format!("{record} is gone from cluster {cluster}")))
}

/// Slurm 22.05 lets the default associations go only once they are the last.
fn remove_user(case: &Case<'_>) -> Draft {
    let others = user::present(case).filter(|(_, record)| !record.is_default);
    let others = others.map(|(place, _)| Place {
        user: case.entry.name.clone(),
        ..place.clone()
    });
    let mut writes: Vec<_> = others.map(|place| Target::Association(&place).delete()).collect();
    if writes.is_empty() {
        writes.push(Target::UserOn(&case.entry.name, case.cluster).delete());
    }
    Draft {
        writes,
        ..Draft::default()
    }
}

/// Slurm would delete an account's users and children with it, so it waits for them.
fn leave_cluster(
    case: &Case<'_>,
    spec: &AccountSpec,
    claims: &Claims<'_>,
    terminating: &HashSet<String>,
) -> Result<Draft, SyncState> {
    let Case { entry, cluster, db, .. } = case;
    let here = || db.associations.iter().filter(|(place, _)| place.cluster == *cluster);
    let users = here().filter(|(place, _)| place.account == entry.key && !place.user.is_empty());
    let users: BTreeSet<_> = users.map(|(place, _)| place.user.as_str()).collect();
    let children = here().filter(|(place, record)| record.parent == entry.key && place.user.is_empty());
    let children: Vec<_> = children.map(|(place, _)| place.account.as_str()).collect();
    if users.is_empty() && children.is_empty() {
        return Ok(only(
            Target::Association(&Place::of_account(cluster, &entry.key)).delete(),
        ));
    }

    let members = users
        .iter()
        .map(|name| Target::User(name))
        .chain(children.iter().map(|name| Target::Account(name)));
    let held = format!("account {} still has {}", entry.key, some_of(members, ", "));
    let is_leaving = |holder: &Entry| {
        (holder.is_deleted() || terminating.contains(holder.namespace()))
            && holder.deletion_policy() == DeletionPolicy::Delete
            && holder.status.ownership.is_some()
    };
    let holders = users.iter().map(|name| claims.holder(Kind::User, name));
    let mut holders = holders.chain(children.iter().map(|name| claims.holder(Kind::Account, name)));
    if terminating.contains(entry.namespace()) && !holders.all(|holder| holder.is_some_and(is_leaving)) {
        return Err(Reason::Orphaned.because(format!("Slurm is left as it is, so that the namespace can go: {held}")));
    }
    // Its limits hold for as long as it is used.
    let obstacle = Reason::DeleteFailed.because(format!("{held}: remove them, or set deletionPolicy: Orphan"));
    Ok(Draft {
        obstacles: vec![obstacle],
        ..account::draft(case, spec)
    })
}

fn only(write: Write) -> Draft {
    Draft {
        writes: vec![write],
        ..Draft::default()
    }
}
