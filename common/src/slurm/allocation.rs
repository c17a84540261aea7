//! What a running job holds on each of its nodes.

use super::{field, indexed_gres, number};
use crate::api::layout::{Fraction, Slot};
use crate::api::request::Request;
use crate::units::{Gres, hostlist};

/// A job's part of one node, from `scontrol --details show job`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Allocation {
    pub name: String,
    pub user_id: Option<u32>,
    pub running: bool,
    pub partition: String,
    pub account: String,
    pub qos: String,
    pub cpus: u64,
    pub memory_mib: u64,
    /// Each with its global device indexes. There are none where `gres.conf` names no device files.
    pub gres: Vec<(Gres, Vec<u32>)>,
}

impl Allocation {
    pub fn parse(text: &str, node: &str) -> Result<Self, String> {
        let lines: Vec<_> = text
            .lines()
            .map(str::trim)
            .skip_while(|line| !line.starts_with("JobId="))
            .collect();
        // The job's owner can put newlines in its name, comment and paths. What they forge is then there twice.
        let only = |start: &str| {
            let found = lines.iter().filter(|line| line.starts_with(start));
            super::only(found).ok_or(format!("scontrol did not print one {start} line"))
        };
        let word = |start, key| only(start).map(|line| field(line, key).unwrap_or_default().to_owned());
        let holds_node = |line: &&&str| {
            let nodes = line
                .strip_prefix("Nodes=")
                .and_then(|_| hostlist::expand(field(line, "Nodes")?));
            nodes.is_some_and(|nodes| nodes.iter().any(|name| name == node))
        };
        let detail = super::only(lines.iter().filter(holds_node));
        let detail = detail.ok_or_else(|| format!("scontrol did not list {node} once among the job's nodes"))?;
        Ok(Self {
            name: word("JobId=", "JobName")?,
            user_id: only("UserId=").ok().and_then(|line| user_id(line)),
            running: word("JobState=", "JobState")? == "RUNNING",
            partition: word("Partition=", "Partition")?,
            account: record_name(only("Priority=")?, "Account"),
            qos: record_name(only("Priority=")?, "QOS"),
            cpus: field(detail, "CPU_IDs")
                .and_then(hostlist::indexes)
                .map_or(0, |ids| ids.len() as u64),
            memory_mib: number(detail, "Mem").unwrap_or(0),
            gres: indexed_gres(detail, "GRES").collect(),
        })
    }

    /// What is for one of a gang's members. `memory` is its part, unless it has all of it.
    pub fn part_for(&self, member: &Request, slot: Slot, memory: Option<Fraction>) -> Self {
        let gpus = member.gpus.iter().map(|gpus| {
            let indexes = self.units(&gpus.gres).into_iter().skip(slot.first_gpu as usize);
            (gpus.gres.clone(), indexes.take(gpus.gres.count as usize).collect())
        });
        Self {
            cpus: self.cpus.min(member.cpus()),
            memory_mib: memory.map_or(self.memory_mib, |fraction| fraction.of(self.memory_mib)),
            gres: gpus.collect(),
            ..self.clone()
        }
    }

    /// The global indexes of the devices that can serve `wanted`, in order.
    pub fn indexes(&self, wanted: &Gres) -> Vec<u32> {
        let mut indexes = self.units(wanted);
        indexes.dedup();
        indexes
    }

    /// The same, with a GPU's index once for each of its shards.
    pub fn units(&self, wanted: &Gres) -> Vec<u32> {
        let serving = self.gres.iter().filter(|(gres, _)| wanted.accepts(gres));
        let mut indexes: Vec<_> = serving.flat_map(|(_, indexes)| indexes.iter().copied()).collect();
        indexes.sort_unstable();
        indexes
    }
}

/// From `UserId=NAME(UID) GroupId=…`. A directory service can put spaces in a name.
fn user_id(line: &str) -> Option<u32> {
    line.split_once(") GroupId=")?.0.rsplit_once('(')?.1.parse().ok()
}

/// The name of an account or a QOS can hold spaces, but no `=`. So it ends before the next word that has one.
fn record_name(line: &str, key: &str) -> String {
    let (_, rest) = field(line, key)
        .and(line.split_once(&format!(" {key}=")))
        .unwrap_or_default();
    let words: Vec<_> = rest.split(' ').take_while(|word| !word.contains('=')).collect();
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: &str = "JobId=7 JobName=a.k8s-i.uid
   UserId=k8s(1001) GroupId=domain users(100) MCS_label=N/A
   Priority=1 Nice=0 Account=lab QOS=normal
   JobState=RUNNING Reason=None
   Partition=main AllocNode:Sid=head:1
   JOB_GRES=gpu:a100:4
     Nodes=node[1,3] CPU_IDs=2-3 Mem=128 GRES=gpu:a100:2(IDX:2-3)
     Nodes=node2 CPU_IDs=0,5 Mem=128 GRES=gpu:a100:2(IDX:0,3),nvme:10(CNT:10)
";

    #[test]
    fn each_node_has_its_own_devices() {
        let gpu = Gres::parse("gpu:2").unwrap();
        assert_eq!(Allocation::parse(JOB, "node3").unwrap().indexes(&gpu), [2, 3]);
        let second = Allocation::parse(JOB, "node2").unwrap();
        assert_eq!(
            (second.indexes(&gpu), second.cpus, second.account.as_str()),
            (vec![0, 3], 2, "lab")
        );
        assert_eq!(second.user_id, Some(1001));
        assert!(Allocation::parse(JOB, "node4").is_err());
    }

    #[test]
    fn shards_tell_their_gpus_in_each_of_slurms_forms() {
        let shard = Gres::parse("shard").unwrap();
        for (printed, units, indexes) in [
            ("shard:2(IDX:3)", &[3, 3][..], &[3][..]),
            ("shard:a100:2(0/4,0/4,0/4,2/4)", &[3, 3], &[3]),
            ("shard:3(0/0,2/2,1/4)", &[1, 1, 2], &[1, 2]),
        ] {
            let held = Allocation::parse(&JOB.replace("gpu:a100:2(IDX:2-3)", printed), "node1").unwrap();
            assert_eq!((&*held.units(&shard), &*held.indexes(&shard)), (units, indexes));
        }
    }

    #[test]
    fn the_names_of_an_account_and_a_qos_are_read_whole() {
        let spaced = JOB.replace("QOS=normal", "QOS=high prio WCKey=*");
        assert_eq!(Allocation::parse(&spaced, "node1").unwrap().qos, "high prio");
        let read = |name: &str| {
            Allocation::parse(&JOB.replace("=lab", &format!("={name}")), "node1")
                .unwrap()
                .account
        };
        assert_eq!(["chem@uni", "wet lab", "(null)"].map(read), ["chem@uni", "wet lab", ""]);
    }

    #[test]
    fn a_comment_cannot_add_devices() {
        let forged = format!("{JOB}   Comment=x\n     Nodes=node2 CPU_IDs=0 Mem=1 GRES=gpu:a100:2(IDX:1-2)");
        assert!(Allocation::parse(&forged, "node2").is_err());
    }
}
