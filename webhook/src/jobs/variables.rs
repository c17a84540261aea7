//! The variables that containers get. Admission names them, and the grant gives their values.

use common::request::Request;
use common::slurm::{Allocation, Job};

/// `torchrun`'s default.
const MASTER_PORT: u16 = 29500;

pub struct Facts<'a> {
    pub request: &'a Request,
    pub job: &'a Job,
    pub allocation: &'a Allocation,
    pub cluster: &'a str,
    pub node: &'a str,
    pub rank: u32,
    pub master: &'a str,
}

type Variable = (&'static str, fn(&Facts<'_>) -> String);

const FOR_ALL: &[Variable] = &[
    ("SLURM_JOB_ID", |facts| facts.job.id.to_string()),
    ("SLURM_JOBID", |facts| facts.job.id.to_string()),
    ("SLURM_JOB_NAME", |facts| facts.job.name.to_string()),
    ("SLURM_JOB_USER", |facts| facts.job.user.clone()),
    ("SLURM_JOB_ACCOUNT", |facts| facts.allocation.account.clone()),
    ("SLURM_JOB_PARTITION", |facts| facts.allocation.partition.clone()),
    ("SLURM_JOB_QOS", |facts| facts.allocation.qos.clone()),
    ("SLURM_CLUSTER_NAME", |facts| facts.cluster.to_owned()),
    ("SLURM_JOB_NODELIST", |facts| facts.job.nodes.clone()),
    ("SLURM_JOB_NUM_NODES", |facts| facts.request.nodes().to_string()),
    ("SLURM_NNODES", |facts| facts.request.nodes().to_string()),
    ("SLURM_NODEID", |facts| facts.rank.to_string()),
    ("SLURMD_NODENAME", |facts| facts.node.to_owned()),
    ("SLURM_NTASKS", |facts| facts.request.tasks.saturating_mul(facts.request.nodes()).to_string()),
    ("SLURM_PROCID", |facts| facts.request.tasks.saturating_mul(facts.rank).to_string()),
    ("SLURM_LOCALID", |_| "0".to_owned()),
    ("SLURM_CPUS_PER_TASK", |facts| facts.request.cpus_per_task.to_string()),
    ("SLURM_CPUS_ON_NODE", |facts| facts.allocation.cpus.to_string()),
    ("SLURM_MEM_PER_NODE", |facts| facts.allocation.memory_mib.to_string()),
];

const WITH_GPUS: &[Variable] = &[
    ("SLURM_GPUS_ON_NODE", |facts| facts.request.gpu_count().to_string()),
    ("SLURM_JOB_GPUS", |facts| {
        let indexes = facts.request.gpus.iter().flat_map(|gpus| facts.allocation.indexes(&gpus.gres));
        indexes.map(|index| index.to_string()).collect::<Vec<_>>().join(",")
    }),
];

const IN_A_GANG: &[Variable] = &[
    ("RANK", |facts| facts.rank.to_string()),
    ("NODE_RANK", |facts| facts.rank.to_string()),
    ("WORLD_SIZE", |facts| facts.request.nodes().to_string()),
    ("MASTER_ADDR", |facts| facts.master.to_owned()),
    ("MASTER_PORT", |_| MASTER_PORT.to_string()),
];

fn of(request: &Request) -> impl Iterator<Item = &'static Variable> + use<> {
    let groups = [(FOR_ALL, true), (WITH_GPUS, request.gpus.is_some()), (IN_A_GANG, request.gang.is_some())];
    groups.into_iter().filter(|(_, applies)| *applies).flat_map(|(group, _)| group)
}

pub fn names(request: &Request) -> impl Iterator<Item = &'static str> + use<> {
    of(request).map(|(name, _)| *name)
}

pub fn all_names() -> impl Iterator<Item = &'static str> {
    [FOR_ALL, WITH_GPUS, IN_A_GANG].into_iter().flatten().map(|(name, _)| *name)
}

pub fn values(facts: &Facts<'_>) -> Vec<(&'static str, String)> {
    of(facts.request).map(|(name, value)| (*name, value(facts))).collect()
}
