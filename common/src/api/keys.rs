//! The keys that users write on a pod, and the annotations and labels that we write.

pub const PREFIX: &str = "k8s-slurm-injector/";
pub const ENV_PREFIX: &str = "K8S_SLURM_INJECTOR_";
/// The scheduling gate that holds a pod until Slurm has picked its node.
pub const GATE: &str = "k8s-slurm-injector/placement";
/// The scheduler of SchedMD's slurm-bridge, which people who know that project may expect of us.
pub const SLURM_BRIDGE: &str = "slurm-bridge-scheduler";

macro_rules! keys {
    ($($variant:ident $name:literal $allowed:literal $meaning:literal)*) => {
        /// A key that a user may write as a label, an annotation or a container's env.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Key { $(#[doc = $meaning] $variant),* }

        impl Key {
            pub const ALL: &[Key] = &[$(Key::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Key::$variant => $name),* }
            }

            /// The values that the key takes, in words that follow "use".
            pub fn allowed(self) -> &'static str {
                match self { $(Key::$variant => $allowed),* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Key::$variant => $meaning),* }
            }
        }
    };
}

keys! {
    Injection "injection" "`enabled` or `disabled`"
        "Puts the pod under Slurm. `disabled` anywhere wins."
    Mode "node-specification-mode" "`auto`, `kubernetes`, `manual` or `slurm`"
        "Who picks the node: kube-scheduler if the pod can start now and else Slurm, always kube-scheduler, the `node` key, or always Slurm."
    Partition "partition" "a partition's name, or several with commas"
        "Slurm's partition. By default one that holds the node, the default one if it does."
    Node "node" "a node's name"
        "The node to pin the pod to, in `manual` mode."
    Ntasks "ntasks" "a whole number"
        "Slurm tasks on the node. The default is 1."
    Ncpus "ncpus" "a whole number"
        "CPUs for each task. It can raise the pod's own request, not lower it."
    Ngpus "ngpus" "a whole number"
        "GPUs. It can raise the pod's own request, not lower it."
    Time "time" "minutes, `HH:MM:SS`, `D-HH:MM:SS`, or a form such as `90m`, `1h30m` or `2d`"
        "The time limit. By default `activeDeadlineSeconds`, else the partition's."
    Name "name" "any text"
        "The start of the job's name. By default the pod's name."
    Mem "mem" "a size such as `512Mi`, `4Gi`, `4G` or `4096`"
        "Memory. `K`, `M`, `G` and `T` are Slurm's, and so binary; a bare number is MiB. It can raise the pod's own request, not lower it."
    GpuType "gpu-type" "a GPU type such as `a100`"
        "The type of the GPUs, as Slurm names it."
    Gres "gres" "`NAME[:TYPE][:COUNT]`, or several with commas"
        "Further generic resources. A `gpu` entry acts as `ngpus` and `gpu-type`, and `shard` asks for [a share of a GPU](gpus.md#shards)."
    Account "account" "an account's name"
        "The account to bill."
    Qos "qos" "a QOS's name"
        "The quality of service."
    Reservation "reservation" "a reservation's name"
        "The reservation to run in."
    Constraint "constraint" "node features, as `sbatch --constraint` takes them"
        "Features that the node must have."
    Licenses "licenses" "`NAME[:COUNT]`, or several with commas"
        "Licences to hold."
    Wckey "wckey" "a name"
        "The workload characterisation key."
    Exclusive "exclusive" "`true` or `false`"
        "Takes the whole node. The pod still sees only the GPUs that it asked for."
    Nice "nice" "a whole number"
        "Lowers the job's priority."
    Signal "signal" "`SIGNAL[@SECONDS]` as `sbatch --signal` takes it, such as `USR1@120`"
        "Sent to each app container's main process that long before the time limit, by default 60 s. It needs the node agent."
    Gang "gang" "a name"
        "Pods of a namespace with the same gang share one job, and all start or none."
    GangSize "gang-size" "a whole number from 1"
        "The number of pods in the gang. The pods of an Indexed Job or of a known operator need none."
    GangPodsPerNode "gang-pods-per-node" "a whole number from 1 to 256"
        "How many of the gang's pods share a node, beside those that need none of their own. The default is 1."
}

impl Key {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|key| key.name() == name)
    }

    /// The key that was meant by a name with a wrong prefix, such as `k8s-slurm-injector.io/injection`.
    pub fn behind_wrong_prefix(name: &str) -> Option<Self> {
        let (domain, short) = name.split_once('/').filter(|_| !name.starts_with(PREFIX))?;
        Self::from_name(short).filter(|_| domain.contains("slurm-injector"))
    }

    /// The name as a label or an annotation.
    pub fn qualified(self) -> String {
        format!("{PREFIX}{}", self.name())
    }

    pub fn env_name(self) -> String {
        format!("{ENV_PREFIX}{}", self.name().to_ascii_uppercase().replace('-', "_"))
    }
}

