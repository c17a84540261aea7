//! Which partition to pick for a job that names none.

use std::cmp::Reverse;

use super::{ClusterInfo, Node, Partition};
use crate::api::request::Request;

impl ClusterInfo {
    /// The partition for a job that names none, among those that hold enough of the nodes.
    ///
    /// One whose limits do not fit comes last and is not ruled out: a QOS or a parent account can lift them.
    pub fn partition_for_request(&self, request: &Request, nodes: &[&Node]) -> Option<&Partition> {
        self.ranked_partitions(request, nodes).into_iter().next()
    }

    /// Those to try, best first, where Slurm does not take the job or never starts it in the one that we picked.
    pub fn fallback_partitions(&self, request: &Request, nodes: &[&Node]) -> Vec<&Partition> {
        let mut ranked = self.ranked_partitions(request, nodes);
        ranked.retain(|it| it.is_up && it.allows(request) != Some(false));
        ranked
    }

    /// The values of `--partition` to try, best first, for a job that may run on any of the nodes. Where a partition lacks
    /// some of them, a list that has them comes before it.
    pub fn partition_lists(&self, request: &Request, nodes: &[&Node]) -> Vec<String> {
        let ranked = self.fallback_partitions(request, nodes);
        let mut lists = Vec::new();
        for (place, first) in ranked.iter().enumerate() {
            let mut names = vec![first.name.as_str()];
            // Slurm refuses a list if one of them bars the user, and could pick a scavenger on any node.
            let is_harmless = |it: &&&Partition| it.allows(request) == Some(true) && !self.is_scavenger(it);
            for other in ranked.iter().skip(place).filter(is_harmless) {
                let is_new = |node: &&Node| node.is_in(&other.name) && !names.iter().any(|name| node.is_in(name));
                // The partition's default memory sizes a gang's job.
                if request.gang.is_none() && nodes.iter().any(is_new) {
                    names.push(&other.name);
                }
            }
            lists.extend([names.join(","), first.name.clone()]);
        }
        lists.dedup();
        lists
    }

    fn is_scavenger(&self, partition: &Partition) -> bool {
        let default = self.partitions.iter().find(|it| it.default);
        partition.is_preemptible && partition.tier < default.map_or(1, |default| default.tier)
    }

    fn ranked_partitions(&self, request: &Request, nodes: &[&Node]) -> Vec<&Partition> {
        let needed = request.nodes() as usize;
        let held = |partition: &Partition| {
            nodes
                .iter()
                .filter(|node| node.is_in(&partition.name))
                .take(needed)
                .count()
        };
        let present: Vec<_> = self
            .partitions
            .iter()
            .map(|it| (it, held(it)))
            .filter(|(_, held)| *held > 0)
            .collect();
        // A scavenger's jobs are there to be preempted.
        let preempts = |it: &Partition| {
            let mut others = present.iter();
            others.any(|(other, _)| other.is_preemptible && other.tier < it.tier && !self.is_scavenger(other))
        };
        let able = present
            .iter()
            .filter(|(it, held)| *held == needed && (it.default || !preempts(it)));
        let mut ranked = Vec::from_iter(able.map(|(it, _)| *it));
        ranked.sort_by_key(|it| {
            let allows = it.allows(request);
            let unfit = (allows == Some(false), !it.is_up);
            (
                unfit,
                !it.default,
                allows.is_none(),
                self.is_scavenger(it),
                it.is_preemptible,
                it.tier,
                Reverse(it.most_minutes),
            )
        });
        ranked
    }

