//! The pod templates of an operator's object: how many pods each makes, and which are made together.

use std::collections::{BTreeSet, HashMap};

use common::api::keys::Key;
use serde_json::Value;

use super::json::{entries, list, text};
use super::keys::Keys;

pub(crate) const LAUNCHER: &str = "launcher";

/// The pods of one template.
#[derive(Debug)]
pub(crate) struct Role<'a> {
    /// As its pods' labels give it. A Ray head's is empty.
    pub name: String,
    pub pods: u32,
    pub template: &'a Value,
    /// A JSON pointer to what takes the object's own keys: the template, or the Job around it.
    pub heir: String,
    pub keys: Keys,
    /// What its pods are made after. Those that are not made together cannot start together.
    pub stage: String,
    pub is_head: bool,
    /// It is a launcher that is made once the rest of its stage is Ready.
    pub comes_late: bool,
    /// Its pods learn their gang's size from the object. A LeaderWorkerSet's carry it themselves.
    pub is_sized_by_owner: bool,
}

impl<'a> Role<'a> {
    fn new(name: &str, pods: u32, template: &'a Value, heir: String) -> Self {
        Self {
            name: name.to_owned(),
            pods,
            template,
            heir,
            keys: Keys::of_pod(template),
            stage: String::new(),
            is_head: false,
            comes_late: false,
            is_sized_by_owner: true,
        }
    }

    pub fn gang(&self) -> Option<&str> {
        self.keys.get(Key::Gang)
    }

    /// Whether the other's pods are in the same gang. Where a rule gives the key, no template has it.
    pub fn is_with(&self, other: &Self) -> bool {
        let is_out = |role: &Self| role.keys.switch() == Some(false);
        other.stage == self.stage
            && (self.gang().is_none() || other.gang() == self.gang())
            && (is_out(self) || !is_out(other))
    }

    /// Whether these workers' job can keep a place for this launcher. A size that the user gives says who is in a gang.
    fn can_follow(&self, workers: &Self) -> bool {
        let is_plain = |role: &Self| role.keys.get(Key::GangSize).is_none() && role.keys.switch() != Some(false);
        (self.name == LAUNCHER && self.pods == 1 && workers.pods > 0)
            && (self.gang() == workers.gang() && is_plain(self) && is_plain(workers))
    }
}

/// In the order of their ranks.
pub(crate) fn of(object: &Value) -> Vec<Role<'_>> {
    let spec = &object["spec"];
    let mut roles = job_set(spec);
    roles.extend(leader_worker_set(&spec["leaderWorkerTemplate"]));
    // A RayJob and a RayService hold their cluster's spec.
    for pointer in ["/spec", "/spec/rayClusterSpec", "/spec/rayClusterConfig"] {
        roles.extend(object.pointer(pointer).into_iter().flat_map(|it| ray(it, pointer)));
    }
    roles.extend(kubeflow(spec));
    // The others need rank 0's address before they start.
    roles.sort_by_key(|role| role.comes_late);
    roles
}

pub(crate) fn count<'r, 'a: 'r>(roles: impl Iterator<Item = &'r Role<'a>>) -> u32 {
    roles.fold(0, |sum, role| sum.saturating_add(role.pods))
}

