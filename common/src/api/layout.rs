//! Lays a gang's members out on the nodes of one ordinary job, whose nodes are all of one size.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use serde::{Deserialize, Serialize};

use super::request::{Gang, Gpus, Membership, Request};
use crate::units::Gres;

/// What a light member counts for if it names no memory.
const LIGHT_MEMORY_MIB: u64 = 512;
/// For a member that names no memory, where the others leave none.
const SMALLEST_MEMORY_MIB: u64 = 64;

/// What one member asks for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Need {
    cpus: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    requested_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpus: Option<Gres>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    gres: Vec<Gres>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_head: bool,
}

impl Need {
    pub fn of(request: &Request) -> Self {
        Self {
            cpus: request.cpus(),
            memory_mib: request.memory_mib,
            requested_mib: request.membership.requested_mib,
            gpus: request.gpus.as_ref().map(|gpus| gpus.gres.clone()),
            gres: request.gres.clone(),
            is_head: request.membership.is_head && request.gpus.is_none(),
        }
    }

    /// A gang of the first release does not know its head.
    pub fn is_that_of(&self, request: &Request) -> bool {
        let need = Self::of(request);
        let requested = |need: &Self| need.requested_mib.or(need.memory_mib);
        (need.cpus, &need.gpus, &need.gres) == (self.cpus, &self.gpus, &self.gres)
            && requested(&need) == requested(self)
            && (need.is_head || !self.is_head)
    }

    /// With what a pod has gained over its template, as from a LimitRange or another webhook's sidecar.
    pub fn grown_like(self, template: &Request, pod: &Request) -> Self {
        let gained = pod
            .memory_mib
            .unwrap_or(0)
            .saturating_sub(template.memory_mib.unwrap_or(0));
        Self {
            cpus: self.cpus.saturating_add(pod.cpus().saturating_sub(template.cpus())),
            memory_mib: Some(self.memory_mib.unwrap_or(0).saturating_add(gained)).filter(|mib| *mib > 0),
            ..self
        }
    }

    /// For a place that was sized by a template, which need not be just what its pod asks for.
    pub fn covers(&self, request: &Request) -> bool {
        let need = Self::of(request);
        (&need.gpus, &need.gres) == (&self.gpus, &self.gres)
            && need.cpus <= self.cpus
            && need.memory_mib <= self.memory_mib
    }

    fn gpu_count(&self) -> u64 {
        self.gpus.as_ref().map_or(0, |gpus| gpus.count)
    }

    fn counted_mib(&self) -> u64 {
        self.memory_mib.unwrap_or(LIGHT_MEMORY_MIB)
    }
}

/// Members carry this as JSON, so a field may be added with a default, and never renamed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Layout {
    pods_per_node: u32,
    /// By rank, each need with the number of members in a row that have it.
    needs: Vec<(u32, Need)>,
    /// The last rank is for a launcher that comes once the others run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    keeps_place: bool,
}

/// A member's part of the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Slot {
    /// Among the job's nodes.
    pub node: usize,
    /// Among the job's GPUs on that node.
    pub first_gpu: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fraction {
    pub part: u64,
    pub whole: u64,
}

impl Fraction {
    pub fn of(self, amount: u64) -> u64 {
        let share = u128::from(amount) * u128::from(self.part) / u128::from(self.whole.max(1));
        share.try_into().unwrap_or(amount)
    }
}

