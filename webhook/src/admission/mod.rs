//! From an object to a patch or a refusal. It does no I/O, and answers from what the replica has cached.
//!
//! It edits a copy of the object until that is as wanted, and the patch is the difference.

mod check;
mod diff;
mod gang;
mod inject;
mod namespace_limits;
mod other_gpus;
mod pod;
pub mod policy;
mod reapply;
mod review;
mod success;
mod workload;

use common::api::is_served;
use common::k8s::Node;
use common::slurm::ClusterInfo;
pub use diff::Patch;
pub(crate) use gang::owner_to_read;
pub use namespace_limits::NamespaceLimits;
pub use policy::creator::STAMP;
pub use review::{AdmissionRequest, Review};

use crate::config::Settings;
use crate::k8s::Items;
use crate::metrics::Outcome;
use crate::podspec::keys;
use crate::rules::Rules;

/// All that admission knows beyond the object.
#[derive(Debug, Clone, Copy)]
pub struct AdmissionInputs<'a> {
    pub settings: &'a Settings,
    pub own_namespace: &'a str,
    /// The certificate by which shims know us.
    pub authority: &'a str,
    /// Absent when it is stale. Requests are then admitted unchecked, and Slurm judges them.
    pub picture: Option<&'a ClusterInfo>,
    pub kill_wait_seconds: Option<i64>,
    pub nodes: &'a Items<Node>,
    pub rules: &'a Rules,
}

/// Why an object is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    /// The object is wrong wherever it runs.
    #[error("{0}")]
    Invalid(String),
    /// Slurm, as we last saw it, cannot serve the request.
    #[error("{0}")]
    Unservable(String),
    /// A PodRule or the guard does not allow it.
    #[error("{0}")]
    Forbidden(String),
}

#[derive(Debug)]
pub struct Decision {
    pub result: Result<Patch, Denial>,
    pub warnings: Vec<String>,
}

impl Decision {
    pub(crate) fn kind(&self) -> Outcome {
        match &self.result {
            Ok(patch) if patch.is_empty() => Outcome::Unchanged,
            Ok(_) => Outcome::Patched,
            Err(Denial::Invalid(_)) => Outcome::Invalid,
            Err(Denial::Unservable(_)) => Outcome::Unservable,
            Err(Denial::Forbidden(_)) => Outcome::Forbidden,
        }
    }
}

/// For a namespace with no LimitRange and no ResourceQuota.
pub fn decide(review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Decision {
    decide_within(&NamespaceLimits::default(), review, inputs)
}

pub fn decide_within(limits: &NamespaceLimits, review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Decision {
    let (mut edited, mut warnings) = (review.object.clone(), Vec::new());
    let result = match (
        review.kind.kind.as_str(),
        review.operation.as_str(),
        review.sub_resource.as_str(),
    ) {
        _ if !is_served(&review.namespace, inputs.own_namespace) => Ok(()),
        ("Pod", "CREATE", "") => pod::admit(&mut edited, review, limits, inputs, &mut warnings),
        ("Pod", "UPDATE", "ephemeralcontainers") => policy::change(review, inputs)
            .and_then(|()| pod::admit_ephemeral_containers(&mut edited, &review.old_object, inputs)),
        ("Pod", "UPDATE", "") => {
            reapply::keep_our_edits(&mut edited, review, inputs);
            policy::change(review, inputs)
        }
        ("Pod", "UPDATE", "status") => {
            success::correct(&mut edited, &review.old_object);
            policy::change(review, inputs)
        }
        ("Pod", "UPDATE", _) | ("Binding", "CREATE", _) => policy::change(review, inputs),
        ("PodRule", "CREATE" | "UPDATE", "") => {
            warnings.extend(policy::shared_logins(&review.object, inputs));
            policy::rule(review, inputs)
        }
        ("MiniCluster", "CREATE" | "UPDATE", "") => {
            policy::minicluster(&mut edited, review, inputs);
            Ok(())
        }
        ("LeaderWorkerSet" | "JobSet", ..) => {
            warnings.extend(gang::waits_for_itself(&review.object));
            Ok(())
        }
        ("Namespace", ..) => {
            warnings.extend(keys::on_a_namespace(&review.object["metadata"]));
            Ok(())
        }
        (_, "CREATE" | "UPDATE", "") => workload::admit(&mut edited, review, inputs, &mut warnings),
        _ => Ok(()),
    };
    Decision {
        result: result.map(|()| diff::patch(&review.object, edited)),
        warnings,
    }
}
