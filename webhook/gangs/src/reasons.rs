//! Why a gang's pods cannot have their job.

use std::collections::HashMap;
use std::sync::Arc;

use common::api::keys::Key;
use common::api::layout::Layout;
use common::api::request::Request;
use common::api::{Reason, ReasonCode};
use common::k8s::Pod;
use common::text::count;

const HOSTNAME: &str = "kubernetes.io/hostname";

pub fn other_gates(pod: &Pod) -> Option<Reason> {
    let gates = &pod.gated.as_ref()?.other_gates;
    let why = "the pod joins Slurm's queue when its other scheduling gates are lifted";
    (!gates.is_empty()).then(|| Reason::new(ReasonCode::OtherGates, format!("{why}: {}", gates.join(", "))))
}

pub fn incomplete(member: &Pod, missing: usize) -> Reason {
    lacking(member, missing, member.layout().size_at_start() as usize)
}

pub(crate) fn lacking(member: &Pod, missing: usize, size: usize) -> Reason {
    let (gang, missing) = (member.title(), count(missing as u64, "more pod"));
    let why = format!("gang {gang} waits for {missing} of {size}");
    Reason::new(ReasonCode::GangIncomplete, why)
}

/// Members may differ in size, and in nothing that is the whole job's.
pub(crate) fn difference(a: &Pod, b: &Pod) -> Option<Reason> {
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

/// Slurm picks which member gets which node, so it cannot follow Kueue's choice for each.
pub(crate) fn against_kueue(members: &[&Arc<Pod>], layout: &Layout) -> Option<String> {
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
