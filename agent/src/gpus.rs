//! The node's names for a granted GPU: its CDI device, and its UUID.

use std::fs;
use std::path::PathBuf;

use common::gpus::driver::{self, Vendor};
use serde::Deserialize;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CdiDevice {
    /// `KIND=NAME`.
    pub name: String,
    /// Its device files in the container.
    pub files: Vec<String>,
}

#[derive(Deserialize)]
struct Spec {
    kind: String,
    devices: Vec<Device>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edits {
    #[serde(default)]
    device_nodes: Vec<DeviceNode>,
}

#[derive(Deserialize)]
struct DeviceNode {
    path: String,
}

/// Under the first kind of the resource's vendor that has them all. The runtime refuses a container for a device that
/// no specification has, so without one the GPUs are left to the variable.
pub fn resolve(directories: &[PathBuf], kinds: &[String], resource: &str, gpus: &[String]) -> Option<Vec<CdiDevice>> {
    let files = directories
        .iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let specs: Vec<Spec> = files
        .filter(|path| path.extension().is_some_and(|end| end == "json" || end == "yaml"))
        .filter_map(|path| serde_saphyr::from_str(&fs::read_to_string(path).ok()?).ok())
        .collect();
    let find = |kind: &String, name: &str| {
        let mut devices = specs
            .iter()
            .filter(|spec| spec.kind == *kind)
            .flat_map(|spec| &spec.devices);
        let nodes = &devices.find(|device| device.name == name)?.container_edits.device_nodes;
        Some(CdiDevice {
            name: format!("{kind}={name}"),
            files: nodes.iter().map(|node| node.path.clone()).collect(),
        })
    };
    let device = |kind, gpu: &String| find(kind, gpu).or_else(|| find(kind, &uuid(resource, gpu)?));
    let mut kinds = kinds.iter().filter(|kind| vendor(kind).ends_with(vendor(resource)));
    kinds.find_map(|kind| gpus.iter().map(|gpu| device(kind, gpu)).collect())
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

    #[test]
    fn gpus_get_the_first_kind_of_their_vendor_that_has_them_all() {
        let directory = tempfile::tempdir().unwrap();
        let device =
            |name| format!(r#"{{"name": "{name}", "containerEdits": {{"deviceNodes": [{{"path": "/dev/{name}"}}]}}}}"#);
        let json = |kind, devices: &[String]| format!(r#"{{"kind": "{kind}", "devices": [{}]}}"#, devices.join(","));
        for (file, text) in [
            ("amd.json", json("amd.com/gpu", &[device("0")])),
            (
                "plugin.json",
                json("plugin.nvidia.com/gpu", &[device("GPU-a"), device("GPU-b")]),
            ),
            (
                "nvidia.yaml",
                format!(
                    "---\ncdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n- {}\n",
                    device("GPU-a")
                ),
            ),
            ("broken.yaml", "kind: [".into()),
        ] {
            fs::write(directory.path().join(file), text).unwrap();
        }
        let kinds = ["amd.com/gpu", "nvidia.com/gpu", "plugin.nvidia.com/gpu"].map(String::from);
        let names = |resource, gpus: &str| {
            let gpus: Vec<_> = gpus.split(',').map(String::from).collect();
            let devices = resolve(&[directory.path().into(), "/missing".into()], &kinds, resource, &gpus)?;
            Some(
                devices
                    .iter()
                    .map(|it| format!("{} {}", it.name, it.files[0]))
                    .collect::<Vec<_>>()
                    .join(", "),
            )
        };
        assert_eq!(
            names("nvidia.com/gpu", "GPU-a").unwrap(),
            "nvidia.com/gpu=GPU-a /dev/GPU-a"
        );
        assert_eq!(
            names("nvidia.com/mig-1g.5gb", "GPU-a,GPU-b").unwrap(),
            "plugin.nvidia.com/gpu=GPU-a /dev/GPU-a, plugin.nvidia.com/gpu=GPU-b /dev/GPU-b"
        );
        assert_eq!(names("amd.com/gpu", "0").unwrap(), "amd.com/gpu=0 /dev/0");
        assert_eq!(
            [names("example.com/fpga", "0"), names("nvidia.com/gpu", "GPU-c")],
            [None, None]
        );
    }
}
