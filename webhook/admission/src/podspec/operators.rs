//! What a pod that an operator made, and the object that it was made for, tell of its gang.

use common::api::Owner;
use common::api::keys::{Key, PREFIX};
use common::api::request::Membership;
use serde_json::Value;

use super::json::{containers, list, text};
use super::keys::Keys;
use super::roles::{self, LAUNCHER, Role};

pub(crate) const JOB_SET: &str = "jobset.sigs.k8s.io/";
pub(crate) const LEADER_WORKER_SET: &str = "leaderworkerset.sigs.k8s.io/";
const KUBEFLOW: &str = "training.kubeflow.org/";
const RAY: &str = "ray.io/";

#[derive(Debug, Default)]
pub(crate) struct Told {
    pub size: Option<u32>,
    pub membership: Membership,
}

/// Tells of a pod's gang, given the size that the pod's own key says.
pub(crate) type Teller<'a> = &'a dyn Fn(Option<u32>) -> Told;

/// Operators write some of their keys as labels, some as annotations and some as both.
pub(crate) fn key<'a>(pod: &'a Value, prefix: &str, name: &str) -> Option<&'a str> {
    let (metadata, name) = (&pod["metadata"], [prefix, name].concat());
    metadata["labels"][&name]
        .as_str()
        .or(metadata["annotations"][&name].as_str())
}

pub(crate) fn number(pod: &Value, prefix: &str, name: &str) -> Option<u32> {
    key(pod, prefix, name)?.parse().ok()
}

/// A TrainJob's pods are a JobSet's, and a RayJob's or a RayService's are a RayCluster's.
pub(crate) fn owner(pod: &Value) -> Option<Owner> {
    let kubeflow = || {
        let kind = text(&pod["metadata"]["ownerReferences"][0]["kind"]);
        let (api_version, plural) = match (key(pod, KUBEFLOW, "operator-name").unwrap_or_default(), kind) {
            ("mpijob-controller", _) => ("kubeflow.org/v1", "mpijobs"),
            ("mpi-operator", _) | (_, "MPIJob") => ("kubeflow.org/v2beta1", "mpijobs"),
            ("pytorchjob-controller", _) | (_, "PyTorchJob") => ("kubeflow.org/v1", "pytorchjobs"),
            ("tfjob-controller", _) | (_, "TFJob") => ("kubeflow.org/v1", "tfjobs"),
            _ => return None,
        };
        Some((api_version, plural, key(pod, KUBEFLOW, "job-name")?))
    };
    let (api_version, plural, name) = key(pod, JOB_SET, "jobset-name")
        .map(|name| ("jobset.x-k8s.io/v1alpha2", "jobsets", name))
        .or_else(|| Some(("ray.io/v1", "rayclusters", key(pod, RAY, "cluster")?)))
        .or_else(kubeflow)?;
    Owner::new(api_version, plural, name)
}

/// The object whose status tells how the pod's work ended. `object` is the pod's [`owner`], or null.
pub(crate) fn ends_with(pod: &Value, object: &Value) -> Option<Owner> {
    let owner = owner(pod)?;
    if owner.plural != "rayclusters" {
        return Some(owner);
    }
    let mut owners = list(&object["metadata"]["ownerReferences"]).iter();
    let job = owners.find(|owner| owner["kind"] == "RayJob")?;
    Owner::new("ray.io/v1", "rayjobs", text(&job["name"]))
}

/// KubeRay's Job that cleans up after a cluster is a copy of the head, our keys and all.
pub(crate) fn is_outside_its_gang(pod: &Value) -> bool {
    key(pod, RAY, "node-type") == Some("redis-cleanup")
}

/// Whether the pod's `gang-size` is the one that we took from its Indexed Job.
fn is_sized_by_job(pod: &Value) -> bool {
    let (recorded, keys) = (Keys::inherited_by(pod), Keys::of_metadata(&pod["metadata"]));
    recorded.get(Key::GangSize).is_some()
        && keys.get(Key::GangSize) == recorded.get(Key::GangSize)
        && job_of(pod).is_some()
}

fn job_of(pod: &Value) -> Option<Owner> {
    Owner::new("batch/v1", "jobs", key(pod, "batch.kubernetes.io/", "job-name")?)
}

/// The object that can change the size of the pod's gang.
pub fn sizing_owner(pod: &Value) -> Option<Owner> {
    owner(pod).or_else(|| job_of(pod))
}

/// How many pods the [`sizing_owner`] now wants in the pod's gang, without a launcher that comes late.
pub fn size_of_gang(pod: &Value, object: &Value) -> Option<u32> {
    if owner(pod).is_some() {
        return tell(pod, object, None).size.filter(|_| !object.is_null());
    }
    // The pods that a Job gains are in no gang.
    let completions = roles::amount(&object["spec"]["completions"])?;
    Some(completions.min(number(pod, PREFIX, Key::GangSize.name())?))
}

