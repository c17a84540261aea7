//! Makes gangs of pods. A member's gang id, rank and layout go on the pod before any job is submitted, so a new leader
//! finds the same gang.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use common::api::keys::Key;
use common::api::layout::Layout;
use common::api::request::Request;
use common::api::{Reason, ReasonCode};
use common::k8s::Pod;
use common::text::count;

use crate::status::StatusUpdate;
use crate::step::Step;

type Pods<'a> = Vec<&'a Arc<Pod>>;
/// A pod that has no rank. If it waits for its own, that rank and its holder.
type LeftOver<'a> = (&'a Arc<Pod>, Option<(usize, &'a Pod)>);

/// The steps for the pods that are in no gang's job yet.
pub fn assign_ranks(pods: &[Arc<Pod>]) -> Vec<Step> {
    let (mut by_name, mut by_id) = (BTreeMap::<_, Pods<'_>>::new(), HashMap::<_, Pods<'_>>::new());
    for pod in pods.iter().filter(|pod| pod.needs_its_job()) {
        if let Some(gang) = &pod.request.gang {
            let group = pod.origin.as_ref().and_then(|origin| origin.group.as_ref());
            by_name
                .entry((&pod.namespace, &gang.name, group))
                .or_default()
                .push(pod);
            by_id.entry(pod.job_key()).or_default().push(pod);
        }
    }
    let mut steps = Vec::new();
    for mut pods in by_name.into_values() {
        pods.sort_by_key(|pod| (pod.created, pod.index, &pod.name));
        let (members, newcomers): (Vec<_>, Vec<_>) =
            pods.into_iter().partition(|pod| pod.annotations.gang_id.is_some());
        let (blocked, mut ready): (Vec<_>, Vec<_>) = newcomers.into_iter().partition(|pod| other_gates(pod).is_some());
        steps.extend(blocked.into_iter().filter_map(|pod| tell(pod, &other_gates(pod)?)));
        // Members that are all on their way out belong to the last run of a gang of this name.
        let active = members.into_iter().filter(|pod| pod.is_active());
        let (extras, active): (Vec<_>, Vec<_>) = active.partition(|pod| is_extra(pod));
        for first in active {
            if let Some(members) = by_id.remove(&first.job_key()) {
                let joining = take_of_revision(&members, &mut ready);
                steps.extend(fill(first, &members, &joining));
            }
        }
        while !ready.is_empty() {
            steps.extend(form(&take_of_revision(&[], &mut ready), extras.len()));
        }
    }
    steps
}

pub fn other_gates(pod: &Pod) -> Option<Reason> {
    let gates = &pod.gated.as_ref()?.other_gates;
    let why = "the pod joins Slurm's queue when its other scheduling gates are lifted";
    (!gates.is_empty()).then(|| Reason::new(ReasonCode::OtherGates, format!("{why}: {}", gates.join(", "))))
}

pub fn incomplete(member: &Pod, missing: usize) -> Reason {
    let (gang, missing) = (member.title(), count(missing as u64, "more pod"));
    let why = format!("gang {gang} waits for {missing} of {}", member.layout().size());
    Reason::new(ReasonCode::GangIncomplete, why)
}

fn tell(pod: &Arc<Pod>, why: &Reason) -> Option<Step> {
    Step::update(pod, StatusUpdate::waiting(why.clone()))
}

fn assign(pod: &Arc<Pod>, gang_id: &str, rank: u32, layout: &Arc<Layout>) -> Step {
    Step::AssignRank {
        pod: pod.clone(),
        gang_id: gang_id.to_owned(),
        rank,
        layout: layout.clone(),
    }
}

/// An operator added it to a gang that was whole, and it has a job of its own.
fn is_extra(pod: &Pod) -> bool {
    pod.request.membership.is_elastic && pod.layout().size() < pod.request.gang_size().min(2)
}

/// Takes the pods that leave the gang with one revision of each Deployment.
fn take_of_revision<'a>(members: &[&'a Arc<Pod>], pods: &mut Pods<'a>) -> Pods<'a> {
    let revision = |pod: &'a Arc<Pod>| pod.origin.as_ref()?.revision.as_ref().map(|(name, hash)| (name, hash));
    let mut revisions = HashMap::<_, _>::from_iter(members.iter().filter_map(|pod| revision(pod)));
    let fits = |pod: &mut &'a Arc<Pod>| {
        revision(pod).is_none_or(|(name, hash)| *revisions.entry(name).or_insert(hash) == hash)
    };
    pods.extract_if(.., fits).collect()
}

/// Members may differ in size, and in nothing that is the whole job's.
fn difference(a: &Pod, b: &Pod) -> Option<Reason> {
    let may_grow = a.request.membership.is_elastic || b.request.membership.is_elastic;
    // An edit of one member is for the whole job, and a replacement comes without it.
    let is_edited = a.annotations.edit.is_some() || b.annotations.edit.is_some();
    let may_differ = |key| is_edited && !a.request.is_enforced(key) && !b.request.is_enforced(key);
    let terms = |Pod { request, .. }: &Pod| Request {
        minutes: request.minutes.filter(|_| !may_differ(Key::Time)),
        partition: request.partition.clone().filter(|_| !may_differ(Key::Partition)),
        tasks: 0,
        cpus_per_task: 0,
        memory_mib: None,
        gpus: None,
        gpu_option: Default::default(),
        gres: Vec::new(),
        gang: request.gang.clone().filter(|_| !may_grow),
        membership: Default::default(),
        enforced: Default::default(),
        grace: None,
        restart_rules: BTreeMap::new(),
        ..request.clone()
    };
    let gpu_types = a.request.gpus.as_ref().zip(b.request.gpus.as_ref());
    let mixes_gpus = gpu_types.is_some_and(|(a, b)| (&a.gres.name, &a.gres.kind) != (&b.gres.name, &b.gres.kind));
    (mixes_gpus || terms(a) != terms(b)).then(|| {
        Reason::new(
            ReasonCode::GangMismatch,
            format!(
                "the pods of gang {} must all ask for the same, but for their amounts of CPUs, memory and devices: \
             {} asks for {}, and {} for {}",
                a.title(),
                a.name,
                a.request,
                b.name,
                b.request
            ),
        )
    })
}

