//! The files that the pods get: the scripts, each container's settings for them, and the keys.

use std::collections::BTreeMap;

use common::api::minicluster::{CONFIG_FILE, FILES_DIR, SSH_KEY_FILE};

use super::group::Group;
use super::layout::{Layout, NamedContainer, Part, Role};
use super::{bursting, curve};

const SCRIPTS: [(&str, &str); 3] = [
    ("entry.sh", include_str!("scripts/entry.sh")),
    ("prelude.sh", include_str!("scripts/prelude.sh")),
    ("command.sh", include_str!("scripts/command.sh")),
];
const FLUX_SCRIPTS: [(&str, &str); 3] = [
    ("broker.sh", include_str!("scripts/broker.sh")),
    ("instance.sh", include_str!("scripts/instance.sh")),
    ("affinity.lua", include_str!("scripts/affinity.lua")),
];
pub const RSH_FILE: &str = "rsh";

/// The keys are new at each call.
pub fn files(layout: &Layout<'_>, part: Part) -> anyhow::Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    let mut add = |name: &str, text: &str| drop(files.insert(name.to_owned(), text.to_owned()));
    SCRIPTS.iter().for_each(|(name, text)| add(name, text));
    add(CONFIG_FILE, &serde_json::to_string(&layout.config())?);
    for named in layout.containers(part) {
        let Some(role) = named.role else { continue };
        add(
            &format!("{}.settings", named.name),
            &settings(layout, part, &named, role),
        );
        if let Some(program) = program(&named) {
            add(&format!("{}.script", named.name), program);
        }
        if role == Role::Launcher {
            add(RSH_FILE, include_str!("scripts/rsh.sh"));
            add(
                SSH_KEY_FILE,
                &common::ssh::generate_key()?.to_openssh(Default::default())?,
            );
        }
        if role == Role::Flux {
            let flux = &layout.spec.flux;
            FLUX_SCRIPTS.iter().for_each(|(name, text)| add(name, text));
            match &flux.curve_cert {
                Some(given) => add("curve.cert", given),
                None => add("curve.cert", &curve::generate_certificate(&layout.name)?),
            }
            if layout.view().is_some() {
                add("view.sh", include_str!("scripts/view.sh"));
                let export = |(name, value): (&String, &String)| format!("export {name}=\"{value}\"\n");
                add(
                    "view-environment",
                    &String::from_iter(flux.environment.iter().map(export)),
                );
            }
            flux.broker_config.iter().for_each(|config| add("broker.toml", config));
        }
    }
    Ok(files)
}

/// A command that names its own interpreter, and so has to be a file.
fn program<'a>(named: &NamedContainer<'a>) -> Option<&'a str> {
    let is_list_of_jobs = named.container.batch && !named.container.batch_raw;
    named
        .container
        .text()
        .filter(|text| text.starts_with("#!") && !is_list_of_jobs)
}

/// The variables of `prelude.sh`.
fn settings(layout: &Layout<'_>, part: Part, named: &NamedContainer<'_>, role: Role) -> String {
    let (container, hooks, logging) = (named.container, &named.container.commands, &layout.spec.logging);
    let command = match program(named) {
        Some(_) => Some(format!("{FILES_DIR}/{}.script", named.name)),
        None => container.text().map(str::to_owned),
    };
    let beside_flux = role == Role::Beside && part == Part::Members && layout.role() == Some(Role::Flux);
    let mut settings = vec![
        ("role", Some(format!("{role:?}").to_ascii_lowercase())),
        ("command", command),
        ("prefix", hooks.prefix.as_deref().map(|prefix| prefix.trim().to_owned())),
        ("logs", container.logs.clone()),
        ("wait_for_flux", switch(beside_flux && !layout.spec.flux.no_wait_socket)),
        ("strict", switch(logging.strict)),
        ("quiet", switch(logging.quiet)),
        (
            "quiet_but_for_post",
            switch(logging.quiet && layout.group == Group::FluxOperator),
        ),
        ("debug", switch(logging.debug)),
        ("hook_init", hooks.init.clone()),
        ("hook_pre", hooks.pre.clone()),
        ("hook_broker_pre", hooks.broker_pre.clone()),
        ("hook_worker_pre", hooks.worker_pre.clone()),
        ("hook_service_pre", hooks.service_pre.clone()),
        ("hook_post", hooks.post.clone()),
    ];
    if part == Part::Members {
        settings.extend([
            ("flux_mount", layout.flux_mount().map(str::to_owned)),
            ("flux_view", switch(layout.view().is_some())),
            (
                "flux_python_path",
                layout.view().and_then(|view| view.python_path.clone()),
            ),
            ("flux_simple", switch(layout.spec.flux.scheduler.simple)),
            (
                "retries",
                layout
                    .retries()
                    .filter(|_| named.is_main)
                    .map(|retries| retries.to_string()),
            ),
        ]);
    }
    if role == Role::Flux {
        settings.extend(flux_settings(layout, named));
    }
    let line = |(name, value): (&str, Option<String>)| Some(format!("{name}='{}'\n", value?.replace('\'', r"'\''")));
    settings.into_iter().filter_map(line).collect()
}

