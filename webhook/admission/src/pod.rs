//! Admits a pod: decides whether it is injected, and works out its request.

use std::collections::HashSet;

use common::api::is_served;
use common::api::keys::{Key, SLURM_BRIDGE, annotation};
use common::api::layout::Need;
use common::api::protocol::{POD_VOLUME, SHIM_CONTAINER, STATE_VOLUME, WAIT_CONTAINER};
use common::api::request::Request;
use common::k8s::claims::Known;
use common::text::one_line;
use serde_json::Value;

use super::inject::containers::Earlier;
use super::inject::environment::Environment;
use super::inject::{self, grace, memory, undo};
use super::policy::{self, MatchedRules, guard};
use super::{AdmissionInputs, AdmissionRequest, Denial, NamespaceLimits, check, gang, job_memory, kueue, other_gpus};
use crate::podspec::json::{self, list, text};
use crate::podspec::keys::Keys;
use crate::podspec::operators::Teller;
use crate::podspec::roles::Role;
use crate::podspec::{claims, is_mirror, operators, request};

/// Each gets some thirty variables, so without a limit a small pod could make a huge patch.
const MOST_CONTAINERS: usize = 200;

/// Returns its request, if it is injected.
pub(crate) fn admit(
    pod: &mut Value,
    review: &AdmissionRequest,
    limits: &NamespaceLimits,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<Option<Request>, Denial> {
    let earlier = Earlier::of(pod);
    // `kubectl debug --copy-to` drops the labels, and the copy must not run outside Slurm.
    let had_shim = undo::undo(pod);
    let matched = policy::pod(pod, review, inputs, warnings)?;
    let (keys, by_default) = (
        Keys::of_pod(pod),
        had_shim || is_targeted(pod, &review.namespace, inputs),
    );
    let tell = |size| operators::tell(pod, &review.owner, size);
    let subject = Subject {
        pod,
        tell: &tell,
        keys: &keys,
        claims: &review.claims,
        by_default,
    };
    let Some(mut request) = request_of(subject, &matched, inputs, warnings)? else {
        return other_gpus::admit_uninjected(pod, review, inputs, warnings).map(|()| None);
    };
    other_gpus::check_injected(pod, &review.claims, inputs.settings)?;
    inject::claims::name(&mut request, &review.uid);
    request.ends_with = operators::ends_with(pod, &review.owner);
    warnings.extend(kueue::warnings("Pod", pod, pod, &request));
    limits.check(pod, &request, inputs.settings)?;
    // An operator shows no warning, and its gangs are seldom all alike.
    let too_large = gang::too_few_nodes(&request, inputs).filter(|_| request.membership.group.is_none());
    warnings.extend(too_large.map(|why| format!("if all of the gang's pods are like this one, {why}")));
    guard::add_toleration(pod, inputs.settings);
    let sets_ntasks = matched
        .keys(pod, &keys, inputs.settings, &mut Vec::new())
        .get(Key::Ntasks)
        .is_some();
    memory::enforce(pod, &mut request, inputs, warnings);
    request.membership.kept_place = place_for_launcher(pod, &request, review, &matched, inputs);
    inject::inject(pod, &request, sets_ntasks, &earlier, &limits.range, inputs, warnings);
    Ok(Some(request))
}

/// The request of a new pod that Slurm should judge first, since its creator would not notice that it has failed.
pub fn request_to_test(
    limits: &NamespaceLimits,
    review: &AdmissionRequest,
    inputs: &AdmissionInputs<'_>,
) -> Option<Request> {
    let is_notebook = (review.kind.kind.as_str(), review.operation.as_str()) == ("Pod", "CREATE")
        && review.object["metadata"]["labels"]["component"] == "singleuser-server"
        && is_served(&review.namespace, inputs.own_namespace);
    let mut pod = is_notebook.then(|| review.object.clone())?;
    admit(&mut pod, review, limits, inputs, &mut Vec::new()).ok()?
}

/// The workers would otherwise hold their GPUs while the launcher waits in the queue for more.
fn place_for_launcher(
    pod: &Value,
    request: &Request,
    review: &AdmissionRequest,
    matched: &MatchedRules<'_>,
    inputs: &AdmissionInputs<'_>,
) -> Option<Need> {
    request.membership.group.as_ref()?;
    let roles = operators::with_late_launcher(pod, &review.owner)?;
    let [own, launcher] =
        roles.map(|role| request_of_role(&role, request.gang_size(), matched, inputs, &mut Vec::new()));
    let (own, launcher) = (own.ok()??, launcher.ok()??);
    let need = Need::of(&launcher).grown_like(&own, request);
    request.can_share_job_with(&launcher).then_some(need)
}

/// The request of the pods that an operator will make from a template, in a gang of `pods` if they are in one.
pub(crate) fn request_of_role(
    role: &Role<'_>,
    pods: u32,
    matched: &MatchedRules<'_>,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<Option<Request>, Denial> {
    let tell = |size| operators::tell_role(role, pods, size);
    let subject = Subject {
        pod: role.template,
        tell: &tell,
        keys: &role.keys,
        claims: &Known::default(),
        by_default: is_targeted(role.template, matched.namespace, inputs),
    };
    request_of(subject, matched, inputs, warnings)
}

pub(crate) fn is_targeted(pod: &Value, namespace: &str, inputs: &AdmissionInputs<'_>) -> bool {
    let is_katib_suggestion = ["experiment", "suggestion"]
        .iter()
        .all(|label| !pod["metadata"]["labels"][label].is_null());
    inputs.settings.target_namespaces.matches(namespace) && !is_katib_suggestion
}

/// A pod or a template, with what is known of it.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub pod: &'a Value,
    pub tell: Teller<'a>,
    pub keys: &'a Keys,
    pub claims: &'a Known,
    /// Whether it is injected unless it opts out.
    pub by_default: bool,
}

