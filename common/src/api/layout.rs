//! Lays a gang's members out on the nodes of one ordinary job, whose nodes are all of one size.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use serde::{Deserialize, Serialize};

use super::request::{Gang, Gpus, Membership, Request};
use crate::units::Gres;

/// What a light member counts for if it names no memory.
const LIGHT_MEMORY_MIB: u64 = 512;

/// What one member asks for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Need {
    cpus: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpus: Option<Gres>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    gres: Vec<Gres>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_head: bool,
}

impl Need {
    fn of(request: &Request) -> Self {
        Self {
            cpus: request.cpus(),
            memory_mib: request.memory_mib,
            gpus: request.gpus.as_ref().map(|gpus| gpus.gres.clone()),
            gres: request.gres.clone(),
            is_head: request.membership.is_head && request.gpus.is_none(),
        }
    }

    /// A gang of the first release does not know its head.
    pub fn is_that_of(&self, request: &Request) -> bool {
        let need = Self::of(request);
        *self
            == Self {
                is_head: need.is_head && self.is_head,
                ..need
            }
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
}

/// A member's part of the job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Slot {
    /// Among the job's nodes.
    pub node: usize,
    /// Among the job's GPUs on that node.
    pub first_gpu: u64,
    /// Of the job's memory on that node, if other members are there too.
    pub memory: Option<Fraction>,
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
        let mut layout = Self::default();
        for member in members {
            layout.pods_per_node = layout.pods_per_node.max(member.pods_per_node());
            match (layout.needs.last_mut(), Need::of(member)) {
                (Some((count, last)), need) if *last == need => *count += 1,
                (_, need) => layout.needs.push((1, need)),
            }
        }
        layout
    }

    pub fn of_alike(member: &Request, size: u32) -> Self {
        Self {
            pods_per_node: member.pods_per_node(),
            needs: vec![(size, Need::of(member))],
        }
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

    /// Otherwise the job gets Slurm's default.
    fn names_memory(&self) -> bool {
        let is_light = self.is_light();
        self.needs
            .iter()
            .all(|(_, need)| need.memory_mib.is_some() || is_light(need))
    }

    /// By rank.
    pub fn slots(&self) -> Vec<Slot> {
        let names_memory = self.names_memory();
        let weight = |need: &Need| if names_memory { need.counted_mib() } else { need.cpus };
        let mut slots = BTreeMap::new();
        for (node, members) in self.by_node().into_iter().enumerate() {
            let (whole, mut first_gpu) = (sum(members.iter().map(|(_, need)| weight(need))), 0);
            for (rank, need) in &members {
                let part = weight(need);
                let memory = (members.len() > 1).then_some(Fraction { part, whole });
                slots.insert(
                    *rank,
                    Slot {
                        node,
                        first_gpu,
                        memory,
                    },
                );
                first_gpu = first_gpu.saturating_add(need.gpu_count());
            }
        }
        slots.into_values().collect()
    }

    /// What to ask of Slurm: as for a gang of one pod a node, with the most of each resource that any node needs.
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
        let gpus = self.needs.iter().find_map(|(_, need)| need.gpus.clone());
        let others = self.needs.iter().flat_map(|(_, need)| &need.gres);
        let others = BTreeMap::from_iter(others.map(|gres| ((&gres.name, &gres.kind), gres)));
        Request {
            tasks: 1,
            cpus_per_task: most(&|need| need.cpus).try_into().unwrap_or(u32::MAX),
            memory_mib: self.names_memory().then(|| most(&Need::counted_mib)),
            gpus: gpus.map(|gres| Gpus {
                gres: Gres {
                    count: most(&Need::gpu_count),
                    ..gres
                },
                resource: String::new(),
                variable: String::new(),
                shares: BTreeMap::new(),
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

    #[test]
    fn a_member_with_no_gpu_takes_no_node_and_every_node_has_room_for_it() {
        let (head, worker) = (member(2, Some(100), 0), member(8, Some(300), 4));
        let gang = [&head, &worker, &worker];
        assert_eq!(job(&gang), "10 CPUs, 400 MiB, 4 GPUs, in gang g of 2");
        assert_eq!(places(&gang), [(0, 4), (0, 0), (1, 0)]);
        let slots = Layout::new(gang).slots();
        assert_eq!(
            Vec::from_iter(slots.iter().map(|slot| slot.memory.map(|it| it.of(400)))),
            [Some(100), Some(300), None]
        );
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
        assert_eq!(job(&[&head, &worker, &worker]), "4 CPUs, in gang g of 3");
        head.membership.is_head = true;
        assert_eq!(job(&[&head, &worker, &worker]), "5 CPUs, 1536 MiB, in gang g of 2");
        assert_eq!(job(&[&head]), "1 CPU, in gang g of 1");
    }
}
