//! What `kubectl apply` says of a MiniCluster that runs, but perhaps not as it was meant.

use admission::podspec::json::entries;
use serde_json::json;

use super::checks::holding;
use super::container::{Container, SHARED_MEMORY};
use super::flux::View;
use super::group::Group;
use super::layout::Layout;
use super::view;

pub fn warnings(layout: &Layout<'_>) -> Vec<String> {
    let (spec, Some(main)) = (layout.spec, layout.main()) else {
        return Vec::new();
    };
    let has_leads_work = main.container.text().is_some() || spec.archive.path.is_some() || layout.retries().is_some();
    let mut warnings = Vec::from_iter(holding([
        (
            layout.lead_broker().is_some() && has_leads_work,
            "a command, archive and backoffLimit have no effect on a follower: only the lead runs a command",
        ),
        (
            spec.flux
                .container
                .as_ref()
                .is_some_and(|view| view.disable && is_described(view)),
            "of flux.container only mountPath has an effect under disable",
        ),
    ]));
    warnings.extend(match layout.group {
        Group::Ours => other_meanings(layout, main.container),
        Group::FluxOperator => without_effect(layout, main.container),
    });
    warnings
}

fn is_described(view: &View) -> bool {
    let is_other = |given: &Option<String>, default| given.as_deref().is_some_and(|given| given != default);
    let texts = [&view.python_path, &view.working_dir, &view.image_pull_secret];
    is_other(&view.image, view::DEFAULT_IMAGE)
        || is_other(&view.name, view::DEFAULT_NAME)
        || texts.iter().any(|text| text.is_some())
        || view.pull_always == Some(true)
        || view.resources.is_some()
        || view.security_context.is_some()
}

/// For a manifest that may have been written for the Flux Operator.
fn other_meanings(layout: &Layout<'_>, main: &Container) -> Vec<String> {
    let spec = layout.spec;
    let lacks_flux = spec.containers.len() == 1 && !main.run_flux;
    let runs_everywhere = lacks_flux && !main.launcher && main.text().is_some();
    let mut volumes = spec.containers.iter().flat_map(|container| container.volumes.values());
    Vec::from_iter(holding([
        (
            runs_everywhere,
            "the command runs once in every pod, and not under Flux. To the Flux Operator a lone container runs Flux: \
             for that, set runFlux and flux.container, or use flux-framework.org/v1alpha2",
        ),
        (
            lacks_flux && !runs_everywhere,
            "the pods run no Flux. To the Flux Operator a lone container runs Flux: for that, set runFlux and \
             flux.container, or use flux-framework.org/v1alpha2",
        ),
        (
            main.run_flux && spec.flux.container.is_none(),
            "the image must have Flux, where the Flux Operator would bring a view: set flux.container to {} for one, \
             or to {disable: true}",
        ),
        (
            main.run_flux && spec.interactive && main.text().is_some(),
            "the command runs although interactive is set. The Flux Operator would not run it",
        ),
        (
            spec.cleanup,
            "cleanup leaves the MiniCluster itself, which the Flux Operator would delete",
        ),
        (
            volumes.any(|volume| volume.empty_dir && volume.mount_path() != SHARED_MEMORY),
            "an emptyDir is at its path. The Flux Operator would put it at /dev/shm",
        ),
    ]))
}

/// Our own CRD refuses these. The operator takes such manifests, so its group only warns.
fn without_effect(layout: &Layout<'_>, main: &Container) -> Vec<String> {
    let (spec, flux) = (layout.spec, &layout.spec.flux);
    let submits = main
        .text()
        .is_some_and(|text| main.batch || !text.trim_start().starts_with("flux "))
        && !main.launcher
        && !main.batch_raw;
    let has_hooks =
        |it: &Container| entries(&json!(it.commands)).any(|(hook, _)| hook != "script") || it.logs.is_some();
    let is_unwrapped = |it: &&Container| it.no_wrap_entrypoint || (it.text().is_none() && !it.run_flux);
    let has_rank_hooks = |it: &Container| it.commands.broker_pre.is_some() || it.commands.worker_pre.is_some();
    Vec::from_iter(holding([
        (
            flux.option_flags.is_some() && !submits,
            "flux.optionFlags has no effect, since we submit no command",
        ),
        (
            flux.submit_command.is_some() && (!submits || main.batch),
            "flux.submitCommand has no effect without one command to submit",
        ),
        (
            flux.broker_config.is_some()
                && flux
                    .scheduler
                    .queue_policy
                    .as_deref()
                    .is_some_and(|policy| policy != "fcfs"),
            "flux.scheduler.queuePolicy has no effect beside flux.brokerConfig",
        ),
        (
            spec.containers
                .iter()
                .chain(&spec.services)
                .filter(is_unwrapped)
                .any(has_hooks),
            "commands and logs have no effect on a container that runs without the entry script",
        ),
        (
            spec.services.iter().any(has_rank_hooks),
            "commands.brokerPre and workerPre have no effect on a service",
        ),
        (
            spec.network.disable_affinity && !layout.is_elastic(),
            "network.disableAffinity has no effect: to have pods share nodes, add k8s-slurm-injector/gang-pods-per-node to pod.labels",
        ),
    ]))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::layout::{example, operators_example};

    #[test]
    fn our_own_group_warns_where_the_operator_would_run_flux() {
        let told = |containers: Value| warnings(&Layout::of(&example(json!({ "containers": containers })))).concat();
        let plain = json!({ "image": "i", "command": "lmp" });
        assert!(told(json!([plain])).contains("once in every pod"));
        assert!(told(json!([{ "image": "i", "command": "a", "launcher": true }])).contains("run no Flux"));
        assert!(told(json!([{ "image": "i", "runFlux": true }])).contains("must have Flux"));
        assert_eq!(told(json!([plain, plain])), "");
    }

    #[test]
    fn the_operators_group_warns_of_options_for_a_command_that_we_do_not_submit() {
        let told = |command: &str| {
            let spec = json!({ "flux": { "optionFlags": "-vv" }, "containers": [{ "command": command }] });
            warnings(&Layout::of(&operators_example(spec))).len()
        };
        assert_eq!(["lmp", "flux run lmp", ""].map(told), [0, 1, 1]);
    }
}
