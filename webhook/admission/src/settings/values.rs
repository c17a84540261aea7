//! The values of flags that need more than `str::parse`.

use std::str::FromStr;

use common::api::request::{GpuOption, Gpus, Mode};
use common::api::{AMD_VARIABLE, NVIDIA_VARIABLE};
use common::units::quantity::Quantity;
use common::units::{Gres, is_name};
use regex::Regex;

/// Regular expressions that match anywhere in a name, as the Go original's do.
#[derive(Debug, Clone, Default)]
pub struct Patterns(Vec<Regex>);

impl Patterns {
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.is_match(name))
    }

    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(Regex::as_str)
    }
}

impl FromStr for Patterns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let patterns = text.split(',').map(str::trim).filter(|pattern| !pattern.is_empty());
        let compile = |pattern| Regex::new(pattern).map_err(|cause| format!("{cause}\nFor every namespace, use .*"));
        patterns.map(compile).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuResource {
    pub resource: String,
    pub gres: Gres,
    pub variable: String,
}

impl GpuResource {
    /// The value that shows a container no GPU.
    pub fn hidden(variable: &str) -> &'static str {
        if variable == AMD_VARIABLE { "none" } else { "void" }
    }
}

impl FromStr for GpuResource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "use RESOURCE=GRES[:TYPE][@VARIABLE], such as nvidia.com/mig-1g.5gb=gpu:1g.5gb";
        let (resource, rest) = text
            .trim()
            .split_once('=')
            .filter(|(resource, _)| resource.contains('/'))
            .ok_or(FORM)?;
        let usual = if resource.starts_with("amd.com/") {
            AMD_VARIABLE
        } else {
            NVIDIA_VARIABLE
        };
        let (gres, variable) = rest.split_once('@').unwrap_or((rest, usual));
        let gres = Gres::parse(&format!("{gres}:1"))
            .filter(|_| is_name(variable))
            .ok_or(FORM)?;
        Ok(Self {
            resource: resource.to_owned(),
            gres,
            variable: variable.to_owned(),
        })
    }
}

/// It has whole GPUs only.
pub(crate) const NVIDIAS_CLASS: &str = "gpu.nvidia.com";

/// A DeviceClass whose devices Slurm hands out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceClass {
    pub name: String,
    pub gres: Gres,
}

impl DeviceClass {
    /// The variable of its vendor's runtime.
    pub(crate) fn variable(&self) -> &'static str {
        if self.name.ends_with("amd.com") {
            AMD_VARIABLE
        } else {
            NVIDIA_VARIABLE
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct DeviceClasses(Vec<DeviceClass>);

impl DeviceClasses {
    pub fn names(&self) -> Vec<&str> {
        self.0.iter().map(|class| class.name.as_str()).collect()
    }

    pub(crate) fn find(&self, name: &str) -> Option<&DeviceClass> {
        self.0.iter().find(|class| class.name == name)
    }

    /// The class by which to claim GPUs that a pod asked for in another way.
    pub(crate) fn serving(&self, gpus: &Gpus) -> Option<&str> {
        let serves = |class: &&DeviceClass| class.gres.accepts(&gpus.gres) && class.variable() == gpus.variable;
        Some(match self.0.iter().find(serves)?.name.as_str() {
            NVIDIAS_CLASS if gpus.gres.is_slice() => "mig.nvidia.com",
            name => name,
        })
    }
}

impl FromStr for DeviceClasses {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let class = |entry: &str| {
            let (name, gres) = entry.split_once('=').filter(|(name, _)| is_name(name))?;
            let gres = Gres::parse(&format!("{gres}:1")).filter(|gres| !gres.is_shard())?;
            Some(DeviceClass {
                name: name.to_owned(),
                gres,
            })
        };
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let classes = entries.map(class).collect::<Option<_>>();
        classes
            .map(Self)
            .ok_or("use CLASS=GRES[:TYPE] with any GRES but shard, such as gpu.nvidia.com=gpu")
    }
}

pub(crate) fn mebibytes(text: &str) -> Result<u64, &'static str> {
    Quantity::parse_memory(text)
        .map(Quantity::mebibytes)
        .filter(|mib| *mib > 0)
        .ok_or("use a size such as 4Gi")
}

pub(super) fn gpu_option(text: &str) -> Result<GpuOption, &'static str> {
    text.parse().map_err(|_| "use gres, gpus or gpus-per-node")
}

pub(crate) fn default_mode(text: &str) -> Result<Mode, &'static str> {
    text.parse()
        .ok()
        .filter(|mode| *mode != Mode::Manual)
        .ok_or("use auto, kubernetes or slurm")
}

/// A CDI name is `VENDOR/CLASS=DEVICE`, and the variable lists devices with commas.
pub(crate) fn device_prefix(text: &str) -> Result<String, &'static str> {
    let is_whole = text.contains('/') == text.contains('=');
    let is_one_word = !text.contains(|c: char| c == ',' || !c.is_ascii_graphic());
    (is_whole && is_one_word)
        .then(|| text.to_owned())
        .ok_or("use VENDOR/CLASS=, such as runtime.nvidia.com/gpu=")
}
