//! Describes the job to submit for a pod, or for a gang.

use super::Pod;
use crate::slurm::sbatch::{Nodes, Submission};
use crate::slurm::{self, ClusterInfo};

/// For a pod that has its node.
pub fn on_node(pod: &Pod, node: &slurm::Node, info: &ClusterInfo, installation: &str) -> Option<Submission> {
    let partition = info
        .partition_for_request(&pod.request, &[node])
        .map(|partition| partition.name.clone());
    of(&[pod], partition, Nodes::Exactly(node.name.clone()), installation)
}

/// `partition` is used if the pods name none.
pub fn of(members: &[&Pod], partition: Option<String>, nodes: Nodes, installation: &str) -> Option<Submission> {
    let first = members.first()?;
    let name = first.job_name(installation)?;
    let mut request = first.job_request();
    request.partition = request.partition.or(partition);
    Some(Submission {
        name,
        pods: members.iter().map(|member| member.uid.clone()).collect(),
        comment: format!("{}/{}", first.namespace, first.title()),
        request,
        nodes,
    })
}
