//! The ways by which a pod can get a GPU that Slurm did not grant.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use crate::text::one_line;
use regex::RegexSet;
use serde_json::Value;

use super::json::{containers, entries, list, text};
use crate::api::keys::annotation;

/// The annotations that name devices: CDI's and NVIDIA's form of it, NRI's sample plugins', GKE's and CRI-O's. The
/// API server matches by this too, so it is RE2.
pub const DEVICE_ANNOTATIONS: &str = r"^(([^/]*\.)?cdi\.k8s\.io|(cdi-devices|devices|mounts)\.(nri\.io|noderesource\.dev)|devices\.(gke|crio)\.io|io\.kubernetes\.cri-o\.Devices)(/|$)";
/// With `swarm-resource` set, NVIDIA's runtime reads this variable in place of its own.
pub const SWARM_VARIABLE: &str = "DOCKER_RESOURCE_GPU";
pub const SWARM_VARIABLES: &str = "DOCKER_RESOURCE_";
/// A limit under this prefix makes kube-scheduler write a claim.
pub const DEVICE_CLASSES: &str = "deviceclass.resource.kubernetes.io/";
/// NVIDIA's runtime can be set to read a mount under this path as a request for a GPU.
pub const DEVICE_MOUNTS: &str = "nvidia-container-devices";

/// In the value of one of those annotations, or in a resource's name. It is RE2 too.
pub const GPU_WORDS: &str = r"[Gg][Pp][Uu]|nvidia\.com/mig-|/dev/(nvidia|dri|kfd)";
/// The host paths of GPUs' own files. It is RE2 too.
pub const GPU_PATHS: &str = r"^[/.]*dev[/.]+(nvidia|(dri|kfd)(/|$))";
/// The values of a device variable that give no device.
pub const NO_DEVICES: [&str; 3] = ["", "void", "none"];
/// How a pod's spec can name `CAP_SYS_ADMIN`, in upper case.
pub const SYS_ADMIN: [&str; 3] = ["SYS_ADMIN", "CAP_SYS_ADMIN", "ALL"];

static PATTERNS: LazyLock<RegexSet> =
    LazyLock::new(|| RegexSet::new([DEVICE_ANNOTATIONS, GPU_WORDS, GPU_PATHS]).unwrap_or_default());

fn matches(pattern: &str, text: &str) -> bool {
    PATTERNS
        .matches(text)
        .iter()
        .any(|found| PATTERNS.patterns()[found] == pattern)
}

/// The field by which the pod asks Dynamic Resource Allocation for devices, if it does.
pub fn claim(pod: &Value) -> Option<&str> {
    let listed = list(&pod["spec"]["resourceClaims"]).first().map(|_| "resourceClaims");
    listed.or_else(|| resource_names(pod).find(|name| name.starts_with(DEVICE_CLASSES)))
}

/// Each way that the pod could take, in words. `is_mapped` tells the resources that admission turns into a request to Slurm.
pub fn all(pod: &Value, is_mapped: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let annotations = device_annotations(pod).map(|(name, _)| name.as_str());
    let mut ways = of_injected(pod, is_mapped);
    ways.extend(claim(pod).into_iter().chain(annotations).map(one_line));
    ways.extend(host_paths(pod, is_all_of_dev));
    ways.extend(
        every_container(pod)
            .filter(|it| is_privileged(it))
            .map(|it| within(it, "privileged")),
    );
    ways
}

/// Those that serve nothing but a GPU, leaving out [claims](super::claims).
pub fn of_injected(pod: &Value, is_mapped: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let mut ways = requests(pod, |name| is_gpu_resource(name) && !is_mapped(name));
    ways.extend(host_paths(pod, |path| matches(GPU_PATHS, path)));
    ways.extend(every_container(pod).filter_map(|container| runtime_request(container, &[])));
    ways
}

