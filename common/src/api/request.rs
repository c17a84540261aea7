//! What a pod asks of Slurm. Admission works it out and stores it in the shim's env, which no one can edit.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Owner;
use super::keys::{Key, annotation};
use super::layout::Need;
use crate::text::count;
use crate::units::signal::WarningSignal;
use crate::units::{Gres, duration};

/// Who picks the node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Auto,
    Kubernetes,
    Manual,
    Slurm,
}

impl std::str::FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "kubernetes" => Ok(Self::Kubernetes),
            "manual" => Ok(Self::Manual),
            "slurm" => Ok(Self::Slurm),
            _ => Err("use auto, kubernetes, manual or slurm"),
        }
    }
}

/// The option of `sbatch` that asks for GPUs. A site's filter may take only one of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum GpuOption {
    #[default]
    Gres,
    Gpus,
    GpusPerNode,
}

impl GpuOption {
    pub const ALL: [Self; 3] = [Self::Gres, Self::Gpus, Self::GpusPerNode];

    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Running pods carry this as JSON, so a field may be added with a default, and never renamed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    pub mode: Mode,
    pub tasks: u32,
    pub cpus_per_task: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minutes: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Gpus>,
    #[serde(skip_serializing_if = "GpuOption::is_default")]
    pub gpu_option: GpuOption,
    /// Generic resources other than the GPUs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gres: Vec<Gres>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exclusive: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<SlurmOption, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gang: Option<Gang>,
    #[serde(skip_serializing_if = "Membership::is_default")]
    pub membership: Membership,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<WarningSignal>,
    /// The Slurm user that a rule's `runAs` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The names of the keys that a rule enforces.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub enforced: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<CappedGrace>,
    /// By container, the exit codes on which its `restartPolicyRules` restart it. Our Kubernetes types lack that field.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub restart_rules: BTreeMap<String, Vec<ExitCodes>>,
    /// The object whose operator deletes the pod once the work is done. Its status tells whether that was a success.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ends_with: Option<Owner>,
}

/// As a restart rule writes them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExitCodes {
    operator: String,
    values: Vec<i32>,
}

impl ExitCodes {
    pub(crate) fn contain(&self, code: i32) -> bool {
        self.values.contains(&code) == (self.operator == "In")
    }
}

/// A grace period that admission has cut, in seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CappedGrace {
    pub asked: u32,
    pub cap: u32,
}

/// An `sbatch` option whose value we pass on as it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SlurmOption {
    Account,
    Qos,
    Reservation,
    Constraint,
    Licenses,
    Wckey,
    Nice,
}

impl SlurmOption {
    pub fn name(self) -> String {
        format!("{self:?}").to_ascii_lowercase()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gang {
    pub name: String,
    pub size: u32,
}

/// A pod's place in its gang, as far as admission knows it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Membership {
    pub pods_per_node: Option<u32>,
    /// By the numbering of the operator that made it.
    pub rank: Option<u32>,
    /// Pods of different groups are different gangs, whatever the name.
    pub group: Option<String>,
    /// It directs the others, as a Ray head or an MPI launcher does.
    pub is_head: bool,
    /// Its operator may add pods. Those that the gang has no rank for get jobs of their own.
    pub is_elastic: bool,
    /// The size of its gang is its Indexed Job's `completions`, which can shrink.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_sized_by_job: bool,
    /// It is a launcher that is made only once the others are Ready, so the gang starts without it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub comes_late: bool,
    /// What that launcher will ask for. Its place is not counted in the other members' size of the gang.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_place: Option<Need>,
    /// Its memory before admission raised that to its limits. A replacement may be raised by another amount.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_mib: Option<u64>,
}

impl Membership {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpus {
    pub gres: Gres,
    /// The extended resource that the containers asked for, such as `nvidia.com/gpu`.
    pub resource: String,
    /// The variable that the container runtime reads.
    pub variable: String,
    /// By container.
    pub shares: BTreeMap<String, Share>,
    /// If there are any, the GPUs reach the containers through a DRA driver, and not by the variable.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<GpuClaim>,
}

/// A ResourceClaim that the leader makes for the pod, with a selector on the granted GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GpuClaim {
    pub name: String,
    /// Its name in the pod's `resourceClaims`.
    pub entry: String,
    /// Absent if the pod asked by a resource or a key.
    pub template_name: Option<String>,
    /// The `spec` of that template, as it was at admission.
    pub template: Value,
    pub class: String,
    /// Each of its requests for GPUs, with that request's part of the pod's GPUs.
    pub requests: BTreeMap<String, Range<u32>>,
}

impl Gpus {
    /// What it counts.
    pub fn noun(&self) -> &'static str {
        if self.gres.is_shard() { Gres::SHARD } else { "GPU" }
    }
}

