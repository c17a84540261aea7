//! What a pod that an operator made, and the object that it was made for, tell of its gang.

use common::api::keys::Key;
use common::api::request::Membership;
use common::units::is_name;
use serde_json::Value;

use super::json::{containers, entries, list, text};
use super::keys::Keys;

pub(crate) const JOB_SET: &str = "jobset.sigs.k8s.io/";
pub(crate) const LEADER_WORKER_SET: &str = "leaderworkerset.sigs.k8s.io/";
const KUBEFLOW: &str = "training.kubeflow.org/";
const RAY: &str = "ray.io/";

/// An object in the pod's namespace.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Owner {
    pub api_version: &'static str,
    pub plural: &'static str,
    pub name: String,
}

#[derive(Debug, Default)]
pub(crate) struct Told {
    pub size: Option<u32>,
    pub membership: Membership,
}

/// The pods of one template.
struct Role {
    name: String,
    pods: u32,
    gang: Option<String>,
    /// What its pods are made after. Those that are not made together cannot start together.
    stage: String,
}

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

fn amount(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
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
    (is_name(name) && !name.starts_with('.')).then(|| Owner {
        api_version,
        plural,
        name: name.to_owned(),
    })
}

/// KubeRay's Job that cleans up after a cluster is a copy of the head, our keys and all.
pub(crate) fn is_outside_its_gang(pod: &Value) -> bool {
    key(pod, RAY, "node-type") == Some("redis-cleanup")
}

/// `object` is the pod's [`owner`], or null if there is none to read. `size` is what the pod's own key says.
pub(crate) fn tell(pod: &Value, object: &Value, gang: &str, size: Option<u32>) -> Told {
    let Some(owner) = owner(pod) else {
        return Told {
            size: number(pod, LEADER_WORKER_SET, "size"),
            ..Told::default()
        };
    };
    let spec = &object["spec"];
    let (mut told, roles, (role, index)) = match owner.plural {
        "jobsets" => job_set(pod, spec, size),
        "rayclusters" => ray(pod, spec),
        _ => kubeflow(pod, spec),
    };
    let mut group = format!("{}/{}", owner.plural, owner.name);
    group.extend(number(pod, JOB_SET, "restart-attempt").map(|attempt| format!("/{attempt}")));
    if let Some(own) = roles.iter().find(|it| it.name == role) {
        // Where a rule gives the key, no template has it.
        let is_member = |it: &&Role| it.stage == own.stage && (own.gang.is_none() || it.gang.as_deref() == Some(gang));
        let count = |sum: u32, it: &Role| sum.saturating_add(it.pods);
        let before = roles
            .iter()
            .take_while(|it| it.name != role)
            .filter(is_member)
            .fold(0, count);
        told.size = Some(roles.iter().filter(is_member).fold(0, count));
        told.membership.rank = index
            .filter(|index| *index < own.pods)
            .map(|index| before.saturating_add(index));
        group.extend((!own.stage.is_empty()).then(|| format!("/after {}", own.stage)));
    }
    // A size that the user gives may count the pods of other objects.
    told.membership.group = size.is_none().then_some(group);
    told
}

/// What the pod alone tells, its owner's roles in the order of their ranks, and the pod's role and its number in that.
type Reading = (Told, Vec<Role>, (String, Option<u32>));

fn gang_of(template: &Value) -> Option<String> {
    Keys::of_pod(template).get(Key::Gang).map(str::to_owned)
}