impl Layout {
    /// The members are in the order of their ranks.
    pub fn new<'a>(members: impl IntoIterator<Item = &'a Request>) -> Self {
        Self::of_runs(members.into_iter().map(|member| (1, member)))
    }

    /// Each request stands for so many members in a row.
    pub fn of_runs<'a>(runs: impl IntoIterator<Item = (u32, &'a Request)>) -> Self {
        let mut layout = Self::default();
        for (members, request) in runs {
            layout.pods_per_node = layout.pods_per_node.max(request.pods_per_node());
            layout.push(members, Need::of(request));
        }
        layout
    }

    pub fn of_alike(member: &Request, size: u32) -> Self {
        Self::of_runs([(size, member)])
    }

    pub fn with_kept_place(mut self, need: Option<&Need>) -> Self {
        self.keeps_place = need.is_some();
        need.into_iter().for_each(|need| self.push(1, need.clone()));
        self
    }

    fn push(&mut self, members: u32, need: Need) {
        match self.needs.last_mut() {
            Some((count, last)) if *last == need => *count = count.saturating_add(members),
            _ => self.needs.push((members, need)),
        }
    }

    pub fn kept_rank(&self) -> Option<u32> {
        self.keeps_place.then(|| self.size().saturating_sub(1))
    }

    /// How many members must be there before the job may start.
    pub fn size_at_start(&self) -> u32 {
        self.kept_rank().unwrap_or_else(|| self.size())
    }

    pub fn size(&self) -> u32 {
        self.needs.iter().fold(0, |sum, (count, _)| sum.saturating_add(*count))
    }

    /// By rank.
    pub fn needs(&self) -> impl Iterator<Item = &Need> {
        self.needs
            .iter()
            .flat_map(|(count, need)| repeat_n(need, *count as usize))
    }

    /// Whether each member has a node to itself, and all that the job holds there.
    pub fn is_plain(&self) -> bool {
        self.needs.len() <= 1 && self.pods_per_node.min(self.size()) <= 1
    }

    /// Tells the members that need no node of their own.
    fn is_light(&self) -> impl Fn(&Need) -> bool {
        let has_gpus = self.needs.iter().any(|(_, need)| need.gpus.is_some());
        let has_workers = self.needs.iter().any(|(_, need)| !need.is_head);
        move |need| need.gpus.is_none() && (has_gpus || (need.is_head && has_workers))
    }

    pub fn nodes(&self) -> u32 {
        let is_light = self.is_light();
        let heavy = self.needs.iter().filter(|(_, need)| !is_light(need));
        let heavy = heavy.fold(0u32, |sum, (count, _)| sum.saturating_add(*count));
        heavy.div_ceil(self.pods_per_node.max(1)).max(1)
    }

    /// Each node's members, with their ranks. The light ones are dealt out in turn.
    fn by_node(&self) -> Vec<Vec<(usize, &Need)>> {
        let is_light = self.is_light();
        let (light, heavy): (Vec<_>, Vec<_>) = self.needs().enumerate().partition(|(_, need)| is_light(need));
        let mut nodes = Vec::from_iter(heavy.chunks(self.pods_per_node.max(1) as usize).map(Vec::from));
        for (member, node) in light.into_iter().zip((0..nodes.len()).cycle()) {
            nodes[node].push(member);
        }
        nodes
    }

    /// Otherwise some member gets Slurm's default.
    fn names_memory(&self) -> bool {
        let is_light = self.is_light();
        self.needs
            .iter()
            .all(|(_, need)| need.memory_mib.is_some() || is_light(need))
    }

    /// Whether some members name their memory, and others leave theirs to Slurm's default.
    pub fn is_partly_sized(&self) -> bool {
        !self.names_memory() && self.needs.iter().any(|(_, need)| need.memory_mib.is_some())
    }

    /// The memory that is set aside for these members of a partly sized gang, and those who are left to the default.
    fn split_by_size<'a>(&self, members: &[(usize, &'a Need)]) -> (u64, Vec<&'a Need>) {
        let is_light = self.is_light();
        let needs = members.iter().map(|(_, need)| *need);
        let (sized, others): (Vec<_>, Vec<_>) = needs.partition(|need| need.memory_mib.is_some() || is_light(need));
        (sum(sized.into_iter().map(Need::counted_mib)), others)
    }

    /// What a partly sized gang needs on its fullest node. `default_mib` gives Slurm's default for so many CPUs and GPUs,
    /// or nothing if that is the whole node.
    pub fn memory_with_default(&self, default_mib: impl Fn(u64, u64) -> Option<u64>) -> Option<u64> {
        self.by_node().iter().try_fold(0, |most, members| {
            let (set_aside, others) = self.split_by_size(members);
            let total = |amount: fn(&Need) -> u64| sum(others.iter().copied().map(amount));
            let default = match others.is_empty() {
                true => 0,
                false => default_mib(total(|need| need.cpus), total(Need::gpu_count))?,
            };
            Some(set_aside.saturating_add(default).max(most))
        })
    }

    /// A member's part of the `held_mib` that the job has on its node, or nothing if it has all of that.
    pub fn memory_of(&self, rank: usize, held_mib: u64) -> Option<Fraction> {
        if self.is_plain() {
            return None;
        }
        let need = self.needs().nth(rank)?;
        let mut nodes = self.by_node().into_iter();
        let members = nodes.find(|members| members.iter().any(|(other, _)| *other == rank))?;
        let by_weight = |weight: fn(&Need) -> u64| Fraction {
            part: weight(need),
            whole: sum(members.iter().map(|(_, need)| weight(need))),
        };
        if !self.is_partly_sized() {
            let weight = if self.names_memory() {
                Need::counted_mib
            } else {
                |need: &Need| need.cpus
            };
            return (members.len() > 1).then(|| by_weight(weight));
        }
        let (set_aside, others) = self.split_by_size(&members);
        let part = if others.contains(&need) {
            let whole = sum(others.iter().map(|need| need.cpus));
            let rest = held_mib.saturating_sub(set_aside);
            Fraction { part: need.cpus, whole }.of(rest).max(SMALLEST_MEMORY_MIB)
        } else if others.is_empty() {
            by_weight(Need::counted_mib).of(held_mib).max(need.counted_mib())
        } else {
            need.counted_mib()
        };
        // Slurm shows no memory where it does not hand that out.
        (held_mib > 0 && part != held_mib).then_some(Fraction { part, whole: held_mib })
    }

    /// By rank.
    pub fn slots(&self) -> Vec<Slot> {
        let mut slots = BTreeMap::new();
        for (node, members) in self.by_node().into_iter().enumerate() {
            let mut first_gpu = 0;
            for (rank, need) in members {
                slots.insert(rank, Slot { node, first_gpu });
                first_gpu = first_gpu.saturating_add(need.gpu_count());
            }
        }
        slots.into_values().collect()
    }

    /// The GPUs of all its members together.
    pub fn gpus(&self) -> Option<Gres> {
        let each = self.needs.iter();
        let count = sum(each.map(|(members, need)| need.gpu_count().saturating_mul((*members).into())));
        let gres = self.needs.iter().find_map(|(_, need)| need.gpus.clone())?;
        Some(Gres { count, ..gres })
    }

    /// What to ask of Slurm: as for a gang of one pod a node, with the most of each resource that any node needs.
    /// If it [is partly sized](Self::is_partly_sized), the memory is only what its members name.
    pub fn job_request(&self, member: &Request) -> Request {
        let gang = member.gang.clone().map(|gang| Gang {
            size: self.nodes(),
            ..gang
        });
        let job = Request {
            gang,
            membership: Membership::default(),
            ..member.clone()
        };
        if self.is_plain() {
            return job;
        }
        let nodes = self.by_node();
        let most = |amount: &dyn Fn(&Need) -> u64| {
            let sums = nodes
                .iter()
                .map(|members| sum(members.iter().map(|(_, need)| amount(need))));
            sums.max().unwrap_or(0)
        };
        let others = self.needs.iter().flat_map(|(_, need)| &need.gres);
        let others = BTreeMap::from_iter(others.map(|gres| ((&gres.name, &gres.kind), gres)));
        Request {
            tasks: 1,
            cpus_per_task: most(&|need| need.cpus).try_into().unwrap_or(u32::MAX),
            memory_mib: match self.names_memory() {
                true => Some(most(&Need::counted_mib)),
                false => Some(most(&|need| need.memory_mib.unwrap_or(0))).filter(|mib| *mib > 0),
            },
            gpus: self.gpus().map(|gres| Gpus {
                gres: Gres {
                    count: most(&Need::gpu_count),
                    ..gres
                },
                resource: String::new(),
                variable: String::new(),
                shares: BTreeMap::new(),
                claims: Vec::new(),
            }),
            gres: Vec::from_iter(others.into_values().map(|gres| Gres {
                count: most(&|need| gres.count_in(&need.gres)),
                ..gres.clone()
            })),
            ..job
        }
    }
}

