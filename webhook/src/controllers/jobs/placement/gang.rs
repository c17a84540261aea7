//! Makes gangs of pods. A member's gang id and rank go on the pod before any job is submitted, so a new leader
//! finds the same gang.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::api::request::Request;
use common::k8s::Pod;
use common::text::count;

use crate::controllers::jobs::plan::Step;
use crate::controllers::jobs::status::StatusUpdate;

/// The steps for the pods that are in no gang's job yet.
pub fn assign_ranks(pods: &[Arc<Pod>]) -> Vec<Step> {
    let mut gangs: BTreeMap<_, Vec<&Arc<Pod>>> = BTreeMap::new();
    for pod in pods.iter().filter(|pod| pod.needs_its_job()) {
        if let Some(gang) = &pod.request.gang {
            gangs.entry((&pod.namespace, &gang.name)).or_default().push(pod);
        }
    }
    let mut steps = Vec::new();
    for mut pods in gangs.into_values() {
        pods.sort_by_key(|pod| (pod.created, pod.index, &pod.name));
        let (members, newcomers): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| pod.marks.gang_id.is_some());
        let (blocked, ready): (Vec<_>, Vec<_>) = newcomers.into_iter().partition(|pod| other_gates(pod).is_some());
        steps.extend(blocked.into_iter().filter_map(|pod| tell(pod, &other_gates(pod)?)));
        // Members that are all on their way out belong to the last run of a gang of this name.
        match members.iter().find(|member| member.is_active()) {
            Some(first) => {
                let same_job: Vec<_> = members
                    .iter()
                    .copied()
                    .filter(|pod| pod.owner() == first.owner())
                    .collect();
                steps.extend(fill(first, first.owner().unwrap_or_default(), &same_job, &ready));
            }
            None => steps.extend(form(&ready)),
        }
    }
    steps
}

pub fn other_gates(pod: &Pod) -> Option<String> {
    let gates = pod
        .gated
        .as_ref()
        .map(|gated| &gated.other_gates)
        .filter(|gates| !gates.is_empty())?;
    Some(format!(
        "the pod joins Slurm's queue when its other scheduling gates are lifted: {}",
        gates.join(", ")
    ))
}

pub fn incomplete(member: &Pod, missing: usize) -> String {
    format!(
        "gang {} waits for {} of {}",
        member.title(),
        count(missing as u64, "more pod"),
        member.request.nodes()
    )
}

fn tell(pod: &Arc<Pod>, why: &str) -> Option<Step> {
    Some(StatusUpdate::waiting(why))
        .filter(|update| update.differs_from(pod))
        .map(|update| Step::Update(pod.clone(), update))
}

/// Members may name their containers as they like, and take their own time to stop.
fn difference(a: &Pod, b: &Pod) -> Option<String> {
    let asked = |pod: &Pod| {
        (
            pod.request.all_gres().cloned().collect::<Vec<_>>(),
            Request {
                gpus: None,
                enforced: Default::default(),
                grace: None,
                ..pod.request.clone()
            },
        )
    };
    (asked(a) != asked(b)).then(|| {
        let (gang, rule) = (a.title(), "must all ask for the same");
        format!(
            "the pods of gang {gang} {rule}: {} asks for {}, and {} for {}",
            a.name, a.request, b.name, b.request
        )
    })
}

fn form(pods: &[&Arc<Pod>]) -> Vec<Step> {
    let Some(first) = pods.first() else { return Vec::new() };
    let missing = (first.request.nodes() as usize).saturating_sub(pods.len());
    match pods
        .iter()
        .find_map(|pod| difference(first, pod))
        .or_else(|| (missing > 0).then(|| incomplete(first, missing)))
    {
        Some(why) => pods.iter().filter_map(|pod| tell(pod, &why)).collect(),
        None => fill(first, &first.uid, &[], pods),
    }
}

/// Gives the free ranks to newcomers. A rank is free once the pod that had it has no processes.
fn fill(first: &Pod, gang_id: &str, members: &[&Arc<Pod>], newcomers: &[&Arc<Pod>]) -> Vec<Step> {
    let size = first.request.nodes();
    let mut holders: BTreeMap<u32, &Pod> = members
        .iter()
        .filter_map(|pod| Some((pod.marks.rank?, &***pod)))
        .collect();
    let (mut steps, mut unnumbered) = (Vec::new(), Vec::new());
    let assign = |pod: &Arc<Pod>, rank| Step::AssignRank {
        pod: pod.clone(),
        gang_id: gang_id.to_owned(),
        rank,
    };
    for pod in newcomers {
        let wanted = pod.index.filter(|index| *index < size);
        match (
            difference(first, pod),
            wanted,
            wanted.and_then(|rank| holders.get(&rank)),
        ) {
            (Some(why), ..) => steps.extend(tell(pod, &why)),
            (None, Some(rank), None) => {
                holders.insert(rank, pod);
                steps.push(assign(pod, rank));
            }
            (None, Some(rank), Some(holder)) if holder.controller == pod.controller && holder.index == wanted => {
                steps.extend(tell(
                    pod,
                    &format!("pod {} still has rank {rank} of gang {}", holder.name, first.title()),
                ));
            }
            _ => unnumbered.push(pod),
        }
    }
    let mut free = (0..size).filter(|rank| !holders.contains_key(rank));
    for pod in unnumbered {
        let full = || {
            format!(
                "gang {} has its {} already, and this is one too many",
                first.title(),
                count(size, "pod")
            )
        };
        steps.extend(free.next().map(|rank| assign(pod, rank)).or_else(|| tell(pod, &full())));
    }
    steps
}