fn flux_settings(layout: &Layout<'_>, named: &NamedContainer<'_>) -> Vec<(&'static str, Option<String>)> {
    let (spec, flux, container) = (layout.spec, &layout.spec.flux, named.container);
    let way = container.text().map(|text| match () {
        () if container.batch_raw => "raw",
        () if container.batch => "batch",
        // As a job it would hold a core that its own jobs wait for.
        () if container.launcher || text.trim_start().starts_with("flux ") => "launcher",
        () => "submit",
    });
    let flags = [
        flux.option_flags.as_deref().map(str::trim),
        spec.logging.debug.then_some("-vvv"),
    ];
    let submit = flux.submit_command.as_deref().map_or("flux run", str::trim);
    vec![
        ("flux_hosts", Some(bursting::hosts(layout))),
        ("flux_lead", bursting::lead_address(layout)),
        ("flux_topology", flux.topology.clone()),
        ("flux_own_socket", switch(flux.disable_socket)),
        ("flux_slots", Some(layout.slots().to_string())),
        ("flux_quorum", Some(layout.least.to_string())),
        ("flux_way", way.map(str::to_owned)),
        (
            "flux_shape",
            Some(format!("-N{} -n{}", spec.size.min(layout.tasks()), layout.tasks())),
        ),
        (
            "flux_flags",
            Some(flags.into_iter().flatten().collect::<Vec<_>>().join(" ")),
        ),
        ("flux_submit", Some(submit.to_owned())),
        ("flux_wrap", flux.wrap.clone()),
        (
            "flux_log_level",
            Some(if spec.logging.quiet { 0 } else { flux.log_level }.to_string()),
        ),
        ("flux_connect_timeout", Some(flux.connect_timeout.clone())),
        ("flux_zeromq", switch(spec.logging.zeromq)),
        // Flux's own scheduler is first come, first served as well.
        (
            "flux_queue_policy",
            flux.scheduler.queue_policy.clone().filter(|policy| policy != "fcfs"),
        ),
        ("flux_archive", spec.archive.path.clone()),
        ("flux_retry", switch(!flux.complete_workers)),
        ("flux_stay", switch(spec.interactive || way.is_none())),
    ]
}

fn switch(on: bool) -> Option<String> {
    on.then(|| "1".to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::layout::example;

    fn files_of(spec: Value) -> BTreeMap<String, String> {
        files(&Layout::of(&example(spec)), Part::Members).unwrap()
    }

    #[test]
    fn any_command_reaches_the_shell_unchanged() {
        let command = "echo 'it'\"'\"s $HOME $(date) `id` \\\n\tdone'";
        let files = files_of(json!({ "containers": [{ "image": "i", "command": command }] }));
        let script = format!("{}printf %s \"$command\"", files["sim.settings"]);
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), command);
    }

    #[test]
    fn the_scripts_and_the_controller_agree_on_their_names() {
        let container = json!({ "image": "i", "runFlux": true, "command": "true" });
        let cluster = example(json!({ "containers": [container] }));
        let layout = Layout::of(&cluster);
        let files = files(&layout, Part::Members).unwrap();
        for (name, _) in flux_settings(&layout, &layout.main().unwrap()) {
            assert!(files["prelude.sh"].contains(&format!("{name}=''")), "{name}");
        }
        assert!(files["prelude.sh"].contains(&format!(
            "files={FILES_DIR}\nrun={}\n",
            common::api::minicluster::RUN_DIR
        )));
        assert!(files["entry.sh"].contains(&format!("stopped={};", common::api::minicluster::REPLACE_ME)));
    }

    #[test]
    fn flux_knows_every_pod_that_may_come_and_starts_with_the_gang() {
        let container = json!({ "image": "i", "runFlux": true, "command": "lmp" });
        let files = files_of(json!({ "size": 3, "minSize": 2, "maxSize": 5, "tasks": 12, "containers": [container] }));
        for line in [
            "flux_hosts='sim-[0-4]'",
            "flux_quorum='2'",
            "flux_shape='-N3 -n12'",
            "flux_way='submit'",
        ] {
            assert!(files["sim.settings"].lines().any(|written| written == line), "{line}");
        }
    }

    #[test]
    fn a_cluster_gets_only_the_key_that_it_uses_and_a_new_one() {
        let launcher = || files_of(json!({ "containers": [{ "image": "i", "launcher": true, "command": "true" }] }));
        assert_ne!(launcher()[SSH_KEY_FILE], launcher()[SSH_KEY_FILE]);
        assert!(!launcher().contains_key("curve.cert"));
        assert!(!files_of(json!({ "containers": [{ "image": "i", "command": "true" }] })).contains_key(SSH_KEY_FILE));
    }
}
