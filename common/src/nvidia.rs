//! The GPUs that NVIDIA's driver lists in `/proc`, which any process on the node can read.

use std::fs;
use std::path::Path;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpu {
    /// The N of its `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub uuid: Option<String>,
}

/// In the order of their PCI addresses, by which the driver numbers them. `root` is `/` but in tests.
pub fn list(root: &Path) -> Vec<Gpu> {
    let entries = fs::read_dir(root.join("proc/driver/nvidia/gpus")).into_iter().flatten();
    let mut directories: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    directories.sort();
    let read = |directory: &Path| {
        let text = fs::read_to_string(directory.join("information")).unwrap_or_default();
        let field = |key| text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        Gpu {
            minor: field("Device Minor:").and_then(|minor| minor.parse().ok()),
            uuid: field("GPU UUID:").map(str::to_owned),
        }
    };
    directories.iter().map(|directory| read(directory)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_in_the_order_of_their_addresses() {
        let root = tempfile::tempdir().unwrap();
        for (address, minor, uuid) in [("0000:b1:00.0", 0, "GPU-late"), ("0000:07:00.0", 1, "GPU-early")] {
            let directory = root.path().join("proc/driver/nvidia/gpus").join(address);
            fs::create_dir_all(&directory).unwrap();
            let text = format!("Model: x\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\n");
            fs::write(directory.join("information"), text).unwrap();
        }
        let found = list(root.path())
            .into_iter()
            .map(|gpu| (gpu.minor.unwrap(), gpu.uuid.unwrap()));
        assert_eq!(Vec::from_iter(found), [(1, "GPU-early".into()), (0, "GPU-late".into())]);
    }
}
