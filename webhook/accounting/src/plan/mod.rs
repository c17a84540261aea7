//! Decides, from all resources and one reading of Slurm, what to write and what to report. It does no I/O.

mod account;
mod claim;
mod removal;
#[cfg(test)]
mod tests;
mod user;

use std::collections::{HashMap, HashSet};

use self::claim::Claims;
use super::attempts::Attempts;
use super::db::AccountingDb;
use super::entry::{Entry, Kind, Spec};
use super::policy::Policy;
use super::resources::{DeletionPolicy, Ownership};
use super::writes::Write;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Synced,
    Syncing,
    SyncFailed,
    Rewritten,
    Conflict,
    AlreadyExists,
    NotAllowed,
    NoClient,
    AccountNotReady,
    DeleteFailed,
    Deleted,
    Orphaned,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SyncState {
    pub reason: Reason,
    pub message: String,
}

/// What to do for one resource. Its writes do not depend on each other: what must follow comes in a later plan.
#[derive(Debug)]
pub struct SyncPlan {
    pub state: SyncState,
    pub writes: Vec<Write>,
    pub ownership: Option<Ownership>,
    pub cluster: Option<String>,
}

/// How one resource differs from Slurm.
#[derive(Debug, Default)]
struct Draft {
    writes: Vec<Write>,
    /// What cannot be written yet.
    obstacles: Vec<SyncState>,
    /// What Slurm keeps in another form than the spec's.
    rewrites: Vec<String>,
}

/// One resource, and what it is measured against.
struct Case<'a> {
    entry: &'a Entry,
    cluster: &'a str,
    db: &'a AccountingDb,
    /// The states of the Accounts so far, by their names in Slurm.
    accounts: &'a HashMap<&'a str, SyncState>,
}

impl Reason {
    fn because(self, message: impl Into<String>) -> SyncState {
        SyncState {
            reason: self,
            message: message.into(),
        }
    }

    /// Whether the resource may go.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Deleted | Self::Orphaned)
    }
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

impl Draft {
    fn state(&self, attempts: &Attempts, failed: Reason) -> SyncState {
        let failure = |write| attempts.failure(write).map(|why| failed.because(why));
        let problems: Vec<_> = self
            .writes
            .iter()
            .filter_map(failure)
            .chain(self.obstacles.iter().cloned())
            .collect();
        let is_waiting = problems.iter().any(|problem| problem.reason == Reason::Syncing);
        if is_waiting || self.writes.iter().any(|write| attempts.is_new(write)) {
            Reason::Syncing.because("writing to Slurm")
        } else if let Some(first) = problems.first() {
            first
                .reason
                .because(some_of(problems.iter().map(|problem| &problem.message), "; "))
        } else if !self.rewrites.is_empty() {
            let rewrites = some_of(self.rewrites.iter(), ", and ");
            Reason::Rewritten.because(format!("Slurm keeps {rewrites}: write it so in the spec"))
        } else {
            Reason::Synced.because("Slurm matches the spec")
        }
    }
}

impl Case<'_> {
    /// Nothing new goes into an account before its limits are in force.
    fn check_account(&self, name: &str) -> Result<(), SyncState> {
        match self.accounts.get(name) {
            Some(state) if state.reason == Reason::Syncing => Err(state.clone()),
            Some(SyncState { reason, message }) if !matches!(reason, Reason::Synced | Reason::Rewritten) => {
                // A chain of waiting accounts would repeat itself at every link.
                let cause = message
                    .rsplit_once(" is not ready: ")
                    .map_or(message.as_str(), |(_, cause)| cause);
                Err(Reason::AccountNotReady.because(format!("account {name} is not ready: {cause}")))
            }
            _ if self.db.account(self.cluster, name).is_some() => Ok(()),
            _ => Err(Reason::AccountNotReady.because(format!("cluster {} has no account {name}", self.cluster))),
        }
    }
}

/// The first few of a list that may be long.
fn some_of(items: impl Iterator<Item = impl std::fmt::Display>, separator: &str) -> String {
    const SHOWN: usize = 5;
    let mut items = items.map(|item| item.to_string());
    let shown = items.by_ref().take(SHOWN).collect::<Vec<_>>().join(separator);
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
