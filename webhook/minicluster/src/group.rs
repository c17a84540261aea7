//! The two API groups that have MiniClusters.

use kube::api::{ApiResource, GroupVersionKind};
use kube::core::Object;
use serde_json::Value;

use super::operator;
use super::spec::MiniCluster;
use super::status::Status;

/// As the API server has it.
pub type Stored = Object<Value, Status>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Group {
    Ours,
    FluxOperator,
}

impl Group {
    pub fn of<Spec: Clone>(cluster: &Object<Spec, Status>) -> Self {
        match &cluster.types {
            Some(types) if types.api_version.starts_with(operator::GROUP) => Self::FluxOperator,
            _ => Self::Ours,
        }
    }

    pub fn resource(self) -> ApiResource {
        let (group, version) = match self {
            Self::Ours => ("k8s-slurm-injector.io", "v1alpha1"),
            Self::FluxOperator => (operator::GROUP, operator::VERSION),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "MiniCluster"))
    }

    pub fn other(self) -> Self {
        match self {
            Self::Ours => Self::FluxOperator,
            Self::FluxOperator => Self::Ours,
        }
    }
}

/// In our own meanings, with what the user should know of that.
pub fn read(stored: &Stored) -> serde_json::Result<(MiniCluster, Vec<String>)> {
    let (spec, warnings) = match Group::of(stored) {
        Group::Ours => (serde_json::from_value(stored.spec.clone())?, Vec::new()),
        Group::FluxOperator => {
            operator::translate(stored.spec.clone(), stored.metadata.name.as_deref().unwrap_or_default())?
        }
    };
    let cluster = MiniCluster {
        types: stored.types.clone(),
        metadata: stored.metadata.clone(),
        spec,
        status: stored.status.clone(),
    };
    Ok((cluster, warnings))
}
