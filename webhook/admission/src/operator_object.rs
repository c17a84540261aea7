//! JobSets, LeaderWorkerSets, and Ray's and Kubeflow's objects. Their own keys are handed down, and their templates
//! are checked while the user is still looking.

use std::collections::BTreeMap;

use common::api::keys::Key;
use common::api::layout::Layout;
use common::api::request::Request;
use serde_json::Value;

use crate::podspec::keys::Keys;
use crate::podspec::roles::{self, Role};
use crate::podspec::scheduling::without_scheduling;
use crate::{AdmissionInputs, AdmissionRequest, Denial, gang, inheritance, kueue, pod, policy, train_job};

pub(crate) const KINDS: [&str; 9] = [
    "JobSet",
    "LeaderWorkerSet",
    "MPIJob",
    "PyTorchJob",
    "RayCluster",
    "RayJob",
    "RayService",
    "TFJob",
    "TrainJob",
];
/// Their templates cannot change, or a pod that they make anew must ask for the same as the rest.
const KINDS_WITH_FIXED_KEYS: [&str; 5] = ["JobSet", "MPIJob", "PyTorchJob", "TFJob", "TrainJob"];
/// Each takes a copy of the keys, so without a limit a small object could make a huge patch.
const MOST_TEMPLATES: usize = 200;

