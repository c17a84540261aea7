//! Who may change a record: one resource for each name, and only if it created or adopted the record.

use std::collections::HashMap;

use super::case::{Case, some_of};
use crate::entry::{ADOPT, Entry, Kind, Spec};
use crate::policy::Policy;
use crate::resources::{AdminLevel, Ownership};
use crate::state::{Reason, SyncState};
use crate::writes::Target;

/// The resource that owns each name. Names span clusters, as Slurm's accounts and users do.
pub struct Claims<'a>(HashMap<(Kind, &'a str), &'a Entry>);

impl<'a> Claims<'a> {
    pub fn new(entries: &'a [Entry], policy: &Policy) -> Self {
        let mut allowed: Vec<_> = entries
            .iter()
            .filter(|entry| policy.check_scope(entry).is_ok())
            .collect();
        allowed.sort_by_cached_key(|entry| {
            // Creation times have whole seconds. Within one, an earlier state stands, or else the order of writing.
            let has_lost = entry
                .status
                .conditions
                .iter()
                .any(|condition| condition.reason == "Conflict");
            let version = entry
                .metadata
                .resource_version
                .as_ref()
                .and_then(|version| version.parse::<u128>().ok());
            // Writing a status raises the version, so one that has a status was there before one that has none.
            let is_new = entry.status.conditions.is_empty();
            (
                entry.status.ownership.is_none(),
                entry.metadata.creation_timestamp.clone(),
                has_lost,
                is_new,
                version,
            )
        });
        Self(
            allowed
                .into_iter()
                .rev()
                .map(|entry| ((entry.kind(), entry.key.as_str()), entry))
                .collect(),
        )
    }

    pub fn holder(&self, kind: Kind, key: &str) -> Option<&'a Entry> {
        self.0.get(&(kind, key)).copied()
    }

    pub fn check(&self, entry: &Entry) -> Result<(), SyncState> {
        match self.holder(entry.kind(), &entry.key) {
            Some(holder) if std::ptr::eq(holder, entry) => Ok(()),
            Some(holder) => Err(Reason::Conflict.because(format!("{holder} claimed the name {} first", entry.name))),
            None => Err(Reason::NotAllowed.because("this resource may not claim a name")),
        }
    }

    pub fn account_names(&self) -> impl Iterator<Item = &'a str> {
        self.0
            .keys()
            .filter(|(kind, _)| *kind == Kind::Account)
            .map(|(_, name)| *name)
    }

    /// How many Accounts are above this one. The count is cut short in a loop.
    pub fn depth(&self, entry: &Entry) -> usize {
        let parent = |entry: &&Entry| match &entry.spec {
            Spec::Account(spec) => self.holder(Kind::Account, &spec.parent_account),
            Spec::User(_) => None,
        };
        std::iter::successors(parent(&entry), parent).take(self.0.len()).count()
    }
}

/// The resource's right to the record, which is none while there is no record.
pub(super) fn ownership(case: &Case<'_>, policy: &Policy) -> Result<Option<Ownership>, SyncState> {
    let Case { entry, db, .. } = case;
    let (exists, level) = match entry.kind() {
        Kind::Account => (db.accounts.contains_key(&entry.key), None),
        Kind::User => {
            let level = db.users.get(&entry.key).map(|user| user.admin_level.as_str());
            (
                level.is_some(),
                level.filter(|level| *level != AdminLevel::None.as_ref()),
            )
        }
    };
    match (entry.status.ownership, level) {
        (None | Some(Ownership::Creating), _) if !exists => Ok(None),
        (Some(Ownership::Creating), _) => Ok(Some(Ownership::Created)),
        (Some(ownership), _) => Ok(Some(ownership)),
        (None, _) if !entry.asks_to_adopt() => Err(Reason::AlreadyExists.because(offer(case))),
        (None, Some(level)) if !policy.admin_levels => Err(Reason::NotAllowed.because(format!(
            "user {} has AdminLevel {level} in Slurm: adopting it needs --accounting-admin-levels",
            entry.name
        ))),
        (None, _) => Ok(Some(Ownership::Adopted)),
    }
}

/// How to adopt the record, and which associations that would cost.
fn offer(case: &Case<'_>) -> String {
    let offer = format!(
        "{} exists in Slurm: to take it over, set the annotation {ADOPT}: \"true\"",
        case.entry.name
    );
    let Spec::User(spec) = &case.entry.spec else {
        return offer;
    };
    let lost = super::user::unlisted(case, spec).map(Target::Association);
    match some_of(lost, ", ").as_str() {
        "" => offer,
        lost => format!("{offer}. That removes what the spec does not list: {lost}"),
    }
}
