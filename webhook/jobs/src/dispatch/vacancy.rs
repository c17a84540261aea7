//! What could start on each of Slurm's nodes now. No I/O and no clock.

use std::collections::{HashMap, HashSet};

use common::api::request::{Request, SlurmOption};
use common::slurm::{self, ClusterInfo};
use common::units::{Gres, hostlist};

/// Slurm's nodes as last read, with what has been promised since.
#[derive(Debug, Clone)]
pub struct Vacancies<'a> {
    info: &'a ClusterInfo,
    promised: HashMap<&'a str, slurm::Node>,
    /// Those for which a job waits. Whether another may go before it, only Slurm can tell.
    contested: HashSet<&'a str>,
}

impl<'a> Vacancies<'a> {
    /// `rivals` is the answer of `Script::list_rivals`, or nothing if that is not known.
    pub fn new(info: &'a ClusterInfo, rivals: Option<&str>) -> Self {
        let rows = rivals
            .into_iter()
            .flat_map(str::lines)
            .filter_map(|row| row.split_once('|'));
        let rows: Vec<_> = rows
            .map(|(partitions, nodes)| (partitions, hostlist::expand(nodes).unwrap_or_default()))
            .collect();
        let is_wanted = |node: &slurm::Node| {
            rows.iter().any(|(partitions, required)| match required.is_empty() {
                true => partitions.split(',').any(|name| node.is_in(name)),
                false => required.contains(&node.name),
            })
        };
        let contested = info
            .nodes
            .values()
            .filter(|node| rivals.is_none() || node.is_planned || is_wanted(node));
        Self {
            info,
            promised: HashMap::new(),
            contested: contested.map(|node| node.name.as_str()).collect(),
        }
    }

    /// A job for this request waits, for any of the nodes that it may use.
    pub fn contest(&mut self, request: &Request, may_use: impl Fn(&slurm::Node) -> bool) {
        if self.contested.len() < self.info.nodes.len() {
            let wanted = self
                .info
                .nodes
                .values()
                .filter(|node| node.could_serve(request) && may_use(node));
            self.contested.extend(wanted.map(|node| node.name.as_str()));
        }
    }

    pub fn promise(&mut self, node: &'a slurm::Node, request: &Request) {
        let (cpus, memory) = self.needs(node, request);
        let node = self.promised.entry(&node.name).or_insert_with(|| node.clone());
        node.used_cpus = node.used_cpus.saturating_add(cpus);
        node.used_memory_mib = node.used_memory_mib.saturating_add(memory);
        // Which type a request that names none would get is not known, so it counts against each.
        for gres in request.all_gres() {
            if let Some(place) = gpu_for_shards(node, gres) {
                node.shards[place].used += gres.count;
            }
            let kinds = node
                .gres
                .iter()
                .filter(|own| gres.count_in(std::slice::from_ref(own)) > 0);
            let used: Vec<_> = kinds
                .map(|own| Gres {
                    count: gres.count,
                    ..own.clone()
                })
                .collect();
            node.used_gres.extend(used);
        }
    }

    pub fn could_start(&self, node: &slurm::Node, request: &Request) -> bool {
        let node = self.promised.get(node.name.as_str()).unwrap_or(node);
        let (cpus, memory) = self.needs(node, request);
        let is_free = |gres: &Gres| {
            let shared = if gres.name == Gres::GPU { node.shared_gpus() } else { 0 };
            let used = gres.count_in(&node.used_gres).saturating_add(shared);
            gres.count <= gres.count_in(&node.gres).saturating_sub(used)
                && (!gres.is_shard() || gpu_for_shards(node, gres).is_some())
        };
        let is_up = |it: &&slurm::Partition| it.is_up && node.is_in(&it.name);
        takes_jobs(node, request)
            && self.partitions(node, request).iter().any(is_up)
            && !self.contested.contains(node.name.as_str())
            && cpus <= node.cpus.saturating_sub(node.used_cpus)
            && memory <= node.memory_mib.saturating_sub(node.used_memory_mib)
            && request.all_gres().all(is_free)
    }

    /// Lower for the node that a job should get first: by its weight, its free GPUs and CPUs, and its position.
    pub fn rank(&self, node: &slurm::Node) -> (u32, u64, u64, usize) {
        let node = self.promised.get(node.name.as_str()).unwrap_or(node);
        let gpus = |gres: &[Gres]| {
            let gpus = gres.iter().filter(|it| it.name == Gres::GPU);
            gpus.fold(0, |sum, it| it.count.saturating_add(sum))
        };
        let free_gpus = gpus(&node.gres).saturating_sub(gpus(&node.used_gres));
        let free_cpus = node.cpus.saturating_sub(node.used_cpus);
        (node.weight, free_gpus, free_cpus, node.position)
    }

    /// Those that the request names, or else the one that it would get on this node.
    fn partitions(&self, node: &slurm::Node, request: &Request) -> Vec<&'a slurm::Partition> {
        match request.partition {
            Some(_) => Vec::from_iter(
                self.info
                    .partitions
                    .iter()
                    .filter(|it| request.may_use_partition(&it.name)),
            ),
            None => Vec::from_iter(self.info.partition_for_request(request, &[node])),
        }
    }

    /// CPUs and MiB. Where Slurm's default is the whole node's memory, or it counts none, any that is used is too much.
    fn needs(&self, node: &slurm::Node, request: &Request) -> (u64, u64) {
        let by_default = || self.partitions(node, request).first()?.default_memory.mib_for(request);
        let whole = if node.used_memory_mib > 0 { node.memory_mib } else { 0 };
        let cpus = if request.exclusive { node.cpus } else { request.cpus() };
        (cpus, request.memory_mib.or_else(by_default).unwrap_or(whole))
    }
}

/// The place of a GPU that has these shards free. By default Slurm takes a job's shards from one GPU.
fn gpu_for_shards(node: &slurm::Node, gres: &Gres) -> Option<usize> {
    let mut of_type = node
        .open_shards()
        .filter(|(_, gpu)| gres.kind.is_none() || gres.kind == gpu.kind);
    Some(of_type.find(|(_, gpu)| gres.is_shard() && gres.count <= gpu.free())?.0)
}

/// It is not drained or down, and is reserved exactly if the request names a reservation.
pub fn takes_jobs(node: &slurm::Node, request: &Request) -> bool {
    let wanted = request.options.get(&SlurmOption::Reservation);
    // Slurm 22.05 does not tell whose the reservation is.
    let is_theirs = node.reservation.as_ref().is_none_or(|name| Some(name) == wanted);
    node.available && node.is_reserved == wanted.is_some() && is_theirs
}