/// Annotations that only we write. `STATUS` is a label too.
pub mod annotation {
    pub const STATUS: &str = "k8s-slurm-injector/status";
    pub const INJECTED: &str = "injected";
    pub const JOB_ID: &str = "k8s-slurm-injector/jobid";
    pub const STATE: &str = "k8s-slurm-injector/state";
    pub const REASON: &str = "k8s-slurm-injector/reason";
    /// A [`ReasonCode`](crate::api::ReasonCode). Programs read this, and not the words in `REASON`.
    pub const REASON_CODE: &str = "k8s-slurm-injector/reason-code";
    /// `true` while the hold on its job is ours. Slurm does not record whose it is.
    pub const HELD: &str = "k8s-slurm-injector/held";
    /// The Slurm user that owns the job.
    pub const USER: &str = "k8s-slurm-injector/user";
    /// The job's start, or Slurm's estimate while it waits.
    pub const START: &str = "k8s-slurm-injector/start";
    /// When the time limit runs out.
    pub const END: &str = "k8s-slurm-injector/end";
    /// The job's time limit, as Slurm has it.
    pub const TIME_LIMIT: &str = "k8s-slurm-injector/time-limit";
    /// Admission's record of the pod's edits: an [`Edit`](crate::api::Edit).
    pub const EDIT: &str = "k8s-slurm-injector/edit";
    /// The number of the last edit that Slurm has taken or refused.
    pub const EDIT_SENT: &str = "k8s-slurm-injector/edit-sent";
    /// What Slurm granted, in words. It is written together with the variables, and so vouches for them.
    pub const GRANTED: &str = "k8s-slurm-injector/granted";
    /// The same for the node's agent: a [`SignedGrant`](crate::api::agent::SignedGrant).
    pub const SIGNED_GRANT: &str = "k8s-slurm-injector/signed-grant";
    /// How often Slurm had requeued the job when it was granted.
    pub const RESTARTS: &str = "k8s-slurm-injector/restarts";
    /// `true` while the node's agent holds the pod. The grant says what is expected, and the shim corrects that.
    pub const AGENT: &str = "k8s-slurm-injector/agent";
    /// That the job is about to be preempted or to reach its time limit, or has not taken an edit, in words.
    pub const WARNING: &str = "k8s-slurm-injector/warning";
    /// Whether a replica is renewed before its time limit, in words.
    pub const RENEWAL: &str = "k8s-slurm-injector/renewal";
    /// Why the pod can no longer have a job, in one word.
    pub const STOPPED: &str = "k8s-slurm-injector/stopped";
    /// When its job ended, from which the deadlines of its stop count.
    pub const ENDED_AT: &str = "k8s-slurm-injector/ended-at";
    /// `kubernetes` or `slurm`: to whom the leader has left the node of a pod in `auto` or `kubernetes` mode.
    pub const PLACED_BY: &str = "k8s-slurm-injector/placed-by";
    /// How long the pod waited for the node that Slurm picked, and why, in words.
    pub const WAITED: &str = "k8s-slurm-injector/waited";
    /// The Kubernetes node that Slurm picked.
    pub const PINNED: &str = "k8s-slurm-injector/pinned";
    pub const PINNED_AT: &str = "k8s-slurm-injector/pinned-at";
    /// How many gangs the pod has left because their owner shrank them.
    pub const GANGS_LEFT: &str = "k8s-slurm-injector/gangs-left";
    /// The UID in the name of a gang's job.
    pub const GANG_ID: &str = "k8s-slurm-injector/gang-id";
    pub const RANK: &str = "k8s-slurm-injector/rank";
    /// The gang's [`Layout`](crate::api::layout::Layout).
    pub const GANG_LAYOUT: &str = "k8s-slurm-injector/gang-layout";
    /// The PodRules that applied, the winner first.
    pub const RULES: &str = "k8s-slurm-injector/rules";
    /// On a pod that is not injected: its containers that have `SYS_ADMIN`, which the runtime does not tell the agent.
    pub const SYS_ADMIN: &str = "k8s-slurm-injector/sys-admin";
    /// Followed by a variable's name.
    pub const ENV: &str = "k8s-slurm-injector/env.";
    /// Followed by a container's share of the job's GPUs.
    pub const GPUS: &str = "k8s-slurm-injector/gpus.";

