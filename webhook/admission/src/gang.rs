//! Tells of a gang that could never start, while the user who applies it is still looking.

use common::api::Owner;
use common::api::keys::Key;
use common::api::layout::Layout;
use common::api::request::Request;
use common::slurm::Node;
use common::text::count;
use serde_json::Value;

use super::{AdmissionInputs, AdmissionRequest, Denial};
use crate::podspec::json::{list, text};
use crate::podspec::keys::{Keys, complaint};
use crate::podspec::operators::{self, JOB_SET, LEADER_WORKER_SET};

const MOST_SIZED: u32 = 100_000;

/// The object that tells the size of the pod's gang, and whether the pod needs it for that.
pub fn owner_to_read(review: &AdmissionRequest) -> Option<(Owner, bool)> {
    let pod = match (review.kind.kind.as_str(), review.operation.as_str()) {
        ("Pod", "CREATE") => &review.object,
        ("Job", "CREATE") => &review.object["spec"]["template"],
        _ => return None,
    };
    let (owner, mut keys) = (operators::owner(pod)?, Keys::of_pod(pod));
    keys.inherit(Keys::of_metadata(&review.object["metadata"]));
    let is_gang = keys.get(Key::Gang).is_some();
    // Only a RayCluster tells whether its pods are a RayJob's.
    (is_gang || owner.plural == "rayclusters").then(|| (owner, is_gang && keys.get(Key::GangSize).is_none()))
}

/// How many nodes could hold as many pods like this one as share a node.
fn able_nodes(request: &Request, inputs: &AdmissionInputs<'_>) -> Option<usize> {
    let (info, gang) = (inputs.cluster?, request.gang.as_ref()?);
    let on_a_node = Layout::of_alike(request, request.pods_per_node().min(gang.size)).job_request(request);
    let able = info.nodes.values().filter(|node| node.could_serve(&on_a_node));
    Some(able.take(request.nodes() as usize).count())
}

/// For a gang whose members are all alike.
pub(crate) fn too_few_nodes(request: &Request, inputs: &AdmissionInputs<'_>) -> Option<String> {
    let able = able_nodes(request, inputs).filter(|able| *able < request.nodes() as usize)?;
    if able == 0 {
        let allowed = format!("fewer, since no node holds so many pods of {request}");
        return Some(complaint(
            Key::GangPodsPerNode,
            &request.pods_per_node().to_string(),
            &allowed,
        ));
    }
    Some(format!(
        "the gang has {} pods, and the nodes that could serve them hold {} each: use at most {}, or set {}",
        request.gang_size(),
        request.pods_per_node(),
        able * request.pods_per_node() as usize,
        Key::GangPodsPerNode.qualified()
    ))
}

/// For a gang whose members are all known. `member` is one of them.
pub(crate) fn too_large(layout: &Layout, member: &Request, inputs: &AdmissionInputs<'_>) -> Option<String> {
    let (info, name, needed) = (inputs.cluster?, &member.gang.as_ref()?.name, layout.nodes());
    // Sizing a node lists every member, so that waits until their number is known to be sane.
    let is_sane = needed as usize <= info.nodes.len() && layout.size() <= MOST_SIZED;
    let job = is_sane.then(|| layout.job_request(member));
    let can_serve = |node: &&Node| job.as_ref().is_none_or(|job| node.could_serve(job));
    let able = info.nodes.values().filter(can_serve).count();
    (able < needed as usize).then(|| {
        format!(
            "gang {name} has {} and needs {}, and Slurm has {able} that could serve it: use fewer or smaller pods, or \
             change {}",
            count(layout.size(), "pod"),
            count(needed, "node"),
            Key::GangPodsPerNode.qualified()
        )
    })
}

