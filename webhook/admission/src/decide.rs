//! Sends each kind of request to the code that judges it.

use common::api::is_served;

use crate::podspec::keys;
use crate::{
    AdmissionInputs, AdmissionRequest, Decision, NamespaceLimits, diff, edit, operator_object, pod, policy, reapply,
    success, workload,
};

pub fn decide(limits: &NamespaceLimits, review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Decision {
    let (mut edited, mut warnings) = (review.object.clone(), Vec::new());
    let result = match (
        review.kind.kind.as_str(),
        review.operation.as_str(),
        review.sub_resource.as_str(),
    ) {
        _ if !is_served(&review.namespace, inputs.own_namespace) => Ok(()),
        ("Pod", "CREATE", "") => pod::admit(&mut edited, review, limits, inputs, &mut warnings).map(drop),
        ("Pod", "UPDATE", "ephemeralcontainers") => policy::change(review, inputs)
            .and_then(|()| pod::admit_ephemeral_containers(&mut edited, &review.old_object, inputs)),
        ("Pod", "UPDATE", "") => {
            reapply::keep_our_edits(&mut edited, review, inputs);
            policy::change(review, inputs).and_then(|()| edit::admit(&mut edited, review, inputs, &mut warnings))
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
        (kind, "CREATE" | "UPDATE", "") if operator_object::KINDS.contains(&kind) => {
            operator_object::admit(&mut edited, review, inputs, &mut warnings)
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
