//! Forms each gang, and mends one that lacks a member.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use common::api::Reason;
use common::api::layout::Layout;
use common::k8s::{Pod, PodState};

use crate::ranks::{self, comes_late};
use crate::reasons::{against_kueue, difference, lacking, other_gates};
use crate::step::{Step, new_id};
use crate::{Reading, Readings, absent, mpi};

type Pods<'a> = Vec<&'a Arc<Pod>>;

/// The steps for the pods that are in no gang's job yet, and for the gangs and MPIJobs that lack a member.
pub fn plan(pods: &[Arc<Pod>], owners: &Readings) -> Vec<Step> {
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
    by_name
        .into_values()
        .flat_map(plan)
        .chain(mpi::plan(pods, owners))
        .collect()
}

/// What the gangs of one name and one origin have in common.
struct Namesakes<'a> {
    finished: Pods<'a>,
    /// How many of the pods have jobs of their own.
    extras: usize,
    /// The last pod whose size of the gang came from its owner.
    newest: Option<&'a Arc<Pod>>,
    /// What that owner has said since.
    owner: Option<Reading>,
    steps: Vec<Step>,
}

impl<'a> Namesakes<'a> {
    fn new(pods: &[&'a Arc<Pod>], owners: &Readings) -> Self {
        let early = pods.iter().copied().filter(|pod| pod.is_active() && !comes_late(pod));
        let is_sized_by_owner =
            |pod: &&Arc<Pod>| pod.request.membership.group.is_some() || pod.request.membership.is_sized_by_job;
        let newest = early.clone().rfind(is_sized_by_owner);
        Self {
            finished: Vec::from_iter(pods.iter().copied().filter(|pod| pod.life == PodState::Finished)),
            extras: early.filter(|pod| is_extra(pod)).count(),
            newest,
            owner: newest.and_then(|pod| owners.of(pod)),
            steps: Vec::new(),
        }
    }

    fn plan(mut self, pods: &[&'a Arc<Pod>]) -> Vec<Step> {
        let (members, newcomers): (Pods<'_>, Pods<'_>) = pods
            .iter()
            .filter(|pod| pod.needs_its_job())
            .partition(|pod| pod.annotations.gang_id.is_some());
        let (blocked, mut ready): (Vec<_>, Vec<_>) = newcomers.into_iter().partition(|pod| other_gates(pod).is_some());
        self.steps.extend(
            blocked
                .into_iter()
                .filter_map(|pod| Some(Step::Wait(pod.clone(), other_gates(pod)?))),
        );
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

    /// How many pods the owner now wants in one job, if it has been asked.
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
                let leaving = members.iter().map(|pod| Step::Leave((*pod).clone()));
                return self.steps.extend(leaving);
            }
        }
        self.steps.extend(ranks::fill(first, members, newcomers));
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
        let stop = |pod: &&Arc<Pod>| Step::Refuse((*pod).clone(), why.to_owned());
        self.steps.extend(pods.iter().map(stop));
    }

    fn tell_all(&mut self, pods: &[&Arc<Pod>], why: &Reason) {
        self.steps
            .extend(pods.iter().map(|pod| Step::Wait((*pod).clone(), why.clone())));
    }

    /// The pods that are left over, and a launcher that comes late, are dealt with once the others have their ranks.
    fn form(&mut self, pods: &[&Arc<Pod>]) {
        let early = Vec::from_iter(pods.iter().copied().filter(|pod| !comes_late(pod)));
        let Some(last) = early.last().or(pods.last()) else {
            return;
        };
        // Its workers have succeeded, so no others will come.
        if early.is_empty() && self.finished.iter().any(|pod| absent::is_done_for_good(pod)) {
            return self.steps.extend(pods.iter().map(|pod| Step::alone(pod)));
        }
        let model = early.iter().find(|pod| pod.request.gpus.is_some()).or(early.first());
        if let Some(why) = early.iter().find_map(|pod| difference(model?, pod)) {
            return self.tell_all(pods, &why);
        }
        let told = last.request.gang_size().saturating_sub(comes_late(last).into());
        let size = self.wanted();
        let size = size.unwrap_or((told as usize).saturating_sub(self.extras).max(1));
        let members = ranks::order(&early, size);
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
            .extend(ranks.map(|(pod, rank)| Step::assign(pod, &gang_id, rank, &layout)));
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