/// `object` is the pod's [`owner`], or null if there is none to read. `size` is what the pod's own key says.
pub(crate) fn tell(pod: &Value, object: &Value, size: Option<u32>) -> Told {
    let Some(owner) = owner(pod) else {
        return Told {
            size: number(pod, LEADER_WORKER_SET, "size"),
            membership: Membership {
                is_sized_by_job: is_sized_by_job(pod),
                ..Membership::default()
            },
        };
    };
    let (mut told, (role, index)) = read(pod, &owner, &object["spec"], size);
    let mut group = owner.to_string();
    group.extend(number(pod, JOB_SET, "restart-attempt").map(|attempt| format!("/{attempt}")));
    let roles = roles::of(object);
    if let Some(own) = roles.iter().find(|it| it.name == role) {
        let members = roles.iter().filter(|it| own.is_with(it));
        let before = roles::count(members.clone().take_while(|it| it.name != role));
        told.size = Some(roles::count(members.filter(|it| own.comes_late || !it.comes_late)));
        told.membership.rank = index
            .filter(|index| *index < own.pods)
            .map(|index| before.saturating_add(index));
        told.membership.comes_late = own.comes_late && size.is_none();
        group.extend((!own.stage.is_empty()).then(|| format!("/after {}", own.stage)));
    }
    // A size that the user gives may count the pods of other objects. Any other changes with the object.
    told.membership.group = size.is_none().then_some(group);
    told.membership.is_elastic |= size.is_none();
    told
}

/// What the pods of a role will be told, in a gang of `pods`. `size` is what their own key says.
pub(crate) fn tell_role(role: &Role<'_>, pods: u32, size: Option<u32>) -> Told {
    let is_grouped = size.is_none() && role.is_sized_by_owner;
    Told {
        size: Some(pods),
        membership: Membership {
            group: is_grouped.then(String::new),
            is_head: role.is_head,
            comes_late: role.comes_late,
            ..Membership::default()
        },
    }
}

/// The pod's own role, and that of the launcher which joins its gang once it is Ready.
pub(crate) fn with_late_launcher<'a>(pod: &Value, object: &'a Value) -> Option<[Role<'a>; 2]> {
    let (_, (name, _)) = read(pod, &owner(pod)?, &object["spec"], None);
    let mut roles = roles::of(object);
    let launcher = roles.pop().filter(|last| last.comes_late)?;
    let own = roles.into_iter().find(|it| it.name == name && it.is_with(&launcher))?;
    Some([own, launcher])
}

pub fn has_succeeded(object: &Value) -> bool {
    // A RayJob has no conditions.
    has_condition(object, &["Succeeded", "Completed"]) || object["status"]["jobStatus"] == "SUCCEEDED"
}

/// Its operator makes no more pods for it.
pub fn has_ended(object: &Value) -> bool {
    has_succeeded(object) || has_condition(object, &["Failed"])
}

fn has_condition(object: &Value, types: &[&str]) -> bool {
    let mut conditions = list(&object["status"]["conditions"]).iter();
    conditions.any(|it| it["status"] == "True" && types.contains(&text(&it["type"])))
}

fn read(pod: &Value, owner: &Owner, spec: &Value, size: Option<u32>) -> Reading {
    match owner.plural.as_str() {
        "jobsets" => job_set(pod, spec, size),
        "rayclusters" => ray(pod),
        _ => kubeflow(pod, spec),
    }
}

/// What the pod alone tells, and its role and its number in that.
type Reading = (Told, (String, Option<u32>));

fn job_set(pod: &Value, spec: &Value, size: Option<u32>) -> Reading {
    let (jobs, name) = (
        list(&spec["replicatedJobs"]),
        key(pod, JOB_SET, "replicatedjob-name").unwrap_or_default(),
    );
    let index = |pods: u32| {
        let own = number(pod, "batch.kubernetes.io/", "job-completion-index").filter(|own| *own < pods)?;
        number(pod, JOB_SET, "job-index")?.checked_mul(pods)?.checked_add(own)
    };
    let mut told = Told::default();
    let replicas = number(pod, JOB_SET, "replicatedjob-replicas");
    if number(pod, JOB_SET, "global-replicas").is_none_or(|all| Some(all) == replicas) {
        told.membership.rank = size
            .zip(replicas)
            .and_then(|(size, replicas)| index(size.checked_div(replicas)?));
    }
    told.membership.is_head = name == LAUNCHER;
    let index = jobs
        .iter()
        .find(|job| job["name"] == name)
        .and_then(|job| index(roles::pods_of_a_job(job)));
    (told, (name.to_owned(), index))
}

fn ray(pod: &Value) -> Reading {
    let is_head = key(pod, RAY, "node-type") == Some("head");
    let membership = Membership {
        rank: is_head.then_some(0),
        is_head,
        is_elastic: true,
        ..Membership::default()
    };
    let name = key(pod, RAY, "group").filter(|_| !is_head).unwrap_or_default();
    let place = (name.to_owned(), membership.rank);
    (
        Told {
            membership,
            ..Told::default()
        },
        place,
    )
}

fn kubeflow(pod: &Value, spec: &Value) -> Reading {
    let name = key(pod, KUBEFLOW, "replica-type").or(key(pod, KUBEFLOW, "job-role"));
    let name = name.unwrap_or_default().to_ascii_lowercase();
    // Some releases of the MPI operator count the launcher in a worker's label, and none does in its name.
    let in_name = text(&pod["metadata"]["name"])
        .rsplit('-')
        .next()
        .and_then(|last| last.parse().ok());
    let index = if name == LAUNCHER {
        Some(0)
    } else {
        in_name.or(number(pod, KUBEFLOW, "replica-index"))
    };
    let variable = |name: &str| {
        let mut variables = containers(pod).flat_map(|container| list(&container["env"]));
        text(&variables.find(|variable| variable["name"] == name)?["value"])
            .parse()
            .ok()
    };
    let membership = Membership {
        rank: variable("PET_NODE_RANK").or_else(|| variable("RANK")),
        is_head: roles::is_kubeflows_head(&name, spec),
        is_elastic: !spec["elasticPolicy"].is_null(),
        ..Membership::default()
    };
    let size = variable("PET_NNODES");
    (Told { size, membership }, (name, index))
}
