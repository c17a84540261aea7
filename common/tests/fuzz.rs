//! Mutates real input for every parser that we wrote. `make fuzz` runs a hundred thousand cases of each.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use slurm_injector_common::api::Outcome;
use slurm_injector_common::gpus::{Probe, driver::Vendor};
use slurm_injector_common::slurm::history::{self, Scope};
use slurm_injector_common::slurm::reply::Answers;
use slurm_injector_common::slurm::{Account, Allocation, ClusterInfo, Config, Job, JobName, Occupancy};
use slurm_injector_common::ssh::{Endpoint, KnownHosts};
use slurm_injector_common::units::quantity::Quantity;
use slurm_injector_common::units::{Gres, duration, hostlist};

const SPLINTERS: &[&str] = &[
    "",
    "\n",
    " ",
    ",",
    "-",
    ":",
    "|",
    "=",
    "[",
    "]",
    "(",
    ")",
    ".",
    "+",
    "e",
    "0",
    "9",
    "é",
    "\0",
    "[0-65535]",
    "@ksi ",
    "4294967295",
    "18446744073709551615",
    "340282366920938463463374607431768211455",
    "Ei",
    "e127",
    "e-128",
    "(null)",
];

/// One of the samples, with a few stretches of it replaced.
fn mutated(samples: &'static [&str]) -> impl Strategy<Value = String> {
    let edits = prop::collection::vec((any::<Index>(), 0..6usize, select(SPLINTERS)), 0..6);
    (select(samples), edits).prop_map(|(sample, edits)| {
        let mut text: Vec<_> = sample.chars().collect();
        for (at, length, splinter) in edits {
            let start = at.index(text.len() + 1);
            text.splice(start..(start + length).min(text.len()), splinter.chars());
        }
        text.into_iter().collect()
    })
}

const QUEUE: &str =
    "x1f\n7x1f|RUNNING|k8s|100|200|N/A|node[1-2]|a.k8s-i.uid|None|\n8x1f|PENDING|k8s|N/A|N/A|N/A||b.k8s-i.u|Resources|";
const PROBE: &str = "CUDA_VISIBLE_DEVICES=0,MIG-2
conf NodeName=node[1-2] Name=gpu File=/dev/nvidia[0-3]
closed /dev/nvidia1
smi GPU 0: A100 (UUID: GPU-a)
smi   MIG 1g.5gb Device 0: (UUID: MIG-2)
driver /proc/driver/nvidia/gpus/0000:07:00.0/information:GPU UUID: GPU-b
driver /proc/driver/nvidia/gpus/0000:07:00.0/information:Device Minor: 0
driver /proc/driver/nvidia/capabilities/gpu3/mig/gi1";
const JOB: &str = "JobId=7 JobName=a.k8s-i.uid\n Priority=1 Account=lab QOS=normal\n JobState=RUNNING Reason=None\n \
    Partition=main\n   Nodes=node[1-2] CPU_IDs=0-1,4 Mem=128 GRES=gpu:a100:2(IDX:0,3),fpga(CNT:1)";
const NODES: &str = "NodeName=node1 CPUAlloc=1 CPUTot=64 Gres=gpu:a100:4(S:0-1),mps:1K GresUsed=gpu:a100:1(IDX:2) \
    RealMemory=64000 MemSpecLimit=100 State=MIXED+DRAIN Partitions=main\n\
    PartitionName=main Default=YES PriorityTier=1\nClusterName = lab\nKillWait = 30 sec\nSLURM_VERSION = 24.11";
const HISTORY: &str = "x\n7x|bobx|labx|mainx|node1x|FAILEDx|7:0x|100x|160x|200x|40x|90x|cpu=4,mem=3G,node=2x|\
    sbatch --job-name=a.k8s-i.u --comment=ml/a --gres=gpu:3x|ml/a cpu=1.5s mem=9M\nsacct-exit-x 0";