/// One container's part of the job's GPUs, or of its shards.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub first: u32,
    pub count: u32,
    /// What admission took out of the container's resources, kept so that a copy of the pod asks again.
    pub asked: u32,
}

impl Share {
    pub fn end(self) -> u32 {
        self.first.saturating_add(self.count)
    }

    pub fn annotation(self) -> String {
        format!("{}{}-{}", annotation::GPUS, self.first, self.end().saturating_sub(1))
    }
}

impl Request {
    pub fn cpus(&self) -> u64 {
        u64::from(self.tasks) * u64::from(self.cpus_per_task)
    }

    /// Whole GPUs or MIG devices.
    pub fn gpu_count(&self) -> u64 {
        self.count_of(|gres| !gres.is_shard())
    }

    pub fn shard_count(&self) -> u64 {
        self.count_of(Gres::is_shard)
    }

    fn count_of(&self, is_meant: fn(&Gres) -> bool) -> u64 {
        let gres = self.gpus.as_ref().map(|gpus| &gpus.gres);
        gres.filter(|gres| is_meant(gres)).map_or(0, |gres| gres.count)
    }

    pub fn claims(&self) -> &[GpuClaim] {
        self.gpus.as_ref().map_or(&[], |gpus| &gpus.claims)
    }

    pub fn gang_size(&self) -> u32 {
        self.gang.as_ref().map_or(1, |gang| gang.size)
    }

    pub fn pods_per_node(&self) -> u32 {
        self.membership.pods_per_node.unwrap_or(1).max(1)
    }

    /// If all of its gang's members are like it.
    pub fn nodes(&self) -> u32 {
        self.gang_size().div_ceil(self.pods_per_node())
    }

    pub fn all_gres(&self) -> impl Iterator<Item = &Gres> {
        self.gpus.iter().map(|gpus| &gpus.gres).chain(&self.gres)
    }

    /// Whether one job can serve both. They may differ in size, and in nothing that is the whole job's.
    pub fn can_share_job_with(&self, other: &Self) -> bool {
        let may_grow = self.membership.is_elastic || other.membership.is_elastic;
        let terms = |request: &Self| Self {
            tasks: 0,
            cpus_per_task: 0,
            memory_mib: None,
            gpus: None,
            gpu_option: GpuOption::default(),
            gres: Vec::new(),
            gang: request.gang.clone().filter(|_| !may_grow),
            membership: Membership::default(),
            enforced: BTreeSet::new(),
            grace: None,
            restart_rules: BTreeMap::new(),
            ends_with: None,
            ..request.clone()
        };
        let gpus = self.gpus.as_ref().zip(other.gpus.as_ref());
        gpus.is_none_or(|(a, b)| (&a.gres.name, &a.gres.kind) == (&b.gres.name, &b.gres.kind))
            && terms(self) == terms(other)
    }

    pub fn is_enforced(&self, key: Key) -> bool {
        self.enforced.contains(key.name())
    }

    /// Whether it names this partition, or names none.
    pub fn may_use_partition(&self, name: &str) -> bool {
        let names = self.partition.as_deref();
        names.is_none_or(|names| names.split(',').any(|named| named == name))
    }

    /// Whether the pod may run without a job on a node that Slurm does not know.
    pub fn can_do_without_slurm(&self) -> bool {
        matches!(self.mode, Mode::Auto | Mode::Kubernetes) && self.all_gres().next().is_none()
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = vec![count(self.cpus(), "CPU")];
        parts.extend(self.memory_mib.map(|mib| format!("{mib} MiB")));
        parts.extend(self.gpus.iter().map(|gpus| match &gpus.gres.kind {
            Some(kind) => count(gpus.gres.count, &format!("{kind} {}", gpus.noun())),
            None => count(gpus.gres.count, gpus.noun()),
        }));
        parts.extend(self.gres.iter().map(Gres::to_string));
        parts.extend(self.exclusive.then(|| "the whole node".to_owned()));
        parts.extend(
            self.minutes
                .map(|m| format!("time {}", duration::display(Duration::from_mins(m.into())))),
        );
        parts.extend(self.partition.iter().map(|partition| format!("partition {partition}")));
        parts.extend(
            self.options
                .iter()
                .map(|(option, value)| format!("{} {value}", option.name())),
        );
        parts.extend(
            self.gang
                .iter()
                .map(|gang| format!("in gang {} of {}", gang.name, gang.size)),
        );
        parts.extend(self.user.iter().map(|user| format!("as {user}")));
        f.write_str(&parts.join(", "))
    }
}