/// For a Job, a Deployment or a StatefulSet, whose pods ask for `request`. Other workloads may bring the rest of a gang.
pub(crate) fn check_workload(
    kind: &str,
    spec: &Value,
    request: &Request,
    inputs: &AdmissionInputs<'_>,
) -> Result<Option<String>, Denial> {
    let template = &spec["template"];
    let is_operators =
        operators::owner(template).is_some() || operators::key(template, LEADER_WORKER_SET, "name").is_some();
    let Some(gang) = request.gang.as_ref().filter(|_| !is_operators && kind != "DaemonSet") else {
        return Ok(None);
    };
    let amount = |field: &str| spec[field].as_u64();
    let (field, pods) = match (kind, amount("parallelism").unwrap_or(1)) {
        ("Job", at_once) if let Some(all) = amount("completions").filter(|all| *all < at_once) => ("completions", all),
        ("Job", at_once) => ("parallelism", at_once),
        _ => ("replicas", amount("replicas").unwrap_or(1)),
    };
    let (name, size) = (&gang.name, u64::from(gang.size));
    if let Some(why) = too_few_nodes(request, inputs).filter(|_| pods >= size) {
        return Err(Denial::Unservable(why));
    }
    let problems = [
        (1..size).contains(&pods).then(|| {
            format!("{field} is {pods}, so gang {name} of {size} will never be whole unless other workloads bring the rest: use {size}")
        }),
        (kind == "StatefulSet" && pods.min(size) > 1 && spec["podManagementPolicy"] != "Parallel").then(|| {
            format!("each pod is made only when the last is Ready, so gang {name} will never be whole: set podManagementPolicy to Parallel")
        }),
        (kind == "Deployment" && !can_roll(&spec["strategy"], pods, size)).then(|| {
            format!(
                "a rolling update would hang, since the new revision's gang {name} would never be whole: set \
                 strategy.type to Recreate, or strategy.rollingUpdate.maxSurge to 100% where Slurm has room for both"
            )
        }),
    ];
    Ok(problems
        .into_iter()
        .flatten()
        .reduce(|first, second| format!("{first}. Also, {second}")))
}

/// Whether the Deployment controller makes a whole new gang before any of its pods is Ready.
fn can_roll(strategy: &Value, replicas: u64, size: u64) -> bool {
    let hundredths = |field: &str| {
        let value = &strategy["rollingUpdate"][field];
        let percent = text(value).trim_end_matches('%').parse().unwrap_or(25);
        value
            .as_u64()
            .map_or(replicas.saturating_mul(percent), |pods| pods.saturating_mul(100))
    };
    let (surge, unavailable) = (hundredths("maxSurge").div_ceil(100), hundredths("maxUnavailable") / 100);
    strategy["type"] == "Recreate" || unavailable >= replicas || (surge + unavailable).max(1).min(replicas) >= size
}

/// For a LeaderWorkerSet or a JobSet that makes some of a gang's pods only once others have a node.
pub(crate) fn waits_for_itself(object: &Value) -> Option<String> {
    let (spec, group) = (&object["spec"], &object["spec"]["leaderWorkerTemplate"]);
    let is_gang = |template: &Value| Keys::of_pod(template).get(Key::Gang).is_some();
    let is_exclusive = |holder: &Value, prefix: &str| operators::key(holder, prefix, "exclusive-topology").is_some();
    let leader = Some(&group["leaderTemplate"]).filter(|it| !it.is_null());
    let leads_gang = group["size"].as_u64() > Some(1) && is_gang(leader.unwrap_or(&group["workerTemplate"]));
    let alpha = format!("alpha.{JOB_SET}");
    let mut jobs = list(&spec["replicatedJobs"]).iter().map(|job| &job["template"]);
    let has_exclusive_gang = jobs.any(|job| {
        let holder = [object, job].into_iter().find(|holder| is_exclusive(holder, &alpha));
        holder.is_some_and(|holder| operators::key(holder, &alpha, "node-selector").is_none())
            && job["spec"]["parallelism"].as_u64() > Some(1)
            && (is_gang(job) || is_gang(&job["spec"]["template"]))
    });
    let fix = match leads_gang {
        true if spec["startupPolicy"] == "LeaderReady" => "set startupPolicy to LeaderCreated".to_owned(),
        true if is_exclusive(object, LEADER_WORKER_SET) => {
            format!("remove the annotation {LEADER_WORKER_SET}exclusive-topology")
        }
        _ if has_exclusive_gang => format!("remove the annotation {alpha}exclusive-topology"),
        _ => return None,
    };
    Some(format!(
        "the other pods are made only once the first has a node, so the gang will never be whole: {fix}"
    ))
}