pub(crate) fn admit(
    object: &mut Value,
    review: &AdmissionRequest,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<(), Denial> {
    if !object["metadata"]["deletionTimestamp"].is_null() {
        return Ok(());
    }
    hand_down(object, review, inputs, warnings)?;
    let (roles, old) = (roles::of(object), roles::of(&review.old_object));
    let checked = check(
        object,
        &roles[..roles.len().min(MOST_TEMPLATES)],
        review,
        inputs,
        warnings,
    );
    warnings.extend(gang::waits_for_itself(object));
    // Scaling, suspending and resuming must work whatever has become of Slurm.
    let is_new = review.old_object.is_null() || !roles.iter().map(essence).eq(old.iter().map(essence));
    match checked {
        Err(denial @ (Denial::Invalid(_) | Denial::Unservable(_))) if is_new => return Err(denial),
        // The pods' user is the operator, whose rules may be others than those of whoever applies the object.
        Err(denial) => warnings.push(denial.to_string()),
        Ok(()) => {}
    }
    Ok(())
}

/// What decides a role's request. An operator writes the rest of a template back in a form of its own.
fn essence(role: &Role<'_>) -> (Values, Value) {
    (values(&role.keys), without_scheduling(role.template)["spec"].take())
}

type Values = Vec<Option<String>>;

fn values(keys: &Keys) -> Values {
    Key::ALL.iter().map(|key| keys.get(*key).map(str::to_owned)).collect()
}

fn keys_of_templates(object: &Value) -> Vec<Keys> {
    let heirs = roles::of(object).into_iter().take(MOST_TEMPLATES);
    Vec::from_iter(heirs.filter_map(|role| object.pointer(&role.heir).map(Keys::of_pod)))
}

fn hand_down(
    object: &mut Value,
    review: &AdmissionRequest,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<(), Denial> {
    let (kind, old) = (review.kind.kind.as_str(), &review.old_object);
    let mut outer = Keys::of_metadata(&object["metadata"]);
    warnings.append(&mut outer.warnings);
    let is_changed = !old.is_null() && values(&outer) != values(&Keys::of_metadata(&old["metadata"]));
    let is_fixed = KINDS_WITH_FIXED_KEYS.contains(&kind) && !old.is_null();
    if is_changed && is_fixed {
        warnings.push(format!(
            "the {kind}'s pods keep the keys that it was made with: to change them, create it anew"
        ));
    }
    if is_changed && kind == "RayCluster" {
        warnings.push(
            "the RayCluster's pods keep their old keys, and new pods cannot join their gang: delete them all".into(),
        );
    }
    if kind == "TrainJob" {
        return train_job::hand_down(outer, object, old, inputs.settings);
    }
    let heirs = Vec::from_iter(roles::of(object).into_iter().map(|role| role.heir));
    if heirs.len() > MOST_TEMPLATES && !outer.is_empty() {
        return Err(Denial::Invalid(format!(
            "the {kind} has {} pod templates, and keys pass to at most {MOST_TEMPLATES}: put them in the templates",
            heirs.len()
        )));
    }
    // An object from before keys were handed down has no copies. It stays as it runs until a key changes anywhere.
    let (written, stored) = (keys_of_templates(object), keys_of_templates(old));
    if !old.is_null() && !is_changed && written.iter().map(values).eq(stored.iter().map(values)) {
        return Ok(());
    }
    for pointer in heirs.iter().take(MOST_TEMPLATES) {
        let keys = match is_fixed {
            true => old.pointer(pointer).map(Keys::inherited_by).unwrap_or_default(),
            false => outer.clone(),
        };
        if let Some(heir) = object.pointer_mut(pointer).filter(|heir| heir.is_object()) {
            inheritance::hand_down(keys, heir);
        }
    }
    warnings.extend(taken_back(kind, &written, &keys_of_templates(object)));
    Ok(())
}

/// A key that moves from the object to a template's annotations looks just like its copy, and goes with it.
fn taken_back(kind: &str, written: &[Keys], admitted: &[Keys]) -> Option<String> {
    let is_lost = |key: Key| {
        let mut templates = written.iter().zip(admitted);
        templates.any(|(written, admitted)| written.get(key).is_some() && admitted.get(key).is_none())
    };
    let lost = Vec::from_iter(Key::ALL.iter().filter(|key| is_lost(**key)).map(|key| key.qualified()));
    (!lost.is_empty()).then(|| {
        format!(
            "the templates lose {}, which they had from the {kind}: if you moved that to a template, apply it again",
            lost.join(", ")
        )
    })
}

fn check(
    object: &Value,
    roles: &[Role<'_>],
    review: &AdmissionRequest,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<(), Denial> {
    let (kind, mut gangs) = (review.kind.kind.as_str(), BTreeMap::<_, Vec<_>>::new());
    let mut is_injected = false;
    for role in roles {
        let matched = policy::template(role.template, review, inputs);
        let size = match kind {
            // Its pods are told the size of their group.
            "LeaderWorkerSet" => roles::count(roles.iter()),
            _ => roles::count(roles.iter().filter(|other| role.is_with(other))),
        };
        let Some(request) = pod::request_of_role(role, size, &matched, inputs, warnings)? else {
            continue;
        };
        is_injected = true;
        warnings.extend(kueue::warnings(kind, object, role.template, &request));
        if let Some(gang) = request.gang.clone().filter(|_| role.pods > 0) {
            let members = gangs.entry((gang.name, &role.stage)).or_default();
            // A size above a group's counts the pods of several groups.
            let groups = match kind == "LeaderWorkerSet" && gang.size > size {
                true => object["spec"]["replicas"].as_u64().unwrap_or(1),
                false => 1,
            };
            let pods = u64::from(role.pods).saturating_mul(groups);
            members.push((pods.try_into().unwrap_or(u32::MAX), request));
        }
    }
    warnings.extend(outlives_its_work(kind, &object["spec"]).filter(|_| is_injected && review.old_object.is_null()));
    gangs.values().try_for_each(|members| {
        warnings.extend(check_gang(members, inputs)?);
        Ok(())
    })
}

/// Each request stands for so many pods.
fn check_gang(members: &[(u32, Request)], inputs: &AdmissionInputs<'_>) -> Result<Option<String>, Denial> {
    let early = members.iter().filter(|(_, it)| !it.membership.comes_late);
    let Some((_, first)) = early.clone().next() else {
        return Ok(None);
    };
    let name = first.gang.as_ref().map_or("", |gang| &gang.name);
    if let Some((_, other)) = early.clone().find(|(_, other)| !first.can_share_job_with(other)) {
        return Ok(Some(format!(
            "gang {name} will never start, since some of its pods ask for {first}, and others for {other}: let them \
             differ only in their amounts of CPUs, memory and devices"
        )));
    }
    let sharing = members.iter().filter(|(_, it)| first.can_share_job_with(it));
    let layout = Layout::of_runs(sharing.map(|(pods, request)| (*pods, request)));
    let (pods, size) = (layout.size(), first.gang_size());
    if pods < size && early.count() == members.len() {
        return Ok(Some(format!(
            "only {pods} of the pods that are made together are in gang {name} of {size}, so it will never be whole \
             unless other workloads bring the rest: set {} to {pods}",
            Key::GangSize.qualified()
        )));
    }
    // More pods than the size make several gangs.
    let why = gang::too_large(&layout, first, inputs).filter(|_| pods <= size);
    why.map_or(Ok(None), |why| Err(Denial::Unservable(why)))
}

/// Its workers never exit by themselves.
fn outlives_its_work(kind: &str, spec: &Value) -> Option<String> {
    let fix = match kind {
        "MPIJob"
            if spec["runPolicy"]["cleanPodPolicy"]
                .as_str()
                .is_none_or(|it| it == "None") =>
        {
            "set runPolicy.cleanPodPolicy to Running"
        }
        "RayJob" if spec["shutdownAfterJobFinishes"] != true && spec["deletionStrategy"].is_null() => {
            "set shutdownAfterJobFinishes to true"
        }
        _ => return None,
    };
    Some(format!(
        "the {kind}'s pods stay when it is done, and hold their Slurm job: {fix}"
    ))
}