    /// Whether a partition that the job could get on this node allows it.
    pub fn has_partition_for(&self, request: &Request, node: &Node) -> bool {
        let allows = |partition: &Partition| partition.allows(request) != Some(false);
        match &request.partition {
            Some(_) => {
                let is_named = |it: &&Partition| node.is_in(&it.name) && request.may_use_partition(&it.name);
                self.partitions.iter().filter(is_named).any(allows)
            }
            None => self.partition_for_request(request, &[node]).is_some_and(allows),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_waits_in_as_many_ordinary_partitions_as_it_takes_to_reach_every_node() {
        let node =
            |(name, partitions)| format!("NodeName={name} State=IDLE CPUTot=1 RealMemory=1 Partitions={partitions}\n");
        let nodes = [("a", "main,same,low"), ("b", "cpu"), ("c", "low"), ("d", "owned")];
        let partitions = [
            "main Default=YES PriorityTier=2",
            "same PriorityTier=2",
            "cpu PriorityTier=2",
            "owned PriorityTier=2 AllowGroups=owners",
            "low PriorityTier=1 PreemptMode=CANCEL",
        ];
        let partitions =
            partitions.map(|it| format!("PartitionName={it} State=UP AllowGroups=ALL AllowAccounts=ALL\n"));
        let info = ClusterInfo::parse(&nodes.map(node).concat(), &partitions.concat());
        let lists = info.partition_lists(&Request::default(), &Vec::from_iter(info.nodes.values()));
        assert_eq!(lists.join(" "), "main,cpu main same,cpu same cpu low owned");
    }
    use crate::api::request::SlurmOption;

    const PARTITIONS: &str = "PartitionName=urgent PriorityTier=10 PreemptMode=CANCEL
PartitionName=scavenger PriorityTier=0 PreemptMode=REQUEUE
PartitionName=debug MaxTime=00:30:00 PreemptMode=CANCEL
PartitionName=physics AllowAccounts=physics MaxTime=7-00:00:00
PartitionName=gold DenyQos=normal State=DOWN
PartitionName=long MaxTime=1-00:00:00 PreemptMode=CANCEL
PartitionName=main Default=YES MaxTime=02:00:00 PreemptMode=CANCEL";

    fn picked(of_node: &str, hours: u32, account: Option<&str>) -> Option<(String, bool)> {
        let node = format!("NodeName=n CPUTot=1 RealMemory=1 State=IDLE Partitions={of_node}");
        let info = ClusterInfo::parse(&node, PARTITIONS);
        let request = Request {
            minutes: Some(hours * 60),
            options: account
                .map(|name| (SlurmOption::Account, name.into()))
                .into_iter()
                .collect(),
            ..Request::default()
        };
        let partition = info.partition_for_request(&request, &[&info.nodes["n"]])?;
        Some((
            partition.name.clone(),
            info.has_partition_for(&request, &info.nodes["n"]),
        ))
    }

    #[test]
    fn the_default_if_it_fits_then_an_ordinary_one_then_a_scavenger_and_never_one_that_preempts() {
        const ALL: &str = "urgent,scavenger,debug,physics,gold,long,main";
        for (of_node, hours, account, expected, fits) in [
            (ALL, 1, None, "main", true),
            (ALL, 4, None, "long", true),
            (ALL, 48, Some("physics"), "physics", true),
            (ALL, 48, Some("lab"), "scavenger", true),
            ("urgent,debug", 4, None, "debug", false),
            ("urgent", 4, None, "urgent", true),
            ("debug,physics", 4, None, "physics", true),
        ] {
            assert_eq!(
                picked(of_node, hours, account),
                Some((expected.into(), fits)),
                "{of_node} for {hours} h"
            );
        }
    }

    #[test]
    fn a_fallback_is_up_fits_and_preempts_nothing() {
        let node = "NodeName=n CPUTot=1 RealMemory=1 State=IDLE Partitions=urgent,scavenger,debug,gold,long,main";
        let info = ClusterInfo::parse(node, PARTITIONS);
        let request = Request {
            minutes: Some(60),
            ..Request::default()
        };
        let fallbacks = info.fallback_partitions(&request, &[&info.nodes["n"]]);
        assert_eq!(
            Vec::from_iter(fallbacks.iter().map(|it| &it.name)),
            ["main", "long", "scavenger"]
        );
    }
}
