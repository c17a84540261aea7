//! Makes gangs of pods. A member's gang id, rank and layout go on the pod before any job is submitted, so a new leader
//! finds the same gang.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use common::api::keys::{Key, annotation};
use common::api::layout::Layout;
use common::api::request::Request;
use common::api::{Reason, ReasonCode};
use common::k8s::{Pod, PodState};
use common::text::count;
use serde_json::Value;

use super::absent;
use super::owners::{Reading, Readings};
use crate::status::StatusUpdate;
use crate::step::Step;
use crate::stop::{Action, Stop};

type Pods<'a> = Vec<&'a Arc<Pod>>;
/// A pod that has no rank. If it waits for its own, that rank and its holder.
type LeftOver<'a> = (&'a Arc<Pod>, Option<(usize, &'a Pod)>);

const HOSTNAME: &str = "kubernetes.io/hostname";

/// The steps for the pods that are in no gang's job yet, and for the gangs that lack a member.
pub fn assign_ranks(pods: &[Arc<Pod>], owners: &Readings) -> Vec<Step> {
    let mut by_name = BTreeMap::<_, Pods<'_>>::new();
    for pod in pods {
        if let Some(gang) = &pod.request.gang {
            let group = pod.origin.as_ref().and_then(|origin| origin.group.as_ref());
            by_name
                .entry((&pod.namespace, &gang.name, group))
                .or_default()
                .push(pod);
        }
    }
    let plan = |mut pods: Pods<'_>| {
        pods.sort_by_key(|pod| (pod.created, pod.index, &pod.name));
        Namesakes::new(&pods, owners).plan(&pods)
    };
    by_name.into_values().flat_map(plan).collect()
}

/// What the gangs of one name and one origin have in common.
struct Namesakes<'a> {
    finished: Pods<'a>,
    /// How many of the pods have jobs of their own.
    extras: usize,
    /// The last pod whose size of the gang came from an operator's object.
    newest: Option<&'a Arc<Pod>>,
    /// What that object has said since.
    owner: Option<Reading>,
    steps: Vec<Step>,
}

