//! What the settings allow. Admission refuses by it, and the controller checks again, since settings change.

use wildmatch::WildMatch;

use super::entry::{Entry, Spec};
use super::resources::{AdminLevel, DeletionPolicy, ROOT};
use super::writes::ASIDE;
use crate::context::Context;

#[derive(Debug, Clone)]
pub struct Policy {
    pub enabled: bool,
    pub namespaces: Vec<String>,
    pub admin_levels: bool,
    /// The user that runs `sacctmgr`.
    pub own_user: String,
}

impl Policy {
    pub fn of(context: &Context) -> Self {
        let settings = &context.flags;
        let mut namespaces = Vec::from_iter(settings.namespaces.iter().map(|name| name.trim().to_owned()));
        namespaces.retain(|name| !name.is_empty());
        if namespaces.is_empty() {
            namespaces.push(context.namespace().to_owned());
        }
        Self {
            enabled: settings.enabled,
            namespaces,
            admin_levels: settings.admin_levels,
            own_user: context.user().to_owned(),
        }
    }

    /// Whether the resource may touch Slurm at all.
    pub fn check_scope(&self, entry: &Entry) -> Result<(), String> {
        let namespace = entry.namespace();
        if !self.enabled {
            Err("Slurm accounting is off: set --accounting".into())
        } else if !self
            .namespaces
            .iter()
            .any(|allowed| WildMatch::new(allowed).matches(namespace))
        {
            Err(format!(
                "namespace {namespace} may not hold Accounts and Users: add it to --accounting-namespaces"
            ))
        } else if [ROOT, ASIDE].contains(&entry.key.as_str()) {
            Err(format!("{} is off limits", entry.key))
        } else {
            Ok(())
        }
    }

    /// Whether the resource may have what its spec asks for.
    pub fn check_spec(&self, entry: &Entry) -> Result<(), String> {
        let Spec::User(spec) = &entry.spec else { return Ok(()) };
        let is_plain = spec.admin_level == AdminLevel::None;
        if !is_plain && !self.admin_levels {
            Err(format!(
                "adminLevel {} needs --accounting-admin-levels",
                spec.admin_level.as_ref()
            ))
        } else if self.is_own_user(entry) && (is_plain || spec.deletion_policy == DeletionPolicy::Delete) {
            Err(format!(
                "the injector runs sacctmgr as {}, and would lock itself out: keep that user's adminLevel, and set \
                 deletionPolicy: Orphan",
                entry.name
            ))
        } else {
            Ok(())
        }
    }

    pub fn is_own_user(&self, entry: &Entry) -> bool {
        matches!(entry.spec, Spec::User(_)) && entry.key.eq_ignore_ascii_case(&self.own_user)
    }
}