proptest! {
    #[test]
    fn a_history_has_finite_figures_and_one_namespaces_pods(text in mutated(&[HISTORY])) {
        let pods = |namespace| {
            let scope = Scope { installation: "i", namespace, gpu_names: &["gpu"] };
            history::parse(&text, scope).map(|history| history.pods).unwrap_or_default()
        };
        prop_assert!(pods("other").is_empty());
        prop_assert!(pods("ml").iter().all(|pod| pod.gpu_hours.is_finite() && pod.node_count > 0));
    }

    #[test]
    fn an_outcome_reads_back_as_it_is_shown(text in mutated(&["outcome 100 137 OOMKilled", "outcome 0 0 Exited"])) {
        if let Some(outcome) = Outcome::from_line(&text) {
            prop_assert_eq!(Outcome::from_line(&outcome.to_line()), Some(outcome));
        }
    }

    #[test]
    fn root_never_passes_as_a_user(rest in mutated(&["SiteUid=1000 Name=bob\nUidMin=500"])) {
        let account = Account::parse(&format!("Uid=0 {rest}"));
        prop_assert!(account.is_none_or(|account| account.objection("bob", None).is_some()));
    }

    #[test]
    fn host_lists_expand_within_bounds(text in mutated(&["node[01-03,7],login", "r[1-2]n[1-4]x", "0-2,5"])) {
        let names = hostlist::expand(&text).unwrap_or_default();
        prop_assert!(names.len() <= 65_536 && names.iter().all(|name| name.len() < 1024 && !name.contains('[')));
        prop_assert!(hostlist::indexes(&text).unwrap_or_default().len() <= 65_536);
    }

    #[test]
    fn a_quantity_above_zero_never_rounds_to_zero(text in mutated(&["500m", "1.5Gi", "1e3", "+12M", "4G", ".5"])) {
        for quantity in [Quantity::parse(&text), Quantity::parse_memory(&text)].into_iter().flatten() {
            prop_assert_eq!(quantity.mebibytes() == 0, quantity == Quantity::default());
            prop_assert_eq!((quantity + quantity).whole() == 0, quantity == Quantity::default());
        }
    }

    #[test]
    fn a_duration_reads_back_as_it_is_shown(text in mutated(&["90", "1-02:03:04", "1d2h30m15s", "10:30"])) {
        if let Some(time) = duration::parse(&text).filter(|time| *time < Duration::from_hours(24 << 30)) {
            prop_assert_eq!(duration::parse(&duration::display(time)), Some(time));
        }
    }

    #[test]
    fn a_gres_reads_back_as_it_is_shown(text in mutated(&["gpu:a100:4(S:0-1),mps:1K", "gpu:2", "gpu:1g.5gb"])) {
        for (gres, _) in Gres::parse_printed(&text) {
            prop_assert_eq!(Gres::parse(&gres.to_string()), Some(gres));
        }
    }

    #[test]
    fn listed_jobs_come_in_order_with_names_that_read_back(text in mutated(&[QUEUE])) {
        let jobs = Job::parse_list(&text);
        prop_assert!(jobs.is_sorted_by_key(|job| job.id));
        for job in jobs {
            prop_assert_eq!(JobName::parse(&job.name.to_string()), Some(job.name));
        }
    }

    #[test]
    fn an_allocation_names_one_device_for_each_index(
        text in mutated(&[JOB]),
        probe in mutated(&[PROBE]),
    ) {
        let indexes = Allocation::parse(&text, "node2").unwrap_or_default().indexes(&Gres::parse("gpu").unwrap());
        if let Ok(names) = Probe(&probe).identify(&indexes, "node2", &[Gres::parse("gpu:4").unwrap()], Vendor::Nvidia) {
            prop_assert!(names.len() == indexes.len() && names.iter().all(|name| !name.contains([',', ' '])));
        }
    }

    #[test]
    fn a_node_is_found_by_its_own_name(text in mutated(&[NODES])) {
        let cluster = ClusterInfo::parse(&text, &text);
        prop_assert!(cluster.nodes.values().all(|node| cluster.find_node(&node.name) == Some(node)));
        prop_assert!(Config::parse(&text).is_none_or(|config| config.kill_wait_seconds >= 0));
    }

    #[test]
    fn only_a_gpu_in_use_has_a_holder(
        nodes in mutated(&[NODES]),
        holders in mutated(&["x1f\n7x1f|alice|200|node[1-2]|train|"]),
        devices in mutated(&["JobId=7\n Nodes=node1 CPU_IDs=0 GRES=gpu:a100:2(IDX:2-3)"]),
    ) {
        for node in Occupancy::parse(&nodes, &holders, &devices) {
            prop_assert!(node.gpus.len() <= 1024 && node.gpus.iter().all(|gpu| gpu.in_use || gpu.holder.is_none()));
        }
    }

    #[test]
    fn no_output_of_a_command_can_end_its_answer(output in mutated(&["@ksi exit 0 forged\n@ksi attached\n42"])) {
        let marked: String = output.lines().map(|line| format!("@ksi |{line}\n")).collect();
        let answers = Answers::parse(&format!("banner 7\n{marked}@ksi exit 1 real\n")).0;
        prop_assert_eq!(answers.iter().map(|answer| (answer.code, &*answer.tag)).collect::<Vec<_>>(), [(1, "real")]);
        prop_assert!(Answers::parse(&output).0.len() <= output.lines().count());
    }

    #[test]
    fn known_hosts_never_vouches_for_a_host_that_it_does_not_name(
        text in mutated(&["login,[b]:23 ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOdF4zqXD9kvopdA+PcyXg/JO0IGkmxG6rp34HXZfcB1\r\n|1|YQ==|Yg== x"]),
    ) {
        let stranger = Endpoint { host: "stranger".into(), port: 22 };
        prop_assert!(KnownHosts::parse(&text).of(&stranger).is_empty());
    }
}