    /// Whether the annotation belongs to one pod's life, and so must not pass to a copy.
    pub fn is_ours(name: &str) -> bool {
        [
            STATUS,
            JOB_ID,
            STATE,
            REASON,
            REASON_CODE,
            HELD,
            USER,
            START,
            END,
            TIME_LIMIT,
            EDIT,
            EDIT_SENT,
            GRANTED,
            SIGNED_GRANT,
            RESTARTS,
            AGENT,
            WARNING,
            RENEWAL,
            STOPPED,
            ENDED_AT,
            PLACED_BY,
            WAITED,
            PINNED,
            PINNED_AT,
            GANG_ID,
            GANGS_LEFT,
            RANK,
            GANG_LAYOUT,
            RULES,
            SYS_ADMIN,
        ]
        .contains(&name)
            || name.starts_with(ENV)
            || name.starts_with(GPUS)
    }
}

/// Annotations that the leader writes on a ResourceQuota.
pub mod quota {
    /// The GPUs of the namespace's jobs, as `requests.nvidia.com/gpu=4`, with commas between resources.
    pub const USED: &str = "k8s-slurm-injector/used";
    /// Of those jobs, the ones that are yet to be submitted or released: the UIDs in their names, with commas.
    pub const RESERVED: &str = "k8s-slurm-injector/reserved";
}

/// Labels and annotations on nodes.
pub mod node {
    use crate::units::{Gres, is_label_key};

    pub const FREE_CPUS: &str = "k8s-slurm-injector/slurm-num-cpus-free";
    pub const FREE_GPUS: &str = "k8s-slurm-injector/slurm-num-gpus-free";
    /// Only on a node that has shards.
    pub const FREE_SHARDS: &str = "k8s-slurm-injector/slurm-num-shards-free";
    pub const FREE_MEMORY: &str = "k8s-slurm-injector/slurm-mem-free";
    pub const CPUS: &str = "k8s-slurm-injector/slurm-num-cpus";
    pub const GPUS: &str = "k8s-slurm-injector/slurm-num-gpus";
    pub const MEMORY: &str = "k8s-slurm-injector/slurm-mem";
    /// Followed by a GPU type; the value is how many the node has.
    pub const GPUS_OF_TYPE: &str = "k8s-slurm-injector/slurm-gpus.";
    /// Followed by `NAME` or `NAME.TYPE` of any other generic resource.
    pub const GRES: &str = "k8s-slurm-injector/slurm-gres.";
    /// Followed by the name of a partition that holds the node.
    pub const PARTITION: &str = "k8s-slurm-injector/slurm-partition.";
    /// Slurm's name for the node.
    pub const NAME: &str = "k8s-slurm-injector/slurm-name";
    /// The same, but only while Slurm gives the node to no new job.
    pub const UNAVAILABLE: &str = "k8s-slurm-injector/slurm-unavailable";
    /// `true` while the node has an agent that can hold pods.
    pub const AGENT: &str = "k8s-slurm-injector/slurm-agent";
    /// `true` while a DRA driver publishes the node's GPUs, and `down` once it has stopped doing so.
    pub const DRA_DRIVER: &str = "k8s-slurm-injector/slurm-dra-driver";
    /// Why the agent's pod could not start on the node. Its DaemonSet keeps off such nodes.
    pub const AGENT_BLOCKED: &str = "k8s-slurm-injector/slurm-agent-blocked";
    /// `true` on each node that Slurm knows. Pods that ask for a GPU and are not injected keep off it.
    pub const SHARED: &str = "k8s-slurm-injector/slurm-shared";
    /// Followed by the mark of such a pod, which ran there before Slurm knew the node.
    pub const SPARED: &str = "k8s-slurm-injector/slurm-spared.";
    /// The start of every label above.
    pub const LABEL_PREFIX: &str = "k8s-slurm-injector/slurm-";
    /// An annotation: the labels that are out of date, and stay so while a pod on the node needs them.
    pub const STALE_LABELS: &str = "k8s-slurm-injector/slurm-stale-labels";
    /// An annotation by the administrator: Slurm's name for the node.
    pub const SLURM_NAME: &str = "k8s-slurm-injector/slurm-node-name";

    /// An annotation of ours: the key of the taint that we keep on the node.
    pub const GUARD_TAINT: &str = "k8s-slurm-injector/guard-taint";
    /// The key of the taint that the chart's `guard.enabled` sets.
    pub const USUAL_TAINT: &str = "k8s-slurm-injector/shared";

    /// The label that counts a resource, if its name can be a label's.
    pub fn gres_label(name: &str, kind: Option<&str>) -> Option<String> {
        valid(match (name, kind) {
            (Gres::GPU, None) => GPUS.to_owned(),
            (Gres::GPU, Some(kind)) => format!("{}{kind}", GPUS_OF_TYPE),
            (name, None) => format!("{}{name}", GRES),
            (name, Some(kind)) => format!("{}{name}.{kind}", GRES),
        })
    }

    pub fn partition_label(partition: &str) -> Option<String> {
        valid(format!("{}{partition}", PARTITION))
    }

    fn valid(label: String) -> Option<String> {
        is_label_key(&label).then_some(label)
    }
}
