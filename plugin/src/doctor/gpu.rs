//! Whether a container gets the GPUs that Slurm granted. The variable proves nothing, so it goes by device files.

use common::api::inspection::Checkup;
use common::api::keys::annotation;
use common::api::protocol::Devices;
use common::api::{AMD_VARIABLE, NVIDIA_VARIABLE, Reason, ReasonCode};
use common::text::count;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::finding::Finding;
use crate::pods;

const OPERATORS_PREFIX: &str = "runtime.nvidia.com/gpu=";
const NO_VARIABLE_WORKS: &str = "No variable can work with the GPU Operator's cdi.nriPluginEnabled, or with \
    accept-nvidia-visible-devices-envvar-when-unprivileged = false: turn that off on the shared nodes, or give them the \
    node agent, NRI and a CDI specification (`nvidia-ctk cdi generate`). NVIDIA's DRA driver serves instead where most \
    of them have it, and --runtime-class is not set.";

/// For a trial pod that admission refused, if that is for its runtime class.
pub fn refused(why: &str) -> Option<Finding> {
    let fix = format!("Set --runtime-class to a class that `kubectl get runtimeclass` lists. {NO_VARIABLE_WORKS}");
    why.contains("RuntimeClass")
        .then(|| Finding::fail(format!("a pod with a GPU is refused: {why}"), fix))
}

/// Nothing if the pod did not get as far as its container.
pub fn judge(pod: &Pod, log: Option<&str>, checkup: &Checkup) -> Option<Finding> {
    let node = pods::node(pod)?;
    if let Some(reason) = Reason::read(pod.annotations())
        && reason.code == ReasonCode::UnidentifiedGpus
        && let Some((problem, fix)) = reason.message.split_once(": ")
    {
        return Some(Finding::fail(
            format!("no pod with a GPU starts. {problem}"),
            format!("On that node: {fix}."),
        ));
    }
    let granted = pod
        .metadata
        .annotations
        .iter()
        .flatten()
        .find(|(name, _)| name.starts_with(annotation::GPUS))?
        .1;
    if let Some(why) = pods::containers(pod)
        .filter(|it| !pods::is_ours(it))
        .find_map(pods::start_error)
    {
        // The cause is at the end, after each layer's own words.
        let cause = why.rmatch_indices(": ").nth(1).map_or(why, |(at, _)| &why[at + 2..]);
        return Some(Finding::fail(
            format!("the runtime of {node} refuses {granted}: {cause}"),
            for_a_refusal(why, checkup),
        ));
    }
    let mut lines = log.unwrap_or_default().lines();
    let Some(devices) = lines.find_map(|line| serde_json::from_str(line).ok()) else {
        let has_run = pods::has_finished(pod) && pods::annotation(pod, annotation::STOPPED).is_none();
        return has_run.then(|| Finding::skip("the trial's log cannot be read, or the shim is older than this plugin"));
    };
    let names: Vec<_> = granted
        .split(',')
        .map(|name| name.strip_prefix(&checkup.gpu_device_prefix).unwrap_or(name))
        .collect();
    Some(compare(&names, &devices, node, checkup))
}

fn for_a_refusal(why: &str, checkup: &Checkup) -> String {
    match (why.contains(pods::UNRESOLVABLE), checkup.gpu_device_prefix.as_str()) {
        (true, OPERATORS_PREFIX) => "Upgrade NVIDIA's container toolkit on that node.".into(),
        (true, _) => format!("Set --gpu-device-prefix={OPERATORS_PREFIX}, as NVIDIA's GPU Operator needs from 25.10."),
        (false, "") => "Check the driver with `nvidia-smi -L` on that node, and its files in gres.conf.".into(),
        (false, _) => {
            "A runtime in legacy mode takes no --gpu-device-prefix. Else check the driver on that node.".into()
        }
    }
}

