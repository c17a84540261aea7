//! The files that the pods get: the scripts, each container's settings for them, and the keys.

use std::collections::BTreeMap;

use common::minicluster::{FILES_DIR, ROSTER_FILE, SSH_KEY_FILE};

use super::curve;
use super::plan::{Cast, Part, Plan, Role};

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
pub fn files(plan: &Plan<'_>, part: Part) -> anyhow::Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    let mut add = |name: &str, text: &str| drop(files.insert(name.to_owned(), text.to_owned()));
    SCRIPTS.iter().for_each(|(name, text)| add(name, text));
    add(ROSTER_FILE, &serde_json::to_string(&plan.roster())?);
    for cast in plan.cast(part) {
        let Some(role) = cast.role else { continue };
        add(&format!("{}.settings", cast.name), &settings(plan, part, &cast, role));
        if let Some(program) = program(&cast) {
            add(&format!("{}.script", cast.name), program);
        }
        if role == Role::Launcher {
            add(RSH_FILE, include_str!("scripts/rsh.sh"));
            add(SSH_KEY_FILE, &common::ssh::generate_key()?.to_openssh(Default::default())?);
        }
        if role == Role::Flux {
            let flux = &plan.spec.flux;
            FLUX_SCRIPTS.iter().for_each(|(name, text)| add(name, text));
            add("curve.cert", &flux.curve_cert.clone().map_or_else(|| curve::generate_certificate(&plan.name), Ok)?);
            flux.broker_config.iter().for_each(|config| add("broker.toml", config));
        }
    }
    Ok(files)
}

/// A command that names its own interpreter, and so has to be a file.
fn program<'a>(cast: &Cast<'a>) -> Option<&'a str> {
    let is_list_of_jobs = cast.container.batch && !cast.container.batch_raw;
    cast.container.text().filter(|text| text.starts_with("#!") && !is_list_of_jobs)
}

/// The variables of `prelude.sh`.
fn settings(plan: &Plan<'_>, part: Part, cast: &Cast<'_>, role: Role) -> String {
    let (container, hooks, logging) = (cast.container, &cast.container.commands, &plan.spec.logging);
    let command = match program(cast) {
        Some(_) => Some(format!("{FILES_DIR}/{}.script", cast.name)),
        None => container.text().map(str::to_owned),
    };
    let beside_flux = role == Role::Beside && part == Part::Members && plan.role() == Some(Role::Flux);
    let mut settings = vec![
        ("role", Some(format!("{role:?}").to_ascii_lowercase())),
        ("command", command),
        ("prefix", hooks.prefix.as_deref().map(|prefix| prefix.trim().to_owned())),
        ("logs", container.logs.clone()),
        ("wait_for_flux", switch(beside_flux && !plan.spec.flux.no_wait_socket)),
        ("strict", switch(logging.strict)),
        ("quiet", switch(logging.quiet)),
        ("debug", switch(logging.debug)),
        ("hook_init", hooks.init.clone()),
        ("hook_pre", hooks.pre.clone()),
        ("hook_broker_pre", hooks.broker_pre.clone()),
        ("hook_worker_pre", hooks.worker_pre.clone()),
        ("hook_service_pre", hooks.service_pre.clone()),
        ("hook_post", hooks.post.clone()),
    ];
    if role == Role::Flux {
        settings.extend(flux_settings(plan, cast));
    }
    let line = |(name, value): (&str, Option<String>)| Some(format!("{name}='{}'\n", value?.replace('\'', r"'\''")));
    settings.into_iter().filter_map(line).collect()
}

fn flux_settings(plan: &Plan<'_>, cast: &Cast<'_>) -> Vec<(&'static str, Option<String>)> {
    let (spec, flux, container) = (plan.spec, &plan.spec.flux, cast.container);
    let way = container.text().map(|text| match () {
        () if container.batch_raw => "raw",
        () if container.batch => "batch",
        // As a job it would hold a core that its own jobs wait for.
        () if container.launcher || text.trim_start().starts_with("flux ") => "launcher",
        () => "submit",
    });
    let flags = [flux.option_flags.as_deref().map(str::trim), spec.logging.debug.then_some("-vvv")];
    let submit = flux.submit_command.as_deref().map_or("flux run", str::trim);
    vec![
        ("flux_hosts", Some(format!("{}-[0-{}]", plan.name, plan.greatest.saturating_sub(1)).replace("[0-0]", "0"))),
        ("flux_slots", Some(plan.slots().to_string())),
        ("flux_quorum", Some(plan.least.to_string())),
        ("flux_way", way.map(str::to_owned)),
        ("flux_shape", Some(format!("-N{} -n{}", spec.size.min(plan.tasks()), plan.tasks()))),
        ("flux_flags", Some(flags.into_iter().flatten().collect::<Vec<_>>().join(" "))),
        ("flux_submit", Some(submit.to_owned())),
        ("flux_wrap", flux.wrap.clone()),
        ("flux_log_level", Some(if spec.logging.quiet { 0 } else { flux.log_level }.to_string())),
        ("flux_connect_timeout", Some(flux.connect_timeout.clone())),
        ("flux_zeromq", switch(spec.logging.zeromq)),
        // Flux's own scheduler is first come, first served as well.
        ("flux_queue_policy", flux.scheduler.queue_policy.clone().filter(|policy| policy != "fcfs")),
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

    use super::super::plan::example;
    use super::*;

    fn files_of(spec: Value) -> BTreeMap<String, String> {
        files(&Plan::of(&example(spec)), Part::Members).unwrap()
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
        let plan = Plan::of(&cluster);
        let files = files(&plan, Part::Members).unwrap();
        for (name, _) in flux_settings(&plan, &plan.main().unwrap()) {
            assert!(files["prelude.sh"].contains(&format!("{name}=''")), "{name}");
        }
        assert!(files["prelude.sh"].contains(&format!("files={FILES_DIR}\nrun={}\n", common::minicluster::RUN_DIR)));
        assert!(files["entry.sh"].contains(&format!("stopped={};", common::minicluster::REPLACE_ME)));
    }

    #[test]
    fn flux_knows_every_pod_that_may_come_and_starts_with_the_gang() {
        let container = json!({ "image": "i", "runFlux": true, "command": "lmp" });
        let files = files_of(json!({ "size": 3, "minSize": 2, "maxSize": 5, "tasks": 12, "containers": [container] }));
        for line in ["flux_hosts='sim-[0-4]'", "flux_quorum='2'", "flux_shape='-N3 -n12'", "flux_way='submit'"] {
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
