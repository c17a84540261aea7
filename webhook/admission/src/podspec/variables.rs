//! The variables that containers get. Admission names them, and the grant gives their values.

use common::Epoch;
use common::api::request::Request;
use common::slurm::{Allocation, Job};
use common::units::hostlist;
use serde_json::Value;

use super::json::{list, text};

/// `torchrun`'s default.
const MASTER_PORT: u16 = 29500;
/// Slurm ends a job with no time limit a year after its start, though `squeue` then prints no end.
const NO_LIMIT_SECONDS: Epoch = 365 * 24 * 60 * 60;
/// Open MPI's words for "any component but Slurm's".
const NOT_SLURM: &str = "^slurm";

const NTASKS: &str = "SLURM_NTASKS";
const NTASKS_PER_NODE: &str = "SLURM_NTASKS_PER_NODE";

pub struct VariableInputs<'a> {
    pub request: &'a Request,
    pub job: &'a Job,
    pub allocation: &'a Allocation,
    pub cluster: &'a str,
    pub node: &'a str,
    pub rank: u32,
    pub master: &'a str,
}

type Variable = (&'static str, fn(&VariableInputs<'_>) -> String);

const FOR_ALL: &[Variable] = &[
    ("SLURM_JOB_ID", |granted| granted.job.id.to_string()),
    ("SLURM_JOBID", |granted| granted.job.id.to_string()),
    ("SLURM_JOB_NAME", |granted| granted.job.name.to_string()),
    ("SLURM_JOB_USER", |granted| granted.job.user.clone()),
    ("SLURM_JOB_ACCOUNT", |granted| granted.allocation.account.clone()),
    ("SLURM_JOB_PARTITION", |granted| granted.allocation.partition.clone()),
    ("SLURM_JOB_QOS", |granted| granted.allocation.qos.clone()),
    ("SLURM_CLUSTER_NAME", |granted| granted.cluster.to_owned()),
    ("SLURM_JOB_NODELIST", |granted| granted.job.nodes.clone()),
    ("SLURM_JOB_NUM_NODES", |granted| {
        let nodes = granted
            .request
            .gang
            .as_ref()
            .and_then(|_| hostlist::expand(&granted.job.nodes));
        nodes.map_or(1, |nodes| nodes.len()).to_string()
    }),
    // Frameworks read these two, and to them each pod is a node.
    ("SLURM_NNODES", |granted| granted.request.gang_size().to_string()),
    ("SLURM_NODEID", |granted| granted.rank.to_string()),
    ("SLURMD_NODENAME", |granted| granted.node.to_owned()),
    (NTASKS, |granted| {
        granted
            .request
            .tasks
            .saturating_mul(granted.request.gang_size())
            .to_string()
    }),
    ("SLURM_PROCID", |granted| {
        granted.request.tasks.saturating_mul(granted.rank).to_string()
    }),
    ("SLURM_LOCALID", |_| "0".to_owned()),
    ("SLURM_CPUS_PER_TASK", |granted| {
        granted.request.cpus_per_task.to_string()
    }),
    ("SLURM_CPUS_ON_NODE", |granted| granted.allocation.cpus.to_string()),
    ("SLURM_MEM_PER_NODE", |granted| {
        granted.allocation.memory_mib.to_string()
    }),
    ("SLURM_JOB_START_TIME", |granted| {
        granted.job.start.map(|start| start.to_string()).unwrap_or_default()
    }),
    ("SLURM_JOB_END_TIME", |granted| {
        end_time(granted.job).map(|end| end.to_string()).unwrap_or_default()
    }),
    // An `mpirun` that sees `SLURM_JOBID` would take the job's nodes for its hosts, and start its ranks with `srun`.
    // The first two are for Open MPI 4, and the others for Open MPI 5.
    ("OMPI_MCA_ras", |_| NOT_SLURM.to_owned()),
    ("OMPI_MCA_plm", |_| NOT_SLURM.to_owned()),
    ("PRTE_MCA_ras", |_| NOT_SLURM.to_owned()),
    ("PRTE_MCA_plm", |_| NOT_SLURM.to_owned()),
];

/// Lightning checks its `devices` against this, and then waits for that many processes in each pod. A container starts
/// only one. So with more tasks the variable is left out, and Lightning fails at once where it would hang.
const WITH_ONE_TASK: &[Variable] = &[(NTASKS_PER_NODE, |granted| granted.request.tasks.to_string())];

const WITH_GPUS: &[Variable] = &[
    ("SLURM_GPUS_ON_NODE", |granted| match granted.request.gpu_count() {
        0 => gpu_indexes(granted).len().to_string(),
        whole => whole.to_string(),
    }),
    ("SLURM_JOB_GPUS", |granted| gpu_indexes(granted).join(",")),
];

