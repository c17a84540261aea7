//! The requests in which a pod may ask for a GPU outside Slurm. The conditions follow `common::k8s::bypass` closely,
//! since all that they match is refused while we are down.

use admission::Settings;
use admission::rules::selector::Selector;
use common::api::keys::{Key, annotation};
use common::k8s::bypass;
use serde_json::json;

use super::entry::{Entry, Trigger, not_exempt};

pub fn entries(settings: &Settings) -> Vec<Entry> {
    let has_sys_admin = format!(
        "container.?securityContext.?capabilities.?add.orValue([]).exists(name, name.upperAscii() in {})",
        json!(bypass::SYS_ADMIN)
    );
    let resources = Vec::from_iter(settings.gpu_resources.iter().map(|gpu| &gpu.resource));
    let fill_in = |text: &str| {
        let text = text
            .trim()
            .replace("ASKS_THE_RUNTIME", include_str!("asks_the_runtime.cel").trim());
        // What the administrator wrote comes last, so that nothing in it is replaced.
        let values = [
            ("ANNOTATIONS", json!(bypass::DEVICE_ANNOTATIONS)),
            ("WORDS", json!(bypass::GPU_WORDS)),
            ("PATHS", json!(bypass::GPU_PATHS)),
            ("CLASSES", json!(bypass::DEVICE_CLASSES)),
            ("MOUNTS", json!(bypass::DEVICE_MOUNTS)),
            ("SWARM", json!(bypass::SWARM_VARIABLES)),
            ("NO_DEVICES", json!(bypass::NO_DEVICES)),
            ("RESOURCES", json!(resources)),
            ("VARIABLES", json!(settings.device_variables())),
        ];
        let text = text.replace("HAS_SYS_ADMIN", &has_sys_admin);
        values
            .iter()
            .fold(text, |text, (name, value)| text.replace(name, &value.to_string()))
    };
    let label = |name: &str| format!("pod.?metadata.?labels[?{}].orValue('')", json!(name));
    // The main entry takes these.
    let is_injected = format!(
        "({} != '' || {} == 'enabled')",
        label(annotation::STATUS),
        label(&Key::Injection.qualified())
    );
    let asks = format!("!{is_injected} && ({})", fill_in(include_str!("asks_for_gpus.cel")));
    let is_admin = format!(
        "!{is_injected} && (pod.spec.?initContainers.orValue([]) + pod.spec.?containers.orValue([])).exists(container, {has_sys_admin})"
    );
    let entry =
        |trigger: Trigger, name, expression: &str| trigger.entry(name, &Selector::default(), expression, settings);
    let mut entries = vec![entry(
        Trigger::PodEdit,
        "gpus",
        &fill_in(include_str!("gains_gpus.cel")),
    )];
    if !settings.rules.allow_uninjected_gpus {
        // A template gets only a warning, and a storage plugin must start while we are down.
        let optional = [
            entry(Trigger::Template, "gpus", &asks),
            entry(Trigger::NewPod, "sys-admin", &is_admin),
        ];
        entries.push(entry(Trigger::NewPod, "gpus", &asks));
        entries.extend(optional.map(|entry| Entry {
            is_optional: true,
            ..entry
        }));
    }
    entries
        .iter_mut()
        .for_each(|entry| entry.conditions.push(not_exempt(settings)));
    entries
}