fn job_set(pod: &Value, spec: &Value, size: Option<u32>) -> Reading {
    let pods_of_a_job = |job: &Value| {
        let [parallelism, completions] =
            ["parallelism", "completions"].map(|name| amount(&job["template"]["spec"][name]));
        parallelism.unwrap_or(1).min(completions.unwrap_or(u32::MAX))
    };
    let role = |(place, job): (usize, &Value)| Role {
        name: text(&job["name"]).to_owned(),
        pods: pods_of_a_job(job).saturating_mul(amount(&job["replicas"]).unwrap_or(1)),
        gang: gang_of(&job["template"]["spec"]["template"]).or_else(|| gang_of(&job["template"])),
        stage: match spec["startupPolicy"]["startupPolicyOrder"] == "InOrder" {
            true => place.to_string(),
            false => Vec::from_iter(list(&job["dependsOn"]).iter().map(|it| text(&it["name"]))).join(","),
        },
    };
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
    told.membership.is_head = name == "launcher";
    let index = jobs
        .iter()
        .find(|job| job["name"] == name)
        .and_then(|job| index(pods_of_a_job(job)));
    (
        told,
        jobs.iter().enumerate().map(role).collect(),
        (name.to_owned(), index),
    )
}

fn ray(pod: &Value, spec: &Value) -> Reading {
    let role = |name: &str, group: &Value, pods| Role {
        name: name.to_owned(),
        pods,
        gang: gang_of(&group["template"]),
        stage: String::new(),
    };
    let workers = list(&spec["workerGroupSpecs"]).iter().map(|group| {
        let [wanted, least, most] = ["replicas", "minReplicas", "maxReplicas"].map(|name| amount(&group[name]));
        let replicas = wanted.max(least).unwrap_or(0).min(most.unwrap_or(u32::MAX));
        let pods = replicas.saturating_mul(amount(&group["numOfHosts"]).unwrap_or(1));
        role(
            text(&group["groupName"]),
            group,
            if group["suspend"] == true { 0 } else { pods },
        )
    });
    let head = Some(&spec["headGroupSpec"]).filter(|head| !head.is_null());
    let roles = head.map(|head| role("", head, 1)).into_iter().chain(workers).collect();
    let is_head = key(pod, RAY, "node-type") == Some("head");
    let membership = Membership {
        rank: is_head.then_some(0),
        is_head,
        is_elastic: true,
        ..Membership::default()
    };
    let name = key(pod, RAY, "group").filter(|_| !is_head).unwrap_or_default();
    let place = (name.to_owned(), membership.rank);
    (Told { size: None, membership }, roles, place)
}

fn kubeflow(pod: &Value, spec: &Value) -> Reading {
    let launcher_works = spec["runLauncherAsWorker"] == true;
    let templates = entries(spec).filter(|(name, _)| name.ends_with("ReplicaSpecs"));
    let role = |(name, role): (&String, &Value)| {
        let name = name.to_ascii_lowercase();
        let is_mpi_worker = name == "worker" && !spec["mpiReplicaSpecs"].is_null();
        let comes_late = name == "launcher" && spec["launcherCreationPolicy"] == "WaitForWorkersReady";
        Role {
            pods: amount(&role["replicas"]).unwrap_or(u32::from(!is_mpi_worker)),
            gang: gang_of(&role["template"]),
            stage: if comes_late { "workers" } else { "" }.to_owned(),
            name,
        }
    };
    let mut roles = Vec::from_iter(templates.flat_map(|(_, roles)| entries(roles)).map(role));
    roles.sort_by_key(|role| match role.name.as_str() {
        "chief" | "master" => 0,
        "launcher" if launcher_works => 0,
        "worker" => 1,
        _ => 2,
    });
    let name = key(pod, KUBEFLOW, "replica-type").or(key(pod, KUBEFLOW, "job-role"));
    let name = name.unwrap_or_default().to_ascii_lowercase();
    // Some releases of the MPI operator count the launcher in a worker's label, and none does in its name.
    let in_name = text(&pod["metadata"]["name"])
        .rsplit('-')
        .next()
        .and_then(|last| last.parse().ok());
    let index = if name == "launcher" {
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
        is_head: name == "ps" || (name == "launcher" && !launcher_works),
        is_elastic: !spec["elasticPolicy"].is_null(),
        ..Membership::default()
    };
    let size = variable("PET_NNODES");
    (Told { size, membership }, roles, (name, index))
}