fn sum(amounts: impl Iterator<Item = u64>) -> u64 {
    amounts.fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn member(cpus: u32, memory_mib: Option<u64>, gpus: u32) -> Request {
        let gpus = (gpus > 0)
            .then(|| json!({ "gres": { "name": "gpu", "count": gpus }, "resource": "", "variable": "", "shares": {} }));
        let gang = json!({ "name": "g", "size": 9 });
        from_value(json!({ "tasks": 1, "cpusPerTask": cpus, "memoryMib": memory_mib, "gpus": gpus, "gang": gang }))
            .unwrap()
    }

    fn job(members: &[&Request]) -> String {
        Layout::new(members.iter().copied()).job_request(members[0]).to_string()
    }

    fn places(members: &[&Request]) -> Vec<(usize, u64)> {
        let slots = Layout::new(members.iter().copied()).slots();
        slots.iter().map(|slot| (slot.node, slot.first_gpu)).collect()
    }

    fn shares(members: &[&Request], held_mib: u64) -> Vec<u64> {
        let layout = Layout::new(members.iter().copied());
        let share = |rank| layout.memory_of(rank, held_mib).map_or(held_mib, |it| it.of(held_mib));
        (0..members.len()).map(share).collect()
    }

    #[test]
    fn a_member_that_names_its_memory_gets_it_beside_one_that_takes_the_default() {
        let (head, worker) = (member(1, Some(512), 0), member(2, None, 1));
        let gang = [&head, &worker, &worker];
        let layout = Layout::new(gang);
        assert_eq!(layout.memory_with_default(|cpus, _| Some(64 * cpus)), Some(640));
        assert_eq!(shares(&gang, 640), [512, 128, 640]);
        assert_eq!(layout.memory_with_default(|_, _| None), None);
        assert_eq!(shares(&gang, 64_000), [512, 63_488, 64_000]);
    }

    #[test]
    fn no_member_gets_less_than_it_named_from_a_job_that_was_queued_with_the_default() {
        let (head, worker) = (member(1, Some(512), 0), member(1, None, 1));
        assert_eq!(shares(&[&head, &worker], 128), [512, 64]);
        assert_eq!(shares(&[&head, &member(1, None, 0)], 64), [512, 64]);
    }

    #[test]
    fn a_member_with_no_gpu_takes_no_node_and_every_node_has_room_for_it() {
        let (head, worker) = (member(2, Some(100), 0), member(8, Some(300), 4));
        let gang = [&head, &worker, &worker];
        assert_eq!(job(&gang), "10 CPUs, 400 MiB, 4 GPUs, in gang g of 2");
        assert_eq!(places(&gang), [(0, 4), (0, 0), (1, 0)]);
        assert_eq!(shares(&gang, 400), [100, 300, 400]);
        assert_eq!(
            job(&[&head, &head, &head, &worker, &worker]),
            "12 CPUs, 500 MiB, 4 GPUs, in gang g of 2"
        );
    }

    #[test]
    fn members_that_share_a_node_have_gpus_of_their_own() {
        let mut half = member(1, None, 2);
        half.membership.pods_per_node = Some(2);
        assert_eq!(job(&[&half; 3]), "2 CPUs, 4 GPUs, in gang g of 2");
        assert_eq!(places(&[&half; 4]), [(0, 0), (0, 2), (1, 0), (1, 2)]);
    }

    #[test]
    fn where_none_has_a_gpu_only_an_operators_head_is_light() {
        let (mut head, worker) = (member(1, None, 0), member(4, Some(1024), 0));
        assert_eq!(job(&[&head, &worker, &worker]), "4 CPUs, 1024 MiB, in gang g of 3");
        head.membership.is_head = true;
        assert_eq!(job(&[&head, &worker, &worker]), "5 CPUs, 1536 MiB, in gang g of 2");
        assert_eq!(job(&[&head]), "1 CPU, in gang g of 1");
    }
}