impl<'a> Namesakes<'a> {
    fn new(pods: &[&'a Arc<Pod>], owners: &Readings) -> Self {
        let early = pods.iter().copied().filter(|pod| pod.is_active() && !comes_late(pod));
        let newest = early.clone().rfind(|pod| pod.request.membership.group.is_some());
        Self {
            finished: Vec::from_iter(pods.iter().copied().filter(|pod| pod.life == PodState::Finished)),
            extras: early.filter(|pod| is_extra(pod)).count(),
            newest,
            owner: newest.and_then(|pod| owners.of(pod)),
            steps: Vec::new(),
        }
    }

    fn plan(mut self, pods: &[&'a Arc<Pod>]) -> Vec<Step> {
        self.steps.extend(absent::without_launcher(pods));
        let (members, newcomers): (Pods<'_>, Pods<'_>) = pods
            .iter()
            .filter(|pod| pod.needs_its_job())
            .partition(|pod| pod.annotations.gang_id.is_some());
        let (blocked, mut ready): (Vec<_>, Vec<_>) = newcomers.into_iter().partition(|pod| other_gates(pod).is_some());
        self.steps
            .extend(blocked.into_iter().filter_map(|pod| tell(pod, &other_gates(pod)?)));
        let mut by_id = HashMap::<_, Pods<'_>>::new();
        for member in &members {
            by_id.entry(member.job_key()).or_default().push(member);
        }
        // Members that are all on their way out belong to the last run of a gang of this name.
        for first in members.iter().filter(|pod| pod.is_active() && !is_extra(pod)) {
            if let Some(members) = by_id.remove(&first.job_key()) {
                let joining = take_of_revision(&members, &mut ready);
                self.mend(first, &members, &joining);
            }
        }
        while !ready.is_empty() {
            self.form(&take_of_revision(&[], &mut ready));
        }
        self.steps
    }

    /// How many pods the operator now wants in one job, if it has been asked.
    fn wanted(&self) -> Option<usize> {
        Some((self.owner?.size? as usize).saturating_sub(self.extras).max(1))
    }

    /// For a gang that has been formed.
    fn mend(&mut self, first: &Pod, members: &[&Arc<Pod>], newcomers: &[&Arc<Pod>]) {
        if missing(members) > 0 && members.iter().all(|pod| pod.gated.is_some()) {
            let size = first.layout().size_at_start() as usize;
            if !self.seek_members(members) {
                return;
            }
            // Slurm would keep the nodes of the pods that are gone, so the rest get a new job.
            if self.wanted().is_some_and(|wanted| wanted < size) {
                let leaving = members.iter().map(|pod| Step::LeaveGang((*pod).clone()));
                return self.steps.extend(leaving);
            }
        }
        self.steps.extend(fill(first, members, newcomers));
    }

    /// Sees to it that the members which these pods lack are made, and tells whether they can be. If not, it stops the pods.
    fn seek_members(&mut self, pods: &[&Arc<Pod>]) -> bool {
        self.steps.extend(self.newest.cloned().map(Step::ReadOwner));
        let has_ended = self.owner.is_some_and(|owner| owner.has_ended);
        let never = absent::why_never_whole(pods, &self.finished, has_ended);
        match &never {
            Some(why) => self.refuse(pods, why),
            None => self.steps.extend(absent::make_way(&self.finished)),
        }
        never.is_none()
    }

    fn refuse(&mut self, pods: &[&Arc<Pod>], why: &str) {
        let stop = |pod: &&Arc<Pod>| Step::Stop((*pod).clone(), Action::usual(pod, Stop::refused(why)));
        self.steps.extend(pods.iter().map(stop));
    }

    fn tell_all(&mut self, pods: &[&Arc<Pod>], why: &Reason) {
        self.steps.extend(pods.iter().filter_map(|pod| tell(pod, why)));
    }

    /// The pods that are left over, and a launcher that comes late, are dealt with once the others have their ranks.
    fn form(&mut self, pods: &[&Arc<Pod>]) {
        let early = Vec::from_iter(pods.iter().copied().filter(|pod| !comes_late(pod)));
        let Some(last) = early.last().or(pods.last()) else {
            return;
        };
        if early.is_empty() && self.finished.iter().any(|pod| absent::is_done_for_good(pod)) {
            return self.steps.extend(pods.iter().map(|pod| alone(pod)));
        }
        let model = early.iter().find(|pod| pod.request.gpus.is_some()).or(early.first());
        if let Some(why) = early.iter().find_map(|pod| difference(model?, pod)) {
            return self.tell_all(pods, &why);
        }
        let told = last.request.gang_size().saturating_sub(comes_late(last).into());
        let size = self.wanted();
        let size = size.unwrap_or((told as usize).saturating_sub(self.extras).max(1));
        let mut holders = vec![None; size.min(early.len())];
        // A LeaderWorkerSet's workers count from 1, and a StatefulSet can start anywhere.
        let first_index = early.iter().map(|pod| pod.index).min().flatten().unwrap_or(0);
        let members = match early.len() < size {
            true => early.clone(),
            false => {
                give_ranks(&mut holders, &early, first_index, |_, _| true);
                Vec::from_iter(holders.into_iter().flatten())
            }
        };
        let Some(first) = members.first().filter(|_| members.len() == size) else {
            if self.seek_members(pods) {
                self.tell_all(pods, &lacking(last, size - members.len(), size));
            }
            return;
        };
        let kept = last.request.membership.kept_place.as_ref();
        let layout = Arc::new(Layout::new(members.iter().map(|pod| &pod.request)).with_kept_place(kept));
        if let Some(why) = against_kueue(&members, &layout) {
            return self.refuse(pods, &why);
        }
        let (gang_id, ranks) = (new_id(first), members.iter().zip(0..));
        self.steps
            .extend(ranks.map(|(pod, rank)| assign(pod, &gang_id, rank, &layout)));
    }
}

/// How many more active members these need before their job may start.
pub fn missing(members: &[&Arc<Pod>]) -> usize {
    let Some(layout) = members.first().map(|pod| pod.layout()) else {
        return 0;
    };
    let is_kept = |pod: &Pod| {
        layout
            .kept_rank()
            .is_some_and(|rank| pod.annotations.rank == Some(rank))
    };
    let present = members.iter().filter(|pod| pod.is_active() && !is_kept(pod));
    (layout.size_at_start() as usize).saturating_sub(present.count())
}

/// The annotations to write over those of a pod that leaves its gang.
pub fn without_place(pod: &Pod) -> Value {
    use annotation::*;
    let mut patch = Reason::patch(None);
    let names = [GANG_ID, RANK, GANG_LAYOUT, JOB_ID, STATE, HELD, START, TIME_LIMIT];
    patch.extend(names.map(|name| (name.to_owned(), Value::Null)));
    let left = pod.annotations.gangs_left.saturating_add(1);
    patch.insert(GANGS_LEFT.to_owned(), left.to_string().into());
    patch.into()
}

/// A job is found by its gang's id, so a pod that has left a gang must not give the same id to the next.
fn new_id(first: &Pod) -> String {
    match first.annotations.gangs_left {
        0 => first.uid.clone(),
        left => format!("{}-{left}", first.uid),
    }
}

/// Slurm picks which member gets which node, so it cannot follow Kueue's choice for each.
fn against_kueue(members: &[&Arc<Pod>], layout: &Layout) -> Option<String> {
    let is_placed = |pod: &&&Arc<Pod>| pod.origin.as_ref().is_some_and(|origin| origin.is_placed_by_kueue);
    let gang = members.iter().find(is_placed)?.title();
    let mut selected = HashMap::new();
    let mut selectors = members.iter().flat_map(|pod| &pod.gated).flat_map(|it| &it.selector);
    let (label, _) = selectors.find(|(label, value)| {
        *selected.entry(*label).or_insert(*value) != *value || (*label == HOSTNAME && layout.nodes() > 1)
    })?;
    Some(format!(
        "Kueue has placed the pods of gang {gang} by {label}, and Slurm must pick a gang's nodes: use a queue whose \
         ResourceFlavor has no topologyName, and no podset topology annotation"
    ))
}

pub fn other_gates(pod: &Pod) -> Option<Reason> {
    let gates = &pod.gated.as_ref()?.other_gates;
    let why = "the pod joins Slurm's queue when its other scheduling gates are lifted";
    (!gates.is_empty()).then(|| Reason::new(ReasonCode::OtherGates, format!("{why}: {}", gates.join(", "))))
}

pub fn incomplete(member: &Pod, missing: usize) -> Reason {
    lacking(member, missing, member.layout().size_at_start() as usize)
}

fn lacking(member: &Pod, missing: usize, size: usize) -> Reason {
    let (gang, missing) = (member.title(), count(missing as u64, "more pod"));
    let why = format!("gang {gang} waits for {missing} of {size}");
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

/// Gives the pod a job of its own.
fn alone(pod: &Arc<Pod>) -> Step {
    assign(pod, &new_id(pod), 0, &Arc::new(Layout::new([&pod.request])))
}

/// An operator added it to a gang that was whole, and it has a job of its own.
fn is_extra(pod: &Pod) -> bool {
    pod.request.membership.is_elastic && pod.layout().size() < pod.request.gang_size().min(2)
}

fn comes_late(pod: &Pod) -> bool {
    pod.request.membership.comes_late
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

fn difference(a: &Pod, b: &Pod) -> Option<Reason> {
    // An edit of one member is for the whole job, and a replacement comes without it.
    let is_edited = a.annotations.edit.is_some() || b.annotations.edit.is_some();
    let may_differ = |key| is_edited && !a.request.is_enforced(key) && !b.request.is_enforced(key);
    let unedited = |Pod { request, .. }: &Pod| Request {
        minutes: request.minutes.filter(|_| !may_differ(Key::Time)),
        partition: request.partition.clone().filter(|_| !may_differ(Key::Partition)),
        ..request.clone()
    };
    (!unedited(a).can_share_job_with(&unedited(b))).then(|| {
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
    let mut steps = Vec::from_iter(unlike.iter().filter_map(|pod| match comes_late(pod) {
        true => Some(alone(pod)),
        false => tell(pod, &difference(first, pod)?),
    }));
    let suits = |rank: usize, pod: &Pod| match layout.kept_rank().is_some_and(|kept| kept as usize == rank) {
        true => comes_late(pod) && needs[rank].covers(&pod.request),
        false => !comes_late(pod) && needs[rank].is_that_of(&pod.request),
    };
    let first_index = |member: &&Arc<Pod>| member.index?.checked_sub(member.annotations.rank?);
    let first_index = members.iter().filter_map(first_index).min().unwrap_or(0);
    let left_over = give_ranks(&mut holders, &alike, first_index, suits);
    let gang = first.title();
    for (pod, predecessor) in left_over {
        let why = match predecessor {
            Some((rank, holder)) => format!("pod {} still has rank {rank} of gang {gang}", holder.name),
            // The rank of a member that is on its way out is worth waiting for.
            None if pod.request.membership.is_elastic && members.iter().all(|member| member.is_active()) => {
                steps.push(alone(pod));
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

/// A pod gets its own number, counted from `first_index`, if it can, and else the lowest rank that `suits` it.
fn give_ranks<'a>(
    holders: &mut [Option<&'a Arc<Pod>>],
    pods: &[&'a Arc<Pod>],
    first_index: u32,
    suits: impl Fn(usize, &Pod) -> bool,
) -> Vec<LeftOver<'a>> {
    let (mut left_over, mut unnumbered) = (Vec::new(), Vec::new());
    for &pod in pods {
        let wanted = pod
            .index
            .and_then(|index| Some(index.checked_sub(first_index)? as usize))
            .filter(|rank| *rank < holders.len());
        match wanted.map(|rank| (rank, holders[rank])) {
            Some((rank, None)) if suits(rank, pod) => holders[rank] = Some(pod),
            Some((rank, Some(holder))) if is_predecessor(holder, pod) => {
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

fn is_predecessor(holder: &Pod, pod: &Pod) -> bool {
    let group = |pod: &Pod| pod.origin.as_ref().is_some_and(|origin| origin.group.is_some());
    let is_same_numbering = holder.controller == pod.controller || (group(holder) && group(pod));
    // An operator that adds a pod numbers them anew, so an MPI worker can have the number of the launcher.
    let is_added = pod.request.membership.is_elastic && holder.is_active();
    holder.index == pod.index && is_same_numbering && !is_added
}
