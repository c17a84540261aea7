//! What is wrong with a MiniCluster, beyond what its CRD refuses. Admission says so, and failing that the controller.

use super::container::{Container, Volume};
use super::group::Group;
use super::layout::Layout;
use super::{bursting, view};

pub fn holding<const N: usize>(cases: [(bool, &str); N]) -> impl Iterator<Item = String> {
    cases
        .into_iter()
        .filter(|(holds, _)| *holds)
        .map(|(_, text)| text.to_owned())
}

pub fn problems(layout: &Layout<'_>) -> Vec<String> {
    let (spec, flux) = (layout.spec, &layout.spec.flux);
    let is_other = |value: &Option<String>, allowed: &[&str]| value.as_deref().is_some_and(|it| !allowed.contains(&it));
    let all = || spec.containers.iter().chain(&spec.services);
    let resources = all()
        .map(|it| &it.resources)
        .chain(layout.view().and_then(|view| view.resources.as_ref()));
    let is_variable = |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let mut problems = Vec::from_iter(holding([
        (
            is_other(&spec.pod.restart_policy, &["Never", "OnFailure"]),
            "pod.restartPolicy must be Never or OnFailure: for pods that stay, set interactive",
        ),
        (
            is_other(&spec.pod.dns_policy, &["ClusterFirst", "ClusterFirstWithHostNet"]),
            "pod.dnsPolicy must be ClusterFirst or ClusterFirstWithHostNet: the pods find each other by the cluster's DNS",
        ),
        (
            resources.into_iter().any(|it| !it.claims.is_empty()),
            "resources.claims would give devices that Slurm knows nothing of: ask for GPUs in resources.limits",
        ),
        (
            flux.arch.as_deref().is_some_and(|it| view::architecture(it).is_none()),
            "flux.arch must be arm or amd64",
        ),
        (
            flux.topology.is_some() && flux.minimal_service,
            "flux.topology needs every pod's name: remove flux.minimalService",
        ),
        (
            flux.scheduler.simple && is_other(&flux.scheduler.queue_policy, &["fcfs"]),
            "flux.scheduler.simple has no other queuePolicy than fcfs: remove one of the two",
        ),
        (
            !flux.environment.keys().all(is_variable),
            "flux.environment takes names of letters, digits and underscores",
        ),
        (
            !flux.environment.is_empty() && layout.view().is_none(),
            "flux.environment is for the view: use the container's environment",
        ),
        (
            layout.retries().is_some() && layout.role().is_none(),
            "backoffLimit and pod.restartPolicy need the entry script: give a command, without noWrapEntrypoint",
        ),
    ]));
    problems.extend(all().flat_map(|container| &container.volumes).filter_map(of_volume));
    problems.extend(bursting::problem(layout));
    if layout.group == Group::FluxOperator {
        let is_doubled = |it: &Container| it.command.is_some() && it.commands.script.is_some();
        let sidecars = || spec.containers.iter().filter(|it| !it.run_flux).chain(&spec.services);
        problems.extend(holding([
            (
                spec.containers.iter().filter(|it| it.run_flux).count() != 1
                    || spec.services.iter().any(|it| it.run_flux),
                "exactly one of the containers must have runFlux, and no service",
            ),
            (
                sidecars().any(|it| it.name.is_none()),
                "each service, and each container without runFlux, needs a name",
            ),
            (
                sidecars().any(|it| it.launcher || it.batch || it.batch_raw),
                "launcher, batch and batchRaw are for the container with runFlux",
            ),
            (all().any(is_doubled), "give command or commands.script, not both"),
            (
                all().any(|it| it.launcher && it.batch),
                "give launcher or batch, not both",
            ),
        ]));
    }
    problems
}

fn of_volume((name, volume): (&String, &Volume)) -> Option<String> {
    let named = [
        &volume.claim_name,
        &volume.config_map_name,
        &volume.secret_name,
        &volume.host_path,
        &volume.csi_driver,
    ];
    let sources = named.into_iter().flatten().count() + usize::from(volume.empty_dir);
    let medium = volume.empty_dir_medium.as_deref();
    let mut problems = holding([
        (sources > 1, "has several sources: give one"),
        (volume.mount_path().is_empty(), "needs a path"),
        (
            (medium.is_some() || volume.empty_dir_size_limit.is_some()) && sources > usize::from(volume.empty_dir),
            "is no emptyDir: remove emptyDirMedium and emptyDirSizeLimit",
        ),
        (
            medium.is_some_and(|it| !["memory", "default"].contains(&it.to_ascii_lowercase().as_str())),
            "has an unknown emptyDirMedium: use memory, or leave it out",
        ),
        (
            !volume.csi_driver_attributes.is_empty() && volume.csi_driver.is_none(),
            "needs csiDriver for its attributes",
        ),
        (
            !volume.items.is_empty() && volume.config_map_name.is_none() && volume.secret_name.is_none(),
            "needs configMapName or secretName for its items",
        ),
    ]);
    problems.next().map(|problem| format!("volume {name} {problem}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::layout::operators_example;

    #[test]
    fn what_cannot_work_is_refused_by_name() {
        let volume = |fields: Value| json!({ "containers": [{ "volumes": { "v": fields } }] });
        for (mut spec, words) in [
            (json!({}), ""),
            (json!({ "pod": { "restartPolicy": "Always" } }), "pod.restartPolicy"),
            (json!({ "pod": { "dnsPolicy": "Default" } }), "pod.dnsPolicy"),
            (json!({ "flux": { "arch": "riscv" } }), "flux.arch"),
            (
                json!({ "flux": { "container": { "disable": true }, "environment": { "A": "b" } } }),
                "flux.environment",
            ),
            (
                json!({ "containers": [{ "resources": { "claims": [{ "name": "gpu" }] } }] }),
                "resources.claims",
            ),
            (
                json!({ "containers": [{ "name": "a" }, { "name": "b" }] }),
                "must have runFlux",
            ),
            (json!({ "services": [{ "image": "i" }] }), "needs a name"),
            (volume(json!({ "emptyDir": true, "emptyDirMedium": "memory" })), ""),
            (volume(json!({ "claimName": "c" })), "volume v needs a path"),
            (
                volume(json!({ "path": "/v", "claimName": "c", "emptyDir": true })),
                "several sources",
            ),
        ] {
            spec.as_object_mut().unwrap().entry("containers").or_insert(json!([{}]));
            let found = problems(&Layout::of(&operators_example(spec.clone()))).concat();
            assert!(
                found.contains(words) && found.is_empty() == words.is_empty(),
                "{spec}: {found}"
            );
        }
    }
}
