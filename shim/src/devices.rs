//! The GPUs that this container really has, for `kubectl slurm doctor`.

use std::fs;
use std::path::Path;

use common::api::protocol::Devices;
use common::gpus::driver::{self, Vendor};

/// `root` is `/` but in tests.
pub fn find(root: &Path) -> Devices {
    let numbers = |dir: &str, stem: &'static str| {
        let entries = fs::read_dir(root.join(dir)).into_iter().flatten().flatten();
        entries.filter_map(move |entry| entry.file_name().to_str()?.strip_prefix(stem)?.parse::<u32>().ok())
    };
    let gpus = driver::list(root, Vendor::Nvidia);
    let uuid_of = |minor| {
        gpus.iter()
            .find(|gpu| gpu.file == format!("nvidia{minor}"))?
            .uuid
            .clone()
    };
    Devices {
        nvidia: numbers("dev", "nvidia").map(|minor| (minor, uuid_of(minor))).collect(),
        render: numbers("dev/dri", "renderD").collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_a_numbered_device_and_has_the_uuid_that_the_driver_gives_its_number() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("dev/nvidiactl", ""),
            ("dev/nvidia-uvm", ""),
            ("dev/nvidia2", ""),
            ("dev/nvidia10", ""),
            ("dev/dri/renderD128", ""),
            (
                "proc/driver/nvidia/gpus/a/information",
                "GPU UUID: \t GPU-aa\nDevice Minor: \t 0\n",
            ),
            (
                "proc/driver/nvidia/gpus/b/information",
                "GPU UUID: \t GPU-bb\nDevice Minor: \t 2\n",
            ),
        ];
        for (path, text) in files.map(|(path, text)| (root.path().join(path), text)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(
            find(root.path()),
            Devices {
                nvidia: [(2, Some("GPU-bb".into())), (10, None)].into(),
                render: [128].into()
            }
        );
    }
}