/// The same for a pod that is not injected. `variables` are those from which a runtime reads devices. Monitoring
/// exporters and drivers, which are privileged or have `SYS_ADMIN`, name the GPUs to look at them and not to compute.
pub fn of_uninjected(pod: &Value, is_mapped: impl Fn(&str) -> bool, variables: &[&str]) -> BTreeSet<String> {
    let is_admin = |container: &Value| is_privileged(container) || has_sys_admin(container);
    let mut ways = requests(pod, |name| is_gpu_resource(name) || is_mapped(name));
    ways.extend(host_paths(pod, |path| matches(GPU_PATHS, path)).filter(|_| !every_container(pod).any(is_admin)));
    let plain = every_container(pod).filter(|container| !is_admin(container));
    ways.extend(plain.filter_map(|container| runtime_request(container, variables)));
    ways
}

pub fn is_privileged(container: &Value) -> bool {
    container["securityContext"]["privileged"] == true
}

pub fn has_sys_admin(container: &Value) -> bool {
    let added = list(&container["securityContext"]["capabilities"]["add"]);
    added
        .iter()
        .any(|name| SYS_ADMIN.iter().any(|it| it.eq_ignore_ascii_case(text(name))))
}

fn is_gpu_resource(name: &str) -> bool {
    matches(GPU_WORDS, name) && !name.starts_with(DEVICE_CLASSES)
}

fn requests(pod: &Value, is_wanted: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let annotations = device_annotations(pod).filter(|(_, value)| matches(GPU_WORDS, text(value)));
    let resources = resource_names(pod).filter(|name| is_wanted(name));
    resources
        .chain(annotations.map(|(name, _)| name.as_str()))
        .map(one_line)
        .collect()
}

fn device_annotations(pod: &Value) -> impl Iterator<Item = (&String, &Value)> {
    entries(&pod["metadata"]["annotations"]).filter(|(name, _)| matches(DEVICE_ANNOTATIONS, name))
}

fn host_paths(pod: &Value, is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = String> {
    let paths = list(&pod["spec"]["volumes"])
        .iter()
        .filter_map(|volume| volume["hostPath"]["path"].as_str());
    paths
        .filter(move |path| is_wanted(path))
        .map(|path| format!("the hostPath {}", one_line(path)))
}

fn every_container(pod: &Value) -> impl Iterator<Item = &Value> {
    containers(pod).chain(list(&pod["spec"]["ephemeralContainers"]))
}

fn within(container: &Value, way: &str) -> String {
    format!("{} in container {}", one_line(way), one_line(text(&container["name"])))
}

/// A mount or a variable that the container runtime takes for a request.
fn runtime_request(container: &Value, variables: &[&str]) -> Option<String> {
    let mounts = list(&container["volumeMounts"])
        .iter()
        .map(|mount| text(&mount["mountPath"]));
    let gives_none = |variable: &Value| match &variable["valueFrom"] {
        Value::Null => NO_DEVICES.contains(&text(&variable["value"])),
        _ => variables.is_empty() && is_our_variable(variable),
    };
    let set = list(&container["env"]).iter().filter(|variable| !gives_none(variable));
    let named = set
        .map(|variable| text(&variable["name"]))
        .filter(|name| name.starts_with(SWARM_VARIABLES) || variables.contains(name));
    let mut ways = mounts.filter(|path| path.contains(DEVICE_MOUNTS)).chain(named);
    ways.next().map(|way| within(container, way))
}

pub fn resource_names(pod: &Value) -> impl Iterator<Item = &str> {
    let amounts =
        containers(pod).flat_map(|container| ["requests", "limits"].map(|kind| &container["resources"][kind]));
    amounts
        .flat_map(entries)
        .filter(|(_, amount)| **amount != "0")
        .map(|(name, _)| name.as_str())
}

fn is_all_of_dev(host_path: &str) -> bool {
    host_path
        .split('/')
        .filter(|part| !["", "."].contains(part))
        .eq(["dev"])
}

/// Whether admission added this entry of a container's env.
pub fn is_our_variable(variable: &Value) -> bool {
    let path = text(&variable["valueFrom"]["fieldRef"]["fieldPath"]).trim_start_matches("metadata.annotations['");
    path.starts_with(annotation::GPUS)
        || path
            .strip_prefix(annotation::ENV)
            .is_some_and(|rest| rest.starts_with(text(&variable["name"])))
}