const WITH_SHARDS: &[Variable] = &[("SLURM_SHARDS_ON_NODE", |granted| {
    granted.request.shard_count().to_string()
})];

fn gpu_indexes(granted: &VariableInputs<'_>) -> Vec<String> {
    let indexes = granted
        .request
        .gpus
        .iter()
        .flat_map(|gpus| granted.allocation.indexes(&gpus.gres));
    indexes.map(|index| index.to_string()).collect()
}

const IN_A_GANG: &[Variable] = &[
    ("RANK", |granted| granted.rank.to_string()),
    ("NODE_RANK", |granted| granted.rank.to_string()),
    ("WORLD_SIZE", |granted| granted.request.gang_size().to_string()),
    ("MASTER_ADDR", |granted| granted.master.to_owned()),
    ("MASTER_PORT", |_| MASTER_PORT.to_string()),
];

/// `torchrun` takes these as the defaults of its options.
const FOR_TORCHRUN: &[Variable] = &[
    ("PET_NNODES", |granted| granted.request.gang_size().to_string()),
    ("PET_NODE_RANK", |granted| granted.rank.to_string()),
    ("PET_NPROC_PER_NODE", |granted| {
        let whole = granted.request.gpus.iter().filter(|gpus| !gpus.gres.is_shard());
        let shares = whole.flat_map(|gpus| gpus.shares.values());
        shares.map(|share| share.count).fold(1, u32::max).to_string()
    }),
    ("PET_MASTER_ADDR", |granted| granted.master.to_owned()),
    ("PET_MASTER_PORT", |_| MASTER_PORT.to_string()),
];

fn is_for_torchrun(name: &str) -> bool {
    FOR_TORCHRUN.iter().any(|(ours, _)| *ours == name)
}

/// Whether the container says for itself how `torchrun` finds the others, or that it is to run alone.
fn sets_up_torchrun(container: &Value, theirs: &[&str]) -> bool {
    let line = list(&container["command"]).iter().chain(list(&container["args"]));
    let words = line.flat_map(|argument| text(argument).split(|c: char| c.is_whitespace() || c == '='));
    let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
    let is_setting = |name: &&str| is_for_torchrun(name) || *name == "PET_STANDALONE" || name.starts_with("PET_RDZV_");
    theirs.iter().any(is_setting)
        || words.contains(&"--standalone")
        || words.windows(2).any(|pair| pair == ["--nnodes", "1"])
}

fn end_time(job: &Job) -> Option<Epoch> {
    job.end.or_else(|| job.start?.checked_add(NO_LIMIT_SECONDS))
}

/// What the grant gives a value. A container may get fewer: see `for_container`.
fn of(request: &Request) -> impl Iterator<Item = &'static Variable> + use<> {
    let groups = [
        (FOR_ALL, true),
        (WITH_ONE_TASK, request.tasks == 1),
        (WITH_GPUS, request.gpus.is_some()),
        (WITH_SHARDS, request.shard_count() > 0),
        (IN_A_GANG, request.gang.is_some()),
        (FOR_TORCHRUN, request.gang.is_some()),
    ];
    groups
        .into_iter()
        .filter(|(_, applies)| *applies)
        .flat_map(|(group, _)| group)
}

/// The names that admission adds to a container.
///
/// To Lightning, `SLURM_NTASKS` means that `srun` has started a process for each GPU, so it starts none. A pod with more
/// GPUs than tasks therefore gets no count of tasks unless it set `ntasks`, as with `sbatch`.
pub(crate) fn for_container(request: &Request, sets_ntasks: bool, container: &Value) -> Vec<&'static str> {
    let theirs = Vec::from_iter(list(&container["env"]).iter().map(|variable| text(&variable["name"])));
    let counts_tasks = sets_ntasks || request.gpu_count() <= request.tasks.into() || theirs.contains(&NTASKS);
    let leaves_torchrun = request.gang.is_some() && sets_up_torchrun(container, &theirs);
    of(request)
        .map(|(name, _)| *name)
        .filter(|name| !theirs.contains(name) && (counts_tasks || ![NTASKS, NTASKS_PER_NODE].contains(name)))
        .filter(|name| !(leaves_torchrun && is_for_torchrun(name)))
        .collect()
}

/// All of the request's, whichever the containers use: a pod of an earlier release refers to `SLURM_NTASKS` in any case.
pub fn values(granted: &VariableInputs<'_>) -> Vec<(&'static str, String)> {
    of(granted.request)
        .map(|(name, value)| (*name, value(granted)))
        .collect()
}
