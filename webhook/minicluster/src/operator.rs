//! Says in our own fields what a manifest means to the Flux Operator.

use std::collections::BTreeMap;

use admission::podspec::json;
use serde_json::{Value, json};

use super::container::{MOST_VOLUMES, SHARED_MEMORY};
use super::spec::{MOST_CONTAINERS, MiniClusterSpec};

pub const GROUP: &str = "flux-framework.org";
pub const VERSION: &str = "v1alpha2";
pub const DEFAULT_IMAGE: &str = "ghcr.io/rse-ops/accounting:app-latest";
/// The default of the operator's earlier releases, which manifests still spell out in host names.
const OLD_SERVICE: &str = "flux-service";
const BATCH_LOGS: &str = "/tmp/fluxout";
/// Maps of the user's, in which an empty value is a value.
const VERBATIM: [&str; 8] = [
    "annotations",
    "csiDriverAttributes",
    "environment",
    "jobLabels",
    "labels",
    "nodeSelector",
    "securityContext",
    "volumes",
];

/// Also returns a warning for each field that has no effect there.
pub fn translate(mut spec: Value, name: &str) -> serde_json::Result<(MiniClusterSpec, Vec<String>)> {
    // Admission comes before the schema's own limits, and `settle_volumes` multiplies these two.
    let mut lists = ["containers", "services"]
        .into_iter()
        .map(|list| json::list(&spec[list]));
    let is_too_large = |container: &Value| json::entries(&container["volumes"]).count() > MOST_VOLUMES;
    if lists.any(|list| list.len() > MOST_CONTAINERS || list.iter().any(is_too_large)) {
        return Err(serde::de::Error::custom("too many containers or volumes"));
    }
    drop_unset(&mut spec);
    for list in ["containers", "services"] {
        for container in json::items_mut(&mut spec, &[list]) {
            json::make_object(container, &[])
                .entry("image")
                .or_insert(DEFAULT_IMAGE.into());
            let volumes = json::find(container, &["volumes"]).and_then(Value::as_object_mut);
            volumes
                .into_iter()
                .flat_map(|volumes| volumes.values_mut())
                .for_each(drop_unset);
        }
    }
    let mut warnings = Vec::new();
    let has_old_name =
        spec["network"]["headlessName"].is_null() && spec.to_string().contains(&format!(".{OLD_SERVICE}"));
    warnings.extend(has_old_name.then(|| {
        format!(
            "the spec uses the Service {OLD_SERVICE}, so this MiniCluster's is named that. By default it is named as \
             its MiniCluster, a lead's too: set network.headlessName"
        )
    }));
    for (parent, field, default) in [
        (
            "network",
            "headlessName",
            json!(if has_old_name { OLD_SERVICE } else { name }),
        ),
        ("flux", "container", json!({})),
        ("pod", "automountServiceAccountToken", json!(false)),
    ] {
        json::make_object(&mut spec, &[parent]).entry(field).or_insert(default);
    }
    let mut spec: MiniClusterSpec = serde_json::from_value(spec)?;
    settle_containers(&mut spec, name, &mut warnings);
    settle_volumes(&mut spec, &mut warnings);
    Ok((spec, warnings))
}

/// To Go an empty string or a 0 is no value, and the Python SDK sends those for every field that it is not given.
fn drop_unset(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_unset),
        Value::Object(fields) => fields.retain(|name, value| {
            if !VERBATIM.contains(&name.as_str()) {
                drop_unset(value);
            }
            let is_zero = *value == 0
                && ["size", "minSize", "maxSize", "backoffLimit", "port", "logLevel"].contains(&name.as_str());
            !(is_zero || *value == "" || *value == json!({}))
        }),
        // An amount of bytes can be beyond the 32 bits of Kubernetes' type for a number or a string.
        Value::Number(number) if number.as_i64() > Some(i32::MAX.into()) => *value = number.to_string().into(),
        _ => {}
    }
}