/// `extras` of the gang's pods already have jobs of their own.
fn form(pods: &[&Arc<Pod>], extras: usize) -> Vec<Step> {
    let (Some(first), Some(last)) = (pods.first(), pods.last()) else {
        return Vec::new();
    };
    let tell_all = |why: Reason| pods.iter().filter_map(|pod| tell(pod, &why)).collect();
    let model = pods.iter().find(|pod| pod.request.gpus.is_some()).unwrap_or(first);
    if let Some(why) = pods.iter().find_map(|pod| difference(model, pod)) {
        return tell_all(why);
    }
    let size = (last.request.gang_size() as usize).saturating_sub(extras).max(1);
    if pods.len() < size {
        return tell_all(incomplete(last, size - pods.len()));
    }
    let mut holders = vec![None; size];
    give_ranks(&mut holders, pods, |_, _| true);
    let members = Vec::from_iter(holders.into_iter().flatten());
    if members.len() < size {
        return tell_all(incomplete(last, size - members.len()));
    }
    // The pods that are left over are dealt with once these have their ranks.
    let layout = Arc::new(Layout::new(members.iter().map(|pod| &pod.request)));
    let gang_id = members.first().map_or("", |pod| &pod.uid);
    let ranks = members.iter().zip(0..);
    ranks.map(|(pod, rank)| assign(pod, gang_id, rank, &layout)).collect()
}

/// Gives the free ranks to newcomers. A rank is free once the pod that had it has no processes.
fn fill(first: &Pod, members: &[&Arc<Pod>], newcomers: &[&Arc<Pod>]) -> Vec<Step> {
    if newcomers.is_empty() {
        return Vec::new();
    }
    let layout = Arc::new(first.layout().into_owned());
    let needs = Vec::from_iter(layout.needs());
    let mut holders = vec![None; needs.len()];
    for member in members {
        if let Some(holder) = member.annotations.rank.and_then(|rank| holders.get_mut(rank as usize)) {
            *holder = Some(*member);
        }
    }
    let (alike, unlike): (Vec<_>, Vec<_>) = newcomers
        .iter()
        .copied()
        .partition(|pod| difference(first, pod).is_none());
    let mut steps = Vec::from_iter(unlike.iter().filter_map(|pod| tell(pod, &difference(first, pod)?)));
    let left_over = give_ranks(&mut holders, &alike, |rank, pod| needs[rank].is_that_of(&pod.request));
    let gang = first.title();
    for (pod, predecessor) in left_over {
        let why = match predecessor {
            Some((rank, holder)) => format!("pod {} still has rank {rank} of gang {gang}", holder.name),
            // The rank of a member that is on its way out is worth waiting for.
            None if pod.request.membership.is_elastic && members.iter().all(|member| member.is_active()) => {
                steps.push(assign(pod, &pod.uid, 0, &Arc::new(Layout::new([&pod.request]))));
                continue;
            }
            None if holders.contains(&None) => format!(
                "the job of gang {gang} has no free place for {}: ask for what the pod before did, or replace all of its pods",
                pod.request
            ),
            None => format!(
                "gang {gang} has its {} already, and this is one too many",
                count(layout.size(), "pod")
            ),
        };
        steps.extend(tell(pod, &Reason::new(ReasonCode::GangMismatch, why)));
    }
    let joining = holders
        .into_iter()
        .zip(0..)
        .filter_map(|(pod, rank)| Some((pod?, rank)));
    let joining = joining.filter(|(pod, _)| pod.annotations.gang_id.is_none());
    steps.extend(joining.map(|(pod, rank)| assign(pod, first.job_key().unwrap_or_default(), rank, &layout)));
    steps
}

/// A pod gets its own number if it can, and else the lowest rank that `suits` it.
fn give_ranks<'a>(
    holders: &mut [Option<&'a Arc<Pod>>],
    pods: &[&'a Arc<Pod>],
    suits: impl Fn(usize, &Pod) -> bool,
) -> Vec<LeftOver<'a>> {
    let (mut left_over, mut unnumbered) = (Vec::new(), Vec::new());
    for &pod in pods {
        let wanted = pod
            .index
            .map(|index| index as usize)
            .filter(|rank| *rank < holders.len());
        match wanted.map(|rank| (rank, holders[rank])) {
            Some((rank, None)) if suits(rank, pod) => holders[rank] = Some(pod),
            Some((rank, Some(holder))) if holder.index == pod.index && is_same_numbering(holder, pod) => {
                left_over.push((pod, Some((rank, &**holder))));
            }
            _ => unnumbered.push(pod),
        }
    }
    for pod in unnumbered {
        match (0..holders.len()).find(|rank| holders[*rank].is_none() && suits(*rank, pod)) {
            Some(rank) => holders[rank] = Some(pod),
            None => left_over.push((pod, None)),
        }
    }
    left_over
}

fn is_same_numbering(a: &Pod, b: &Pod) -> bool {
    let group = |pod: &Pod| pod.origin.as_ref().is_some_and(|origin| origin.group.is_some());
    a.controller == b.controller || (group(a) && group(b))
}
