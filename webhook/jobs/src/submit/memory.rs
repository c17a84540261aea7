//! Sizes the job of a gang in which only some members name their memory. `sbatch` takes an amount or gives its default,
//! and cannot add the two.

use common::api::layout::Layout;
use common::api::request::Request;
use common::slurm::ClusterInfo;

/// What `job`, which has its partition, asks for on each node. Nothing if Slurm's default is the whole node.
pub(super) fn for_job(layout: &Layout, job: &Request, info: &ClusterInfo) -> Option<u64> {
    if !layout.is_partly_sized() {
        return job.memory_mib;
    }
    let wanted = layout.memory_with_default(|cpus, gpus| {
        let mut part = Request {
            tasks: 1,
            cpus_per_task: cpus.try_into().unwrap_or(u32::MAX),
            ..job.clone()
        };
        part.gpus.iter_mut().for_each(|it| it.gres.count = gpus);
        let partitions = info.partitions.iter().filter(|it| job.may_use_partition(&it.name));
        partitions.filter_map(|it| it.default_memory.mib_for(&part)).max()
    })?;
    // The default for all of a node's GPUs is often all of its memory.
    let able = info.nodes.values().filter(|node| node.could_serve(job));
    Some(wanted.min(able.map(|node| node.memory_mib).max().unwrap_or(wanted)))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_default_is_added_to_what_is_named_as_far_as_a_node_has_it() {
        let gpus = json!({ "gres": { "name": "gpu", "count": 4 }, "resource": "", "variable": "", "shares": {} });
        let head: Request = from_value(json!({ "tasks": 1, "cpusPerTask": 1, "memoryMib": 512 })).unwrap();
        let worker: Request = from_value(json!({ "tasks": 1, "cpusPerTask": 2, "gpus": gpus })).unwrap();
        let layout = Layout::new([&head, &worker]);
        let asked = |default: &str| {
            let node = "NodeName=n CPUTot=8 RealMemory=8000 Gres=gpu:4 State=IDLE Partitions=main";
            let info = ClusterInfo::parse(node, &format!("PartitionName=main State=UP {default}"));
            for_job(&layout, &layout.job_request(&head), &info)
        };
        assert_eq!(
            [
                "DefMemPerCPU=64",
                "JobDefaults=DefMemPerGPU=2000",
                "DefMemPerNode=UNLIMITED"
            ]
            .map(asked),
            [Some(640), Some(8000), None]
        );
    }
}