/// The operator writes a script through a here-document, so its users escape what is to be expanded later.
fn unescape(script: &str) -> String {
    let parts = script
        .split(r"\\")
        .map(|part| part.replace(r"\$", "$").replace(r"\`", "`"));
    Vec::from_iter(parts).join(r"\")
}

fn settle_containers(spec: &mut MiniClusterSpec, name: &str, warnings: &mut Vec<String>) {
    let is_lone = spec.containers.len() == 1;
    for container in &mut spec.containers {
        container.run_flux |= is_lone;
        container.commands.script = container.commands.script.as_deref().map(unescape);
        if !container.run_flux {
            // The hooks of a sidecar run with no command too, and the image's entrypoint then does not.
            let has_hooks = json::entries(&json!(container.commands)).next().is_some();
            if has_hooks && container.text().is_none() && !container.no_wrap_entrypoint {
                container.command = Some("true".into());
            }
            continue;
        }
        if container.name.take().is_some_and(|given| given != name) {
            warnings.push(format!(
                "the name of the container that runs Flux has no effect: it is named {name}"
            ));
        }
        if spec.interactive && container.text().is_some() {
            warnings.push("the command is not run, since interactive is set: remove one of the two".into());
            (container.command, container.commands.script) = (None, None);
        }
        if std::mem::take(&mut container.no_wrap_entrypoint) {
            warnings.push("noWrapEntrypoint has no effect on the container that runs Flux".into());
        }
        if container.commands.service_pre.take().is_some() {
            warnings.push("commands.servicePre has no effect on the container that runs Flux".into());
        }
        if container.batch_raw && !container.batch {
            warnings.push("batchRaw has no effect without batch".into());
            container.batch_raw = false;
        }
        if container.batch {
            container.logs.get_or_insert_with(|| BATCH_LOGS.to_owned());
        }
    }
    if let Some(submit) = &mut spec.flux.submit_command {
        submit.push_str(" --quiet --watch");
    }
}

fn settle_volumes(spec: &mut MiniClusterSpec, warnings: &mut Vec<String>) {
    for containers in [&mut spec.containers, &mut spec.services] {
        // A container also gets the volumes of those before it.
        let mut so_far = BTreeMap::new();
        for container in containers {
            for (name, volume) in container.volumes.iter_mut().filter(|(_, volume)| volume.empty_dir) {
                if volume.mount_path() != SHARED_MEMORY {
                    warnings.push(format!(
                        "the path of volume {name} has no effect: an emptyDir is at {SHARED_MEMORY}"
                    ));
                }
                volume.path.clear();
            }
            so_far.append(&mut container.volumes);
            container.volumes.clone_from(&so_far);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_container_runs_flux_from_a_view_whatever_empty_values_a_client_adds() {
        let container =
            json!({ "name": "", "command": "lmp", "environment": { "EMPTY": "" }, "commands": { "script": "" } });
        let flux = json!({ "bursting": { "leadBroker": { "address": "", "name": "", "size": 0 } }, "optionFlags": "" });
        let (spec, warnings) = translate(
            json!({ "maxSize": 0, "tasks": 0, "flux": flux, "containers": [container] }),
            "sim",
        )
        .unwrap();
        let main = &spec.containers[0];
        assert!(main.run_flux && main.environment.contains_key("EMPTY") && warnings.is_empty());
        assert_eq!(
            (main.image.as_str(), spec.network.headless_name.as_str()),
            (DEFAULT_IMAGE, "sim")
        );
        assert!(spec.flux.container.is_some() && spec.flux.bursting.is_none() && spec.flux.option_flags.is_none());
        assert_eq!(
            (spec.max_size, spec.tasks, spec.pod.automount_service_account_token),
            (None, 0, Some(false))
        );
    }

    #[test]
    fn a_script_is_unescaped_a_large_amount_is_read_and_a_huge_spec_is_not() {
        let script = json!({ "script": r"echo \${FLUX_TASK_RANK} \\$HOME \n" });
        let container = json!({ "commands": script, "resources": { "limits": { "memory": 1u64 << 32 } } });
        let (spec, _) = translate(json!({ "containers": [container] }), "sim").unwrap();
        assert_eq!(spec.containers[0].text(), Some(r"echo ${FLUX_TASK_RANK} \$HOME \n"));
        assert!(translate(json!({ "containers": vec![json!({}); 17] }), "sim").is_err());
    }

    #[test]
    fn a_manifest_that_spells_out_the_old_service_gets_it() {
        let (spec, warnings) = translate(
            json!({ "containers": [{ "command": "curl sim-services.flux-service" }] }),
            "sim",
        )
        .unwrap();
        assert_eq!(
            (spec.network.headless_name.as_str(), warnings.len()),
            ("flux-service", 1)
        );
    }

    #[test]
    fn what_the_operator_passes_over_is_passed_over_with_a_warning() {
        let volumes = json!({ "shm": { "emptyDir": true, "path": "/scratch" } });
        let main = json!({ "name": "app", "runFlux": true, "command": "sleep 1", "volumes": volumes });
        let sidecar = json!({ "name": "metrics", "commands": { "post": "serve" } });
        let (spec, warnings) = translate(json!({ "interactive": true, "containers": [main, sidecar] }), "sim").unwrap();
        assert_eq!(
            Vec::from_iter(spec.containers.iter().map(|it| it.text())),
            [None, Some("true")]
        );
        assert_eq!(spec.containers[1].volumes["shm"].mount_path(), "/dev/shm");
        assert_eq!(warnings.len(), 3, "{warnings:?}");
    }
}
