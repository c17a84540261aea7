//! Decides, from all resources and one reading of Slurm, what to write and what to report. It does no I/O.

mod account;
mod case;
mod claim;
mod removal;
#[cfg(test)]
mod tests;
mod user;

use std::collections::{HashMap, HashSet};

use self::case::{Case, some_of};
use self::claim::Claims;
use super::attempts::Attempts;
use super::db::AccountingDb;
use super::entry::{Entry, Kind, Spec};
use super::policy::Policy;
use super::resources::DeletionPolicy;
use super::state::{Reason, SyncPlan, SyncState};

/// All that a plan depends on.
pub struct SyncInputs<'a> {
    pub policy: &'a Policy,
    pub entries: &'a [Entry],
    pub db: Result<&'a AccountingDb, &'a str>,
    /// The login host's cluster.
    pub home_cluster: Result<&'a str, &'a str>,
    /// Namespaces that are being deleted.
    pub terminating: &'a HashSet<String>,
    pub attempts: &'a Attempts,
}

/// One plan for each entry, in their order.
pub fn plan(inputs: &SyncInputs<'_>) -> Vec<SyncPlan> {
    let claims = Claims::new(inputs.entries, inputs.policy);
    let unplanned = Reason::AccountNotReady.because("its parents form a loop");
    let mut accounts: HashMap<_, _> = claims.account_names().map(|name| (name, unplanned.clone())).collect();
    let mut order: Vec<_> = inputs.entries.iter().enumerate().collect();
    order.sort_by_cached_key(|(_, entry)| (entry.kind() == Kind::User, claims.depth(entry)));

    let mut plans = Vec::new();
    for (index, entry) in order {
        let plan = plan_one(inputs, &claims, &accounts, entry).unwrap_or_else(|state| SyncPlan {
            state,
            writes: Vec::new(),
            ownership: entry.status.ownership,
            cluster: entry.status.cluster.clone(),
        });
        if entry.kind() == Kind::Account && claims.check(entry).is_ok() {
            let leaving = entry
                .is_deleted()
                .then(|| Reason::DeleteFailed.because("it is being deleted"));
            accounts.insert(&entry.key, leaving.unwrap_or_else(|| plan.state.clone()));
        }
        plans.push((index, plan));
    }
    plans.sort_by_key(|(index, _)| *index);
    plans.into_iter().map(|(_, plan)| plan).collect()
}

/// An error is a state that leaves Slurm alone.
fn plan_one(
    inputs: &SyncInputs<'_>,
    claims: &Claims<'_>,
    accounts: &HashMap<&str, SyncState>,
    entry: &Entry,
) -> Result<SyncPlan, SyncState> {
    let standing = inputs
        .policy
        .check_scope(entry)
        .map_err(|why| Reason::NotAllowed.because(why));
    let standing = standing.and_then(|()| claims.check(entry));
    if entry.is_deleted() {
        let left = |why: &str| Reason::Orphaned.because(format!("Slurm is left as it is: {why}"));
        standing.map_err(|state| left(&state.message))?;
        if entry.status.ownership.is_none() {
            return Err(left("this resource created and adopted nothing"));
        } else if entry.deletion_policy() == DeletionPolicy::Orphan {
            return Err(left("deletionPolicy is Orphan"));
        } else if inputs.policy.is_own_user(entry) {
            return Err(left("the injector runs sacctmgr as this user"));
        }
    } else {
        standing?;
        inputs
            .policy
            .check_spec(entry)
            .map_err(|why| Reason::NotAllowed.because(why))?;
    }

    let db = inputs.db.map_err(|why| Reason::NoClient.because(why))?;
    let cluster = entry
        .cluster(&db.clusters)
        .map_or(inputs.home_cluster, Ok)
        .map_err(|why| Reason::NoClient.because(why))?;
    let case = Case {
        entry,
        cluster,
        db,
        accounts,
    };
    let (draft, ownership, failed) = if entry.is_deleted() {
        (
            removal::draft(&case, claims, inputs.terminating)?,
            entry.status.ownership,
            Reason::DeleteFailed,
        )
    } else if db.clusters.contains(cluster) {
        let ownership = claim::ownership(&case, inputs.policy)?;
        let draft = match &entry.spec {
            Spec::Account(spec) => account::draft(&case, spec),
            Spec::User(spec) => user::draft(&case, spec),
        };
        // A claim on a name that Slurm refused must not cover a record that somebody else makes later.
        let is_creating = draft.writes.iter().any(|write| inputs.attempts.is_new(write));
        (
            draft,
            ownership.or(entry.status.ownership.filter(|_| is_creating)),
            Reason::SyncFailed,
        )
    } else {
        let message = format!(
            "Slurm has no cluster {cluster}, only {}: make the resource anew with one of those as controllerRef.name, \
             or with no controllerRef",
            some_of(db.clusters.iter(), ", ")
        );
        return Err(Reason::SyncFailed.because(message));
    };
    let state = draft.state(inputs.attempts, failed);
    Ok(SyncPlan {
        state,
        writes: draft.writes,
        ownership,
        cluster: Some(cluster.to_owned()),
    })
}
