//! Finds a granted GPU's CDI device as the runtime would, and tells when the runtime could not use it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use common::gpus::driver::{self, Vendor};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::Deserialize;

use crate::process::Patient;
use crate::settings::Settings;

/// A runtime refuses a specification for more reasons than we know, such as a version that is too new for it.
const MOST_TRIES: u32 = 2;

/// How one container is to get its GPUs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Handover {
    /// `KIND=NAME`. None if there is a fault, so that the GPUs go by the variable.
    pub devices: Vec<String>,
    /// The device files that the container must have, either way.
    pub files: Vec<String>,
    pub fault: Option<String>,
    /// How often in a row the runtime has been asked to create the container, and has not done so with the devices.
    tries: u32,
}

impl Handover {
    /// The runtime has taken the devices, so a start that fails now, as for a wrong command, is not their fault.
    pub fn note_creation(&mut self) {
        if self.fault.is_none() {
            self.tries = 0;
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    #[serde(skip)]
    path: PathBuf,
    kind: String,
    devices: Vec<Device>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Edits {
    device_nodes: Vec<Item>,
    mounts: Vec<Item>,
    hooks: Vec<Item>,
}

/// A device file, a mount or a hook.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Item {
    path: String,
    host_path: Option<String>,
    /// The runtime makes such a device file without looking at the node's.
    major: Option<u64>,
}

impl Edits {
    /// What the runtime needs of the node. A mount of a new file system, such as a tmpfs, names no path.
    fn host_paths(&self) -> impl Iterator<Item = &String> {
        let devices = self.device_nodes.iter().filter(|device| device.major.is_none());
        let paths = devices.chain(&self.mounts).chain(&self.hooks);
        paths
            .map(|it| it.host_path.as_ref().unwrap_or(&it.path))
            .filter(|path| path.starts_with('/'))
    }
}

/// The node's specifications of GPUs.
pub struct Specs {
    /// In the order in which to look for a GPU.
    kinds: Vec<String>,
    /// Those of a later directory override those of an earlier one.
    specs: Vec<Spec>,
    unreadable: Vec<String>,
    /// The paths that they name, and that the node does not have.
    missing: BTreeSet<String>,
}

impl Specs {
    pub fn read(settings: &Settings) -> Self {
        // Process 1 is the node's.
        Self::read_in(&settings.cdi_dirs, &settings.cdi_kinds, "/proc/1/root".as_ref())
    }

    fn read_in(directories: &[PathBuf], kinds: &[String], root: &Path) -> Self {
        let in_directory = |directory| {
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            BTreeSet::from_iter(entries.map(|entry| entry.path()))
        };
        let files = directories.iter().flat_map(in_directory);
        let (mut specs, mut unreadable) = (Vec::new(), Vec::new());
        for path in files.filter(|path| path.extension().is_some_and(|end| end == "json" || end == "yaml")) {
            let text = fs::read_to_string(&path).unwrap_or_default();
            if !kinds.iter().any(|kind| text.contains(kind)) {
                continue;
            }
            match serde_saphyr::from_str::<Spec>(&text) {
                Ok(spec) => specs.extend(kinds.contains(&spec.kind).then_some(Spec { path, ..spec })),
                Err(_) => unreadable.push(format!("{} is no valid CDI specification", path.display())),
            }
        }
        let edits = specs.iter().flat_map(|spec| {
            let of_devices = spec.devices.iter().map(|device| &device.container_edits);
            of_devices.chain([&spec.container_edits])
        });
        Self {
            missing: missing(root.to_owned(), edits.flat_map(Edits::host_paths).cloned().collect()),
            kinds: kinds.to_vec(),
            specs,
            unreadable,
        }
    }

    /// The device of that name, with the reason why no container could start with it.
    fn find(&self, kind: &str, name: &str) -> Option<(&Spec, &Device, Option<String>)> {
        let of_kind = self.specs.iter().filter(|spec| spec.kind == kind);
        let all: Vec<_> = of_kind
            .filter_map(|spec| Some((spec, spec.devices.iter().find(|device| device.name == name)?)))
            .collect();
        let &(spec, device) = all.last()?;
        // The runtime then drops the device, whatever another directory has.
        let twice = all.windows(2).find_map(|pair| match pair {
            [(a, _), (b, _)] if a.path.parent() == b.path.parent() => Some(format!(
                "{} and {} both have {kind}={name}",
                a.path.display(),
                b.path.display()
            )),
            _ => None,
        });
        let mut paths = device
            .container_edits
            .host_paths()
            .chain(spec.container_edits.host_paths());
        let stale = paths.find(|path| self.missing.contains(*path));
        let stale = stale.map(|path| format!("{} names {path}, which the node does not have", spec.path.display()));
        Some((spec, device, twice.or(stale)))
    }

    pub fn is_empty(&self) -> bool {
        self.specs.is_empty()
    }

    pub fn first_fault(&self) -> Option<String> {
        let mut devices = self
            .specs
            .iter()
            .flat_map(|spec| spec.devices.iter().map(move |it| (spec, it)));
        let fault = devices.find_map(|(spec, device)| self.find(&spec.kind, &device.name)?.2);
        fault.or_else(|| self.unreadable.first().cloned())
    }

    /// Under the first kind of the resource's vendor that has them all, and one without a fault if there is any. The
    /// runtime refuses a container for a device that no specification has, so without one the GPUs are left to the variable.
    /// `before` is from the container's last creation, if it has not started since.
    pub fn hand_over(&self, resource: &str, gpus: &[String], before: Option<&Handover>) -> Option<Handover> {
        let tries = before.map_or(0, |before| before.tries);
        let under = |kind: &String| {
            let find = |gpu: &String| self.find(kind, gpu).or_else(|| self.find(kind, &uuid(resource, gpu)?));
            let found: Vec<_> = gpus.iter().map(find).collect::<Option<_>>()?;
            let path = found.first()?.0.path.display();
            let refused = (tries >= MOST_TRIES).then(|| format!("the runtime creates no container with {path}"));
            let fault = found.iter().find_map(|(.., fault)| fault.clone()).or(refused);
            let devices = found.iter().map(|(_, device, _)| device);
            let names = devices.clone().map(|device| format!("{kind}={}", device.name));
            let files = devices.flat_map(|device| &device.container_edits.device_nodes);
            Some(Handover {
                devices: names.filter(|_| fault.is_none()).collect(),
                files: files.map(|file| file.path.clone()).collect(),
                fault,
                tries: tries.saturating_add(1),
            })
        };
        let kinds = self
            .kinds
            .iter()
            .filter(|kind| vendor(kind).ends_with(vendor(resource)));
        kinds.filter_map(under).min_by_key(|handover| handover.fault.is_some())
    }
}

/// Only those that are surely not under that root. Its links lead from there, which Linux can do from 5.6.
fn missing(root: PathBuf, mut paths: BTreeSet<String>) -> BTreeSet<String> {
    let search = move || {
        let root = File::open(root).ok()?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let open = |path: &String| rustix::fs::openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
        paths.retain(|path| open(path).err() == Some(Errno::NOENT));
        Some(paths)
    };
    Patient::NodesFiles.read(search).flatten().unwrap_or_default()
}

fn vendor(name: &str) -> &str {
    name.split_once('/').map_or(name, |(vendor, _)| vendor)
}

/// `gpu` is the grant's name for it: a UUID already, or an index.
pub fn uuid(resource: &str, gpu: &str) -> Option<String> {
    match gpu.parse() {
        Ok(index) if vendor(resource) == "nvidia.com" => {
            driver::list("/".as_ref(), Vendor::Nvidia).into_iter().nth(index)?.uuid
        }
        Ok(_) => None,
        Err(_) => Some(gpu.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NVIDIA: &str = "nvidia.com/gpu";

    /// Each file is a path, a kind, and its devices' names. Device `a` of `etc/x` is `/dev/etc-a`.
    fn specs(files: &[(&str, &str, &str)]) -> Specs {
        let root = tempfile::tempdir().unwrap();
        let directories = ["etc", "run"].map(|name| root.path().join(name));
        directories
            .iter()
            .for_each(|directory| fs::create_dir(directory).unwrap());
        for (file, kind, names) in files {
            let device = |name| {
                let node = format!(r#"{{"path": "/dev/{}-{name}", "major": 195}}"#, &file[..3]);
                format!(r#"{{"name": "{name}", "containerEdits": {{"deviceNodes": [{node}]}}}}"#)
            };
            let devices = Vec::from_iter(names.split(' ').map(device)).join(",");
            let edits = r#"{"mounts": [{"hostPath": "/lib/libcuda.so.1"}, {"hostPath": "tmpfs"}]}"#;
            let text = format!(r#"{{"kind": "{kind}", "devices": [{devices}], "containerEdits": {edits}}}"#);
            fs::write(root.path().join(file), text).unwrap();
        }
        let kinds = ["amd.com/gpu", NVIDIA, "plugin.nvidia.com/gpu"].map(String::from);
        Specs {
            missing: BTreeSet::new(),
            ..Specs::read_in(&directories, &kinds, root.path())
        }
    }

    fn given(specs: &Specs, resource: &str, gpus: &str) -> Option<String> {
        let handover = specs.hand_over(resource, &Vec::from_iter(gpus.split(' ').map(String::from)), None)?;
        Some([handover.devices, handover.files].concat().join(" "))
    }

    #[test]
    fn gpus_get_the_first_kind_of_their_vendor_that_has_them_all() {
        let specs = specs(&[
            ("etc/amd.json", "amd.com/gpu", "0"),
            ("etc/plugin.json", "plugin.nvidia.com/gpu", "a b"),
            ("etc/nvidia.yaml", NVIDIA, "a"),
            ("etc/broken.yaml", r#"nvidia.com/gpu" ["#, "a"),
        ]);
        assert_eq!(given(&specs, NVIDIA, "a").unwrap(), "nvidia.com/gpu=a /dev/etc-a");
        assert_eq!(
            given(&specs, "nvidia.com/mig-1g.5gb", "a b").unwrap(),
            "plugin.nvidia.com/gpu=a plugin.nvidia.com/gpu=b /dev/etc-a /dev/etc-b"
        );
        assert_eq!(given(&specs, "amd.com/gpu", "0").unwrap(), "amd.com/gpu=0 /dev/etc-0");
        assert_eq!(
            [given(&specs, "example.com/fpga", "0"), given(&specs, NVIDIA, "c")],
            [None, None]
        );
        assert!(specs.first_fault().unwrap().contains("broken.yaml"));
    }

    #[test]
    fn a_later_directory_wins_and_two_files_in_one_spoil_the_device() {
        let (old, new) = (("etc/old.yaml", NVIDIA, "a b"), ("run/new.yaml", NVIDIA, "a b"));
        let sound = specs(&[old, new]);
        assert_eq!(given(&sound, NVIDIA, "a").unwrap(), "nvidia.com/gpu=a /dev/run-a");
        assert_eq!(sound.first_fault(), None);

        let twice = specs(&[old, ("etc/copy.yaml", NVIDIA, "a"), new]);
        assert_eq!(given(&twice, NVIDIA, "a").unwrap(), "/dev/run-a");
        assert_eq!(given(&twice, NVIDIA, "b").unwrap(), "nvidia.com/gpu=b /dev/run-b");
        let fault = twice.first_fault().unwrap();
        assert!(
            fault.contains("etc/copy.yaml") && fault.contains("etc/old.yaml"),
            "{fault}"
        );
    }

    #[test]
    fn a_container_that_is_created_and_cannot_start_keeps_what_it_was_created_with() {
        let specs = specs(&[("etc/nvidia.yaml", NVIDIA, "a")]);
        let devices_after = |creations: [bool; 3]| {
            let mut last = specs.hand_over(NVIDIA, &["a".into()], None).unwrap();
            for is_created in creations {
                if is_created {
                    last.note_creation();
                }
                last = specs.hand_over(NVIDIA, &["a".into()], Some(&last)).unwrap();
            }
            last.devices.len()
        };
        assert_eq!([[true; 3], [false, false, true]].map(devices_after), [1, 0]);
    }

    #[test]
    fn a_stale_library_or_a_runtime_that_keeps_refusing_leaves_the_gpus_to_the_variable() {
        let mut specs = specs(&[("etc/nvidia.yaml", NVIDIA, "a")]);
        let again = |before: &Handover| specs.hand_over(NVIDIA, &["a".into()], Some(before));
        let tries = std::iter::successors(specs.hand_over(NVIDIA, &["a".into()], None), again);
        assert_eq!(Vec::from_iter(tries.take(4).map(|it| it.devices.len())), [1, 1, 0, 0]);

        specs.missing.insert("/lib/libcuda.so.1".into());
        assert_eq!(given(&specs, NVIDIA, "a").unwrap(), "/dev/etc-a");
        assert!(
            specs
                .first_fault()
                .unwrap()
                .contains("nvidia.yaml names /lib/libcuda.so.1")
        );
    }
}