/// Its request, if it is to be injected.
pub(crate) fn request_of(
    Subject {
        pod,
        tell,
        keys,
        claims,
        by_default,
    }: Subject<'_>,
    matched: &MatchedRules<'_>,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<Option<Request>, Denial> {
    if is_mirror(pod) {
        return Ok(None);
    }
    let switch = matched.switch(keys.switch(), warnings);
    let leave_alone = || {
        matched.check_spec(pod, &Value::Null, inputs.settings)?;
        guard::check_uninjected(pod, matched.namespace, inputs).map(|()| None)
    };
    if switch == Some(false) {
        return leave_alone();
    }
    warnings.extend_from_slice(&keys.warnings);
    if switch.is_none() && !by_default && keys.problems.is_empty() {
        if !keys.is_empty() {
            let key = Key::Injection.qualified();
            warnings.push(format!("our keys do nothing here without {key}: enabled"));
        }
        return leave_alone();
    }
    let unserved = claims::without_served(pod, claims);
    matched.check_spec(&unserved, &Value::Null, inputs.settings)?;
    check_containers(pod)?;
    let keys = matched.keys(pod, keys, inputs.settings, warnings);
    let claimed = claims::read(pod, claims, inputs.settings).map_err(Denial::Invalid)?;
    let mut request = request::build(pod, tell, &keys, claimed, inputs.settings, warnings).map_err(Denial::Invalid)?;
    matched.check_request(&request, &keys)?;
    matched.record_in(&mut request)?;
    request.grace = grace::to_be_capped(pod, inputs);
    guard::check_injected(&unserved, &Value::Null, matched.namespace, inputs.settings)?;
    let bound_to = text(&pod["spec"]["nodeName"]);
    check::against_slurm(&mut request, bound_to, inputs)?;
    inject::claims::settle(pod, &mut request, inputs, warnings)?;
    warnings.extend(job_memory::cover_limits(pod, &keys, &mut request, inputs));
    warnings.extend(other_scheduler(pod));
    warnings.extend(check::too_long(&request, inputs));
    warnings.extend(check::too_many_shards(&request, inputs));
    warnings.extend(check::signal_without_agent(pod, &request, inputs));
    warnings.extend(grace::warning(pod, &request, inputs));
    match &request.node {
        Some(node) if !bound_to.is_empty() && node != bound_to => Err(Denial::Invalid(format!(
            "{} is {node:?} and nodeName is {bound_to:?}: use one",
            Key::Node.qualified()
        ))),
        _ => Ok(Some(request)),
    }
}

fn check_containers(pod: &Value) -> Result<(), Denial> {
    let count = json::containers(pod).count();
    if count > MOST_CONTAINERS {
        let problem = format!("the pod has {count} containers, and the limit is {MOST_CONTAINERS}: split the pod");
        return Err(Denial::Invalid(problem));
    }
    json::containers(pod).try_for_each(|container| keeps_off_the_shim(container).and(keeps_the_shim_running(container)))
}

/// The shim cannot tell that restart from the pod's end, and would release the job.
fn keeps_the_shim_running(container: &Value) -> Result<(), Denial> {
    if list(&container["restartPolicyRules"])
        .iter()
        .all(|rule| rule["action"] != "RestartAllContainers")
    {
        return Ok(());
    }
    Err(Denial::Invalid(format!(
        "container {} has a RestartAllContainers rule, which would stop {SHIM_CONTAINER} and so end the pod's Slurm \
         job: use the action Restart, or let a Job replace the pod",
        one_line(text(&container["name"]))
    )))
}

fn other_scheduler(pod: &Value) -> Option<String> {
    (pod["spec"]["schedulerName"] == SLURM_BRIDGE).then(|| {
        format!(
            "schedulerName {SLURM_BRIDGE} is slurm-bridge's way to Slurm, not ours: take it out, \
             or the pod gets two jobs or no node"
        )
    })
}

/// With the shim's emptyDir, a container could open the gate itself.
fn keeps_off_the_shim(container: &Value) -> Result<(), Denial> {
    let name = text(&container["name"]);
    let mounts = list(&container["volumeMounts"])
        .iter()
        .map(|mount| text(&mount["name"]));
    let mut used = mounts.chain([name, text(&container["targetContainerName"])]);
    match used.find(|used| [POD_VOLUME, STATE_VOLUME, SHIM_CONTAINER, WAIT_CONTAINER].contains(used)) {
        Some(ours) => Err(Denial::Invalid(format!(
            "container {name} uses {ours}, which is the shim's: use another name"
        ))),
        None => Ok(()),
    }
}

/// Ephemeral containers that join an injected pod see no GPU.
pub(crate) fn admit_ephemeral_containers(
    pod: &mut Value,
    old: &Value,
    inputs: &AdmissionInputs<'_>,
) -> Result<(), Denial> {
    let warnings = &mut Vec::new();
    let mut environment = Environment {
        request: None,
        sets_ntasks: false,
        settings: inputs.settings,

        warnings,
    };
    let is_injected = old["metadata"]["labels"][annotation::STATUS] == annotation::INJECTED;
    let before: HashSet<_> = list(&old["spec"]["ephemeralContainers"])
        .iter()
        .map(|known| &known["name"])
        .collect();
    for container in json::items_mut(pod, &["spec", "ephemeralContainers"]) {
        if is_injected && !before.contains(&container["name"]) {
            keeps_off_the_shim(container)?;
            environment.give_to(container);
        }
    }
    Ok(())
}
