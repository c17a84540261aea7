//! One resource, measured against Slurm.

use std::collections::HashMap;

use crate::attempts::Attempts;
use crate::db::AccountingDb;
use crate::entry::Entry;
use crate::state::{Reason, SyncState};
use crate::writes::Write;

/// How one resource differs from Slurm.
#[derive(Debug, Default)]
pub struct Draft {
    pub writes: Vec<Write>,
    /// What cannot be written yet.
    pub obstacles: Vec<SyncState>,
    /// What Slurm keeps in another form than the spec's.
    pub rewrites: Vec<String>,
}

/// One resource, and what it is measured against.
pub struct Case<'a> {
    pub entry: &'a Entry,
    pub cluster: &'a str,
    pub db: &'a AccountingDb,
    /// The states of the Accounts so far, by their names in Slurm.
    pub accounts: &'a HashMap<&'a str, SyncState>,
}

impl Draft {
    pub fn state(&self, attempts: &Attempts, failed: Reason) -> SyncState {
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
    pub fn check_account(&self, name: &str) -> Result<(), SyncState> {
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
pub fn some_of(items: impl Iterator<Item = impl std::fmt::Display>, separator: &str) -> String {
    const SHOWN: usize = 5;
    let mut items = items.map(|item| item.to_string());
    let shown = items.by_ref().take(SHOWN).collect::<Vec<_>>().join(separator);
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
