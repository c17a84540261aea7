//! The GPUs that a node's driver lists in `/proc` or `/sys`, which any process there can read.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{file_name, is_uuid};

const NVIDIA_GPUS: &str = "proc/driver/nvidia/gpus";
const NVIDIA_CAPABILITIES: &str = "proc/driver/nvidia/capabilities";
const AMD_GPUS: &str = "sys/module/amdgpu/drivers/pci:amdgpu";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gpu {
    /// Its place by PCI address, which is how the container runtime numbers it.
    pub index: usize,
    /// The name of its device file, such as `nvidia2`.
    pub file: String,
    /// NVIDIA's driver shows none until the GPU has been used.
    pub uuid: Option<String>,
    /// It is split into MIG devices.
    pub is_sliced: bool,
}

impl Gpu {
    /// What the container runtime calls it.
    pub fn name(&self) -> String {
        self.uuid.clone().unwrap_or_else(|| self.index.to_string())
    }
}

/// `root` is `/` but in tests.
pub fn list(root: &Path, vendor: Vendor) -> Vec<Gpu> {
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path());
    let lines_of = |file: PathBuf| {
        let text = fs::read_to_string(&file).unwrap_or_default();
        Vec::from_iter(text.lines().map(|line| format!("{}:{line}", file.display())))
    };
    let paths_in = |dir: PathBuf| entries(dir).map(|path| path.display().to_string());
    let mut lines = Vec::new();
    lines.extend(entries(root.join(NVIDIA_GPUS)).flat_map(|gpu| lines_of(gpu.join("information"))));
    lines.extend(entries(root.join(NVIDIA_CAPABILITIES)).flat_map(|gpu| paths_in(gpu.join("mig"))));
    for gpu in entries(root.join(AMD_GPUS)) {
        lines.extend(lines_of(gpu.join("current_compute_partition")));
        lines.extend(paths_in(gpu.join("drm")));
    }
    parse(lines.iter().map(String::as_str), vendor)
}

/// Each line is a path, or `PATH:LINE` of a file, as `scripts/probe.sh` prints them.
pub(super) fn parse<'a>(lines: impl Iterator<Item = &'a str> + Clone, vendor: Vendor) -> Vec<Gpu> {
    let below = |dir: &'static str| {
        let rests = lines.clone().filter_map(move |line| line.split_once(dir));
        rests.filter_map(|(_, rest)| rest.strip_prefix('/')?.split_once('/'))
    };
    let mut by_address = BTreeMap::<_, Gpu>::new();
    match vendor {
        Vendor::Nvidia => {
            for (address, rest) in below(NVIDIA_GPUS) {
                let field = |key| rest.strip_prefix("information:")?.strip_prefix(key).map(str::trim);
                let gpu = by_address.entry(address).or_default();
                if let Some(minor) = field("Device Minor:") {
                    gpu.file = format!("nvidia{minor}");
                    gpu.is_sliced = below(NVIDIA_CAPABILITIES)
                        .any(|(gpu, rest)| gpu.strip_prefix("gpu") == Some(minor) && rest.starts_with("mig/gi"));
                } else if let Some(uuid) = field("GPU UUID:").filter(|uuid| is_uuid(uuid)) {
                    gpu.uuid = Some(uuid.to_owned());
                }
            }
            // The runtime does not count a GPU that the driver was told to leave alone.
            for (address, rest) in below(NVIDIA_GPUS) {
                if rest.contains("GPU Excluded:") && rest.trim_end().ends_with("Yes") {
                    by_address.remove(address);
                }
            }
        }
        // AMD's runtime also counts the partitions of a GPU, which this list lacks.
        Vendor::Amd if below(AMD_GPUS).any(|(_, rest)| rest.contains("_partition:") && !rest.ends_with("SPX")) => {}
        Vendor::Amd => {
            for (address, path) in below(AMD_GPUS).filter(|(_, rest)| rest.starts_with("drm/renderD")) {
                by_address.entry(address).or_default().file = file_name(path).to_owned();
            }
        }
    }
    let gpus = by_address.into_values().enumerate();
    gpus.map(|(index, gpu)| Gpu { index, ..gpu }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(files: &[(&str, &str)], vendor: Vendor) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files.iter().map(|(path, text)| (root.path().join(path), text)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let describe = |gpu: &Gpu| format!("{} {}{}", gpu.file, gpu.name(), if gpu.is_sliced { " MIG" } else { "" });
        list(root.path(), vendor).iter().map(describe).collect()
    }

    #[test]
    fn a_gpu_without_a_uuid_is_numbered_by_its_address_among_those_that_the_driver_serves() {
        let files = [
            (
                "0000:07:00.0",
                "GPU UUID: \t GPU-aa\nDevice Minor: \t 2\nGPU Excluded:\t No\n",
            ),
            (
                "0000:0f:00.0",
                "GPU UUID: \t GPU-bb\nDevice Minor: \t 3\nGPU Excluded:\t Yes\n",
            ),
            ("0000:47:00.0", "GPU UUID: \t GPU-????????-????\nDevice Minor: \t 0\n"),
        ]
        .map(|(address, text)| (format!("{NVIDIA_GPUS}/{address}/information"), text));
        let mut files = Vec::from_iter(files.iter().map(|(path, text)| (path.as_str(), *text)));
        files.push(("proc/driver/nvidia/capabilities/gpu2/mig/gi1/access", ""));
        assert_eq!(names(&files, Vendor::Nvidia), ["nvidia2 GPU-aa MIG", "nvidia0 1"]);
    }

    #[test]
    fn amds_gpus_are_listed_unless_one_is_partitioned() {
        let [first, second, mode] = [
            "0000:05:00.0/drm/renderD136/dev",
            "0000:26:00.0/drm/renderD128/dev",
            "0000:26:00.0/current_compute_partition",
        ]
        .map(|path| format!("{AMD_GPUS}/{path}"));
        let in_mode = |text| names(&[(&first, ""), (&second, ""), (&mode, text)], Vendor::Amd);
        assert_eq!(in_mode("SPX\n"), ["renderD136 0", "renderD128 1"]);
        assert_eq!(in_mode("CPX\n"), [""; 0]);
    }
}
