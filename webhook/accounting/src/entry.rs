//! An Account or a User, in one shape.

use std::collections::BTreeSet;

use kube::api::{ApiResource, ObjectMeta};

use super::resources::{Account, AccountSpec, DeletionPolicy, Status, User, UserSpec};

pub const ADOPT: &str = "k8s-slurm-injector/adopt";
pub const FINALIZER: &str = "k8s-slurm-injector.io/accounting";
/// Manifests written for slurm-operator give this as `controllerRef.name`. There it names an object, not a cluster.
const USUAL_CONTROLLER: &str = "slurm";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Account,
    User,
}

#[derive(Debug, Clone)]
pub enum Spec {
    Account(Box<AccountSpec>),
    User(UserSpec),
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
    /// The name in Slurm, as the spec spells it.
    pub name: String,
    /// That name as Slurm compares it.
    pub key: String,
}

impl From<Account> for Entry {
    fn from(Account { metadata, spec, status }: Account) -> Self {
        Self::new(
            metadata,
            spec.account_name.clone(),
            Spec::Account(Box::new(spec)),
            status,
        )
    }
}

impl From<User> for Entry {
    fn from(User { metadata, spec, status }: User) -> Self {
        Self::new(metadata, spec.user_name.clone(), Spec::User(spec), status)
    }
}

impl Kind {
    pub fn resource(self) -> ApiResource {
        match self {
            Self::Account => ApiResource::erase::<Account>(&()),
            Self::User => ApiResource::erase::<User>(&()),
        }
    }
}

impl Entry {
    fn new(metadata: ObjectMeta, name: Option<String>, spec: Spec, status: Option<Status>) -> Self {
        let name = name.or_else(|| metadata.name.clone()).unwrap_or_default();
        Self {
            key: name.to_ascii_lowercase(),
            name,
            metadata,
            spec,
            status: status.unwrap_or_default(),
        }
    }

    pub fn kind(&self) -> Kind {
        match self.spec {
            Spec::Account(_) => Kind::Account,
            Spec::User(_) => Kind::User,
        }
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn object_name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn deletion_policy(&self) -> DeletionPolicy {
        match &self.spec {
            Spec::Account(spec) => spec.deletion_policy,
            Spec::User(spec) => spec.deletion_policy,
        }
    }

    /// The cluster that holds the record, or else the one that the spec names. Nothing means the login host's.
    pub fn cluster(&self, clusters: &BTreeSet<String>) -> Option<&str> {
        let named = match &self.spec {
            Spec::Account(spec) => &spec.controller_ref,
            Spec::User(spec) => &spec.controller_ref,
        };
        let named = named.as_ref().map(|cluster| cluster.name.as_str());
        let named = named.filter(|name| *name != USUAL_CONTROLLER || clusters.contains(*name));
        self.status.cluster.as_deref().or(named)
    }

    pub fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn has_finalizer(&self) -> bool {
        self.metadata
            .finalizers
            .iter()
            .flatten()
            .any(|finalizer| finalizer == FINALIZER)
    }

    pub fn asks_to_adopt(&self) -> bool {
        self.metadata
            .annotations
            .as_ref()
            .and_then(|all| all.get(ADOPT))
            .is_some_and(|value| value == "true")
    }
}

impl std::fmt::Display for Entry {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (kind, namespace) = (self.kind(), self.namespace());
        write!(formatter, "{kind:?} {namespace}/{}", self.object_name())
    }
}
