//! Refuses at apply what the CRDs' own rules cannot, and warns.

use std::time::Duration;

use admission::{AdmissionRequest, Denial};
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use serde::Deserialize;

use super::checks;
use super::group::{self, Group, Stored};
use super::layout::Layout;
use crate::context::Context;

const LOOK_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the warnings. It has nothing to say of other kinds.
pub async fn review(context: &Context, review: &AdmissionRequest) -> Result<Vec<String>, Denial> {
    let is_new = review.kind.kind == "MiniCluster" && review.operation == "CREATE";
    let Some(mut stored) = is_new.then(|| Stored::deserialize(&review.object).ok()).flatten() else {
        return Ok(Vec::new());
    };
    stored.status = None;
    let (group, name) = (Group::of(&stored), stored.name_any());
    if context.flux_operator_api && is_in_use(context, group.other(), &review.namespace, &name).await {
        let other = group.other().resource().group;
        return Err(Denial::Invalid(format!(
            "a MiniCluster of {other} is named {name} too, and both would make a Job of that name: use another"
        )));
    }
    if group == Group::FluxOperator && !context.flux_operator_api {
        return Err(Denial::Invalid(
            "nothing runs this group's MiniClusters: have an administrator set --flux-operator-api".into(),
        ));
    }
    // The schema is checked after us, and names the field of what cannot be read.
    let Ok((cluster, mut warnings)) = group::read(&stored) else {
        return Ok(Vec::new());
    };
    let layout = Layout::of(&cluster);
    let problems = checks::problems(&layout);
    warnings.extend(super::warnings::warnings(&layout));
    if problems.is_empty() {
        Ok(warnings)
    } else {
        Err(Denial::Invalid(problems.join("; ")))
    }
}

/// If that cannot be learnt, the later one waits for the name.
async fn is_in_use(context: &Context, group: Group, namespace: &str, name: &str) -> bool {
    let api = Api::<DynamicObject>::namespaced_with(context.client.clone(), namespace, &group.resource());
    common::units::is_name(name)
        && matches!(
            tokio::time::timeout(LOOK_TIMEOUT, api.get_metadata(name)).await,
            Ok(Ok(_))
        )
}