pub(crate) fn amount(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

/// Of each Job of a JobSet's replicated job.
pub(crate) fn pods_of_a_job(job: &Value) -> u32 {
    let [parallelism, completions] = ["parallelism", "completions"].map(|name| amount(&job["template"]["spec"][name]));
    parallelism.unwrap_or(1).min(completions.unwrap_or(u32::MAX))
}

/// The replicated jobs that one waits for, each with the status that it must reach.
type Waits<'a> = BTreeSet<(&'a str, &'a str)>;

fn job_set(spec: &Value) -> Vec<Role<'_>> {
    let (jobs, is_in_order) = (
        list(&spec["replicatedJobs"]),
        spec["startupPolicy"]["startupPolicyOrder"] == "InOrder",
    );
    let (mut roles, mut waits) = (Vec::new(), Vec::<Waits<'_>>::new());
    let (mut stages, mut taken) = (HashMap::new(), BTreeSet::new());
    for (place, job) in jobs.iter().enumerate() {
        let pods = pods_of_a_job(job).saturating_mul(amount(&job["replicas"]).unwrap_or(1));
        let heir = format!("/spec/replicatedJobs/{place}/template");
        let mut role = Role::new(text(&job["name"]), pods, &job["template"]["spec"]["template"], heir);
        role.keys.inherit(Keys::of_metadata(&job["template"]["metadata"]));
        if let Some(minutes) = role.keys.time_from_deadline(&job["template"]) {
            role.keys.set(Key::Time, &minutes);
        }
        role.is_head = role.name == LAUNCHER;
        let listed = list(&job["dependsOn"]).iter();
        let listed = listed.map(|it| (text(&it["name"]), text(&it["status"])));
        let (own, name) = match is_in_order {
            true => {
                let before = jobs[..place].last().map(|job| (text(&job["name"]), "Ready"));
                (Waits::from_iter(before), place.to_string())
            }
            false => (
                listed.clone().collect(),
                Vec::from_iter(listed.map(|it| it.0)).join(","),
            ),
        };
        // Running pods carry their stage's name, so it has a status in it only where two would be the same.
        let unique = || match taken.insert(name.clone()) {
            true => name,
            false => format!("{own:?}"),
        };
        role.stage = stages.entry(own.clone()).or_insert_with(unique).clone();
        roles.push(role);
        waits.push(own);
    }
    if let Some(launcher) = roles.iter().position(|role| role.name == LAUNCHER)
        && let Some(stage) = stage_to_join(&roles, &waits, launcher)
    {
        (roles[launcher].stage, roles[launcher].comes_late) = (stage, true);
    }
    roles
}

/// The stage of the workers that the launcher waits for, if all that it waits for has come once they are Ready.
fn stage_to_join(roles: &[Role<'_>], waits: &[Waits<'_>], launcher: usize) -> Option<String> {
    let is_awaited = |role: &Role<'_>| waits[launcher].contains(&(role.name.as_str(), "Ready"));
    let mut candidates = roles.iter().zip(waits);
    let (workers, theirs) = candidates.rfind(|(role, _)| is_awaited(role) && roles[launcher].can_follow(role))?;
    let ready: Waits<'_> = roles
        .iter()
        .filter(|role| role.stage == workers.stage)
        .map(|role| (role.name.as_str(), "Ready"))
        .collect();
    let has_come = |wait| ready.contains(wait) || theirs.contains(wait);
    waits[launcher].iter().all(has_come).then(|| workers.stage.clone())
}

/// The roles of one group.
fn leader_worker_set(group: &Value) -> Vec<Role<'_>> {
    let role = |name: &str, pods| {
        let template = group.get(format!("{name}Template")).filter(|it| it.is_object())?;
        let heir = format!("/spec/leaderWorkerTemplate/{name}Template");
        Some(Role {
            is_sized_by_owner: false,
            ..Role::new(name, pods, template, heir)
        })
    };
    let leader = role("leader", 1);
    let workers = amount(&group["size"])
        .unwrap_or(1)
        .saturating_sub(leader.is_some().into());
    leader.into_iter().chain(role("worker", workers)).collect()
}

fn ray<'a>(spec: &'a Value, pointer: &str) -> Vec<Role<'a>> {
    let head = spec.get("headGroupSpec").filter(|head| !head.is_null());
    let head = head.map(|head| Role {
        is_head: true,
        ..Role::new("", 1, &head["template"], format!("{pointer}/headGroupSpec/template"))
    });
    let workers = list(&spec["workerGroupSpecs"]).iter().enumerate();
    let workers = workers.map(|(place, group)| {
        let [wanted, least, most] = ["replicas", "minReplicas", "maxReplicas"].map(|name| amount(&group[name]));
        let replicas = wanted.max(least).unwrap_or(0).min(most.unwrap_or(u32::MAX));
        let pods = match group["suspend"] == true {
            true => 0,
            false => replicas.saturating_mul(amount(&group["numOfHosts"]).unwrap_or(1)),
        };
        let heir = format!("{pointer}/workerGroupSpecs/{place}/template");
        Role::new(text(&group["groupName"]), pods, &group["template"], heir)
    });
    head.into_iter().chain(workers).collect()
}

/// By the name of a Kubeflow job's role.
pub(crate) fn is_kubeflows_head(name: &str, spec: &Value) -> bool {
    name == "ps" || (name == LAUNCHER && spec["runLauncherAsWorker"] != true)
}

fn kubeflow(spec: &Value) -> Vec<Role<'_>> {
    let mut roles = Vec::new();
    for (field, specs) in entries(spec).filter(|(field, _)| field.ends_with("ReplicaSpecs")) {
        for (name, role) in entries(specs) {
            let (heir, name) = (format!("/spec/{field}/{name}/template"), name.to_ascii_lowercase());
            let is_mpi_worker = name == "worker" && field == "mpiReplicaSpecs";
            let pods = amount(&role["replicas"]).unwrap_or(u32::from(!is_mpi_worker));
            roles.push(Role {
                is_head: is_kubeflows_head(&name, spec),
                ..Role::new(&name, pods, &role["template"], heir)
            });
        }
    }
    roles.sort_by_key(|role| match role.name.as_str() {
        "chief" | "master" => 0,
        LAUNCHER if !role.is_head => 0,
        "worker" => 1,
        _ => 2,
    });
    let launcher = roles.iter().position(|role| role.name == LAUNCHER);
    if let Some(launcher) = launcher.filter(|_| spec["launcherCreationPolicy"] == "WaitForWorkersReady") {
        let mut workers = roles.iter().filter(|role| role.name == "worker");
        match workers.any(|workers| roles[launcher].can_follow(workers)) {
            true => roles[launcher].comes_late = true,
            false => roles[launcher].stage = "workers".to_owned(),
        }
    }
    roles
}