fn compare(granted: &[&str], devices: &Devices, node: &str, checkup: &Checkup) -> Finding {
    let (names, variable) = (granted.join(","), checkup.gpu_variable.as_str());
    let (stem, minors) = match variable {
        NVIDIA_VARIABLE => ("/dev/nvidia", Vec::from_iter(devices.nvidia.keys())),
        AMD_VARIABLE => ("/dev/dri/renderD", Vec::from_iter(&devices.render)),
        _ => return Finding::skip(format!("the device files that {variable} gives are not known")),
    };
    let files = Vec::from_iter(minors.iter().map(|minor| format!("{stem}{minor}")));
    let has = |what: &str| format!("Slurm granted GPU {names} on {node}, and the container has {what}");
    if files.is_empty() {
        return Finding::fail(has("no GPU"), for_no_device(checkup));
    }
    // Slices of one GPU share its device file.
    let is_mig = granted.iter().any(|name| name.starts_with("MIG-"));
    let mut uuids = devices
        .nvidia
        .values()
        .flatten()
        .filter(|_| granted.iter().all(|name| name.starts_with("GPU-")));
    if files.len() > granted.len() || (files.len() < granted.len() && !is_mig) {
        let fix =
            "Look for what else gives containers devices there: a base runtime spec, an OCI hook or an NRI plugin.";
        Finding::fail(
            has(&format!("{}: {}", count(files.len() as u64, "GPU"), files.join(", "))),
            fix,
        )
    } else if let Some(other) = uuids.find(|uuid| !granted.contains(&uuid.as_str())) {
        Finding::fail(
            has(other),
            "The node's CDI specification is out of date: generate it again.",
        )
    } else {
        Finding::pass(has(&files.join(", ")))
    }
}

fn for_no_device(checkup: &Checkup) -> String {
    match &checkup.runtime_class {
        _ if checkup.gpu_variable == AMD_VARIABLE => {
            "Make AMD's container runtime the node's default, or name its class with --runtime-class.".into()
        }
        Some(class) => format!(
            "The runtime of class {class} ignores {}. {NO_VARIABLE_WORKS}",
            checkup.gpu_variable
        ),
        None => format!(
            "NVIDIA's runtime is not the node's default. Set --runtime-class=nvidia, and with the GPU Operator from \
             25.10 also --gpu-device-prefix={OPERATORS_PREFIX}\n{NO_VARIABLE_WORKS}"
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::finding::Verdict::*;
    use super::*;
    use crate::pods::samples::{container, injected};

    fn checkup() -> Checkup {
        Checkup {
            gpu_variable: NVIDIA_VARIABLE.into(),
            ..Checkup::default()
        }
    }

    #[test]
    fn only_the_granted_devices_pass() {
        for (granted, has, outcome) in [
            ("2", json!({ "2": null }), Pass),
            // The runtime's index is no file's number.
            ("2", json!({ "3": null }), Pass),
            ("GPU-a", json!({ "3": "GPU-a" }), Pass),
            ("GPU-a", json!({ "3": "GPU-b" }), Fail),
            ("GPU-a", json!({ "2": "GPU-a", "3": null }), Fail),
            ("GPU-a", json!({}), Fail),
            ("MIG-a,MIG-b", json!({ "0": "GPU-c" }), Pass),
        ] {
            let pod = injected(&[("gpus.0-0", granted)], json!({ "phase": "Succeeded" }));
            let log = json!({ "nvidia": has, "render": [] }).to_string();
            assert_eq!(
                judge(&pod, Some(&log), &checkup()).unwrap().outcome,
                outcome,
                "{granted}: {has}"
            );
        }
    }

    #[test]
    fn each_way_to_get_no_gpu_has_its_own_fix() {
        let with_class = Checkup {
            runtime_class: Some("nvidia".into()),
            ..checkup()
        };
        assert!(for_no_device(&checkup()).contains("--runtime-class=nvidia"));
        assert!(for_no_device(&with_class).starts_with("The runtime of class nvidia ignores"));
        let message =
            "OCI runtime create failed: failed to inject CDI devices: unresolvable CDI devices a/b=GPU-a: unknown";
        let trial = container(
            "trial",
            json!({ "terminated": { "exitCode": 128, "reason": "StartError", "message": message } }),
        );
        let pod = injected(
            &[("gpus.0-0", "GPU-a")],
            json!({ "phase": "Failed", "containerStatuses": [trial] }),
        );
        let finding = judge(&pod, None, &with_class).unwrap();
        assert!(finding.message.contains("unresolvable") && finding.fix.unwrap().contains(OPERATORS_PREFIX));
    }

    #[test]
    fn a_trial_that_told_nothing_is_no_pass() {
        let pod = |phase| injected(&[("gpus.0-0", "0")], json!({ "phase": phase }));
        assert_eq!(
            judge(&pod("Failed"), Some("usage: slurm-shim"), &checkup())
                .unwrap()
                .outcome,
            Skip
        );
        assert_eq!(judge(&pod("Pending"), None, &checkup()), None);
    }
}
