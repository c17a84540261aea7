//! The GPUs that this container really has, for `kubectl slurm doctor`, and those that a grant may name.

use std::fs;
use std::path::Path;

use common::api::agent::GrantedJob;
use common::api::protocol::Devices;
use common::nvidia::{self, Gpu};

/// `root` is `/` but in tests.
pub fn find(root: &Path) -> Devices {
    let numbers = |dir: &str, stem: &'static str| {
        let entries = fs::read_dir(root.join(dir)).into_iter().flatten().flatten();
        entries.filter_map(move |entry| entry.file_name().to_str()?.strip_prefix(stem)?.parse::<u32>().ok())
    };
    let gpus = nvidia::list(root);
    let uuid_of = |minor| gpus.iter().find(|gpu| gpu.minor == Some(minor))?.uuid.clone();
    Devices {
        nvidia: numbers("dev", "nvidia").map(|minor| (minor, uuid_of(minor))).collect(),
        render: numbers("dev/dri", "renderD").collect(),
    }
}

/// Whether the grant's UUIDs are those of its indexes. Slurm numbers GPUs as the driver does, or by their device files.
///
/// The driver's list has no MIG devices, and a node without the driver has nothing to take.
pub fn bear_out(job: &GrantedJob, by_address: &[Gpu]) -> bool {
    let mut by_file = by_address.to_vec();
    by_file.sort_by_key(|gpu| gpu.minor);
    let fits = |order: &[Gpu]| {
        let granted = |name: &String| {
            let mut gpus = job.gpu_indexes.iter().filter_map(|index| order.get(*index as usize));
            gpus.any(|gpu| gpu.uuid.as_ref() == Some(name))
        };
        job.gpus
            .values()
            .flatten()
            .filter(|name| name.starts_with("GPU-"))
            .all(granted)
    };
    by_address.is_empty() || fits(by_address) || fits(&by_file)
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

    #[test]
    fn a_uuid_must_be_that_of_a_granted_index_in_one_of_the_two_orders() {
        let gpus = [(1, "GPU-a"), (0, "GPU-b"), (2, "GPU-c")].map(|(minor, uuid)| Gpu {
            minor: Some(minor),
            uuid: Some(uuid.into()),
        });
        let passes = |name: &str| {
            let job = GrantedJob {
                gpu_indexes: vec![0],
                gpus: [("main".into(), vec![name.into()])].into(),
                ..GrantedJob::default()
            };
            bear_out(&job, &gpus)
        };
        assert_eq!(
            ["GPU-a", "GPU-b", "0", "GPU-c", "GPU-"].map(passes),
            [true, true, true, false, false]
        );
    }
}
