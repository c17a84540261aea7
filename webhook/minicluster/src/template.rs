//! The containers and volumes of the pods.

use std::collections::BTreeMap;

use common::api::minicluster::{
    ADDRESS_VARIABLE, FILES_DIR, HOSTFILE, OPEN_MPI_HOSTFILE, RANK_VARIABLE, RUN_DIR, STARTED_FILE,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::container::{Amounts, Resources, Volume};
use super::files::RSH_FILE;
use super::layout::{Layout, NamedContainer, Part, Role};
use super::view;

pub const INDEX_KEY: &str = "batch.kubernetes.io/job-completion-index";
const FILES_VOLUME: &str = "minicluster-files";
const RUN_VOLUME: &str = "minicluster-run";
const MUNGE_VOLUME: &str = "minicluster-munge";
/// Any user may read and run the files, as we do not know the image's.
const READ_AND_RUN: i32 = 0o555;

/// A spec that the API server could not judge, and that can never run.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSpec(pub String);

/// The pod's init containers, then its containers.
pub fn containers(layout: &Layout<'_>, part: Part, shim_image: &str) -> Result<(Vec<Value>, Vec<Value>), InvalidSpec> {
    let named = layout.containers(part);
    let (mut first, mut then) = (Vec::new(), Vec::new());
    if let Some(wrapped) = named
        .iter()
        .filter(|named| named.role.is_some())
        .max_by_key(|named| named.is_main)
    {
        first.push(setup(layout, part, wrapped, shim_image));
    }
    let main = named.iter().find(|named| named.is_main);
    first.extend(main.and_then(|main| view_container(layout, main)));
    for named in &named {
        let mut container = container(layout, part, named)?;
        if part == Part::Members && !named.is_main {
            // A native sidecar, so that the pod ends with its main container.
            container["restartPolicy"] = json!("Always");
            first.push(container);
        } else {
            then.push(container);
        }
    }
    Ok((first, then))
}

fn view_container(layout: &Layout<'_>, main: &NamedContainer<'_>) -> Option<Value> {
    let (view, path) = (layout.view()?, layout.flux_mount()?);
    let security = view.security_context.clone().unwrap_or_else(|| {
        let mut like_main = main.container.security_context.core.clone();
        like_main.privileged = None;
        like_main
            .capabilities
            .iter_mut()
            .for_each(|capabilities| capabilities.add = None);
        like_main
    });
    let resources = view
        .resources
        .clone()
        .unwrap_or_else(|| resources_for_init(layout, main));
    let mut mounts = our_mounts().to_vec();
    mounts.push(json!({ "name": view::VOLUME, "mountPath": path }));
    Some(json!({
        "name": view.name.as_deref().unwrap_or(view::DEFAULT_NAME),
        "image": view::image(&layout.spec.flux, view),
        "imagePullPolicy": if view.pull_always == Some(true) { "Always" } else { "IfNotPresent" },
        "command": ["/bin/sh", format!("{FILES_DIR}/view.sh")],
        "env": [{ "name": "MINICLUSTER_CONTAINER", "value": main.name }],
        "workingDir": view.working_dir,
        "resources": quantities(&resources),
        "volumeMounts": mounts,
        "securityContext": security,
    }))
}

/// An init container with the amounts of a later one costs nothing, and keeps a quota and the QoS class content.
fn resources_for_init(layout: &Layout<'_>, like: &NamedContainer<'_>) -> Resources {
    let mut resources = resources(layout, like);
    for amounts in [&mut resources.requests, &mut resources.limits] {
        amounts.retain(|name, _| matches!(name.as_str(), "cpu" | "memory" | "ephemeral-storage"));
    }
    resources
}

fn setup(layout: &Layout<'_>, part: Part, like: &NamedContainer<'_>, shim_image: &str) -> Value {
    let pod_is_root = layout
        .spec
        .pod
        .security_context
        .as_ref()
        .is_some_and(|pod| pod.run_as_user == Some(0));
    // Rank 0 answers only from the entry script, so without that there is no one to look for.
    let has_roll_call = part == Part::Members && layout.role().is_some();
    let env = [
        from_field(RANK_VARIABLE, &index_field()),
        from_field(ADDRESS_VARIABLE, "status.podIP"),
    ];
    json!({
        "name": "minicluster-setup",
        "image": shim_image,
        "args": ["minicluster", "setup"],
        "env": has_roll_call.then_some(env),
        "resources": quantities(&resources_for_init(layout, like)),
        "volumeMounts": our_mounts(),
        "securityContext": {
            "runAsNonRoot": !pod_is_root,
            "seccompProfile": { "type": "RuntimeDefault" },
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
        },
    })
}

fn container(layout: &Layout<'_>, part: Part, named: &NamedContainer<'_>) -> Result<Value, InvalidSpec> {
    let container = named.container;
    let command = match (named.role, container.text()) {
        (Some(_), _) => Some(vec![
            "/bin/sh".to_owned(),
            format!("{FILES_DIR}/entry.sh"),
            named.name.clone(),
        ]),
        (None, Some(text)) => Some(shlex::split(text).ok_or_else(|| {
            InvalidSpec(format!(
                "the command of container {} has a quote that is not closed",
                named.name
            ))
        })?),
        (None, None) => None,
    };
    let mount = |(name, volume): (&String, &Volume)| json!({ "name": name, "mountPath": volume.mount_path(), "readOnly": volume.read_only });
    let mut mounts: Vec<_> = container.volumes.iter().map(mount).collect();
    mounts.extend(our_mounts());
    if part == Part::Members {
        mounts.extend(view::mounts(layout));
    }
    if named.role == Some(Role::Flux) && layout.spec.flux.munge_secret.is_some() {
        mounts.push(json!({ "name": MUNGE_VOLUME, "mountPath": "/etc/munge", "readOnly": true }));
    }
    let shell = |text: &String| json!({ "exec": { "command": ["/bin/sh", "-c", text] } });
    let (hooks, security) = (&container.life_cycle, &container.security_context);
    // It makes the pod Ready when the cluster is, and then costs nothing more.
    let probe = (named.is_main && named.role.is_some()).then(|| {
        let mut probe = shell(&format!("test -e {RUN_DIR}/{STARTED_FILE}"));
        probe["periodSeconds"] = 1.into();
        probe["timeoutSeconds"] = 5.into();
        probe["failureThreshold"] = i32::MAX.into();
        probe
    });
    Ok(json!({
        "name": named.name,
        "image": container.image,
        "imagePullPolicy": if container.pull_always { "Always" } else { container.image_pull_policy.as_deref().unwrap_or("IfNotPresent") },
        "command": command,
        "workingDir": container.working_dir,
        "env": env(layout, part, named),
        "ports": container.ports.iter().map(|port| json!({ "containerPort": port })).collect::<Vec<_>>(),
        "resources": quantities(&resources(layout, named)),
        "volumeMounts": mounts,
        "startupProbe": probe,
        "lifecycle": {
            "postStart": hooks.post_start_exec.as_ref().map(shell),
            "preStop": hooks.pre_stop_exec.as_ref().map(shell),
        },
        "securityContext": security.for_pod(),
    }))
}

fn our_mounts() -> [Value; 2] {
    [
        json!({ "name": FILES_VOLUME, "mountPath": FILES_DIR, "readOnly": true }),
        json!({ "name": RUN_VOLUME, "mountPath": RUN_DIR }),
    ]
}

fn resources(layout: &Layout<'_>, named: &NamedContainer<'_>) -> Resources {
    let mut resources = named.container.resources.clone();
    for (name, amount) in layout.spec.pod.resources.iter().filter(|_| named.is_main) {
        if !resources.requests.contains_key(name) && !resources.limits.contains_key(name) {
            resources.requests.insert(name.clone(), amount.clone());
            resources.limits.insert(name.clone(), amount.clone());
        }
    }
    resources
}

pub fn quantities(resources: &Resources) -> Value {
    let text = |amount: &IntOrString| match amount {
        IntOrString::Int(number) => number.to_string(),
        IntOrString::String(text) => text.clone(),
    };
    let texts = |amounts: &Amounts| {
        amounts
            .iter()
            .map(|(name, amount)| (name.clone(), text(amount)))
            .collect::<Value>()
    };
    json!({ "requests": texts(&resources.requests), "limits": texts(&resources.limits) })
}

fn index_field() -> String {
    format!("metadata.annotations['{INDEX_KEY}']")
}

fn from_field(name: &str, path: &str) -> Value {
    json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } })
}

/// On the container and not in the entry script, so that `kubectl exec` has them too.
fn env(layout: &Layout<'_>, part: Part, named: &NamedContainer<'_>) -> Vec<Value> {
    let container = named.container;
    let mut defaults = vec![
        ("MINICLUSTER_NAME", layout.name.clone()),
        ("MINICLUSTER_TASKS", layout.tasks().to_string()),
    ];
    if named.role == Some(Role::Launcher) {
        defaults.extend(for_mpi());
    }
    if part == Part::Members && layout.role() == Some(Role::Flux) {
        defaults.push(("FLUX_URI", format!("local://{}", layout.flux_socket())));
        defaults.push(("FLUX_SHELL_RC_PATH", FILES_DIR.to_owned()));
    }
    defaults.retain(|(name, _)| !container.environment.contains_key(*name) && !container.secrets.contains_key(*name));

    let rank = (part == Part::Members).then(|| from_field(RANK_VARIABLE, &index_field()));
    let plain = |name: &str, value: &str| json!({ "name": name, "value": value });
    let defaults = defaults.iter().map(|(name, value)| plain(name, value));
    let secret = container
        .secrets
        .iter()
        .map(|(name, from)| json!({ "name": name, "valueFrom": { "secretKeyRef": from } }));
    // Last, so that a value can refer to any of the others as $(NAME).
    let given = container.environment.iter().map(|(name, value)| plain(name, value));
    rank.into_iter().chain(defaults).chain(secret).chain(given).collect()
}

/// A launcher that sees `SLURM_JOB_ID` would call `srun`, and start its ranks on the nodes and not in the pods.
fn for_mpi() -> Vec<(&'static str, String)> {
    let (rsh, hostfile) = (format!("{FILES_DIR}/{RSH_FILE}"), format!("{RUN_DIR}/{HOSTFILE}"));
    let open_mpi_hostfile = format!("{RUN_DIR}/{OPEN_MPI_HOSTFILE}");
    let variables = [
        ("MINICLUSTER_HOSTFILE", hostfile.as_str()),
        ("MINICLUSTER_RSH", &rsh),
        // MPICH and its relatives.
        ("HYDRA_HOST_FILE", &hostfile),
        ("HYDRA_RMK", "user"),
        ("HYDRA_LAUNCHER", "ssh"),
        ("HYDRA_LAUNCHER_EXEC", &rsh),
        // Open MPI 4.
        ("OMPI_MCA_orte_default_hostfile", &open_mpi_hostfile),
        ("OMPI_MCA_ras", "^slurm"),
        ("OMPI_MCA_plm", "^slurm"),
        ("OMPI_MCA_plm_rsh_agent", &rsh),
        ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
        // Open MPI 5.
        ("PRTE_MCA_prte_default_hostfile", &open_mpi_hostfile),
        ("PRTE_MCA_ras", "^slurm"),
        ("PRTE_MCA_plm", "^slurm"),
        ("PRTE_MCA_plm_ssh_agent", &rsh),
        ("PRTE_MCA_plm_ssh_no_tree_spawn", "1"),
        // Open MPI would bind the ranks of every pod on a node to the same first cores.
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("PRTE_MCA_hwloc_default_binding_policy", "none"),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ];
    variables.map(|(name, value)| (name, value.to_owned())).into()
}

pub fn volumes(layout: &Layout<'_>, part: Part) -> Result<Vec<Value>, InvalidSpec> {
    let secret = |name: &str, mode: i32| ("secret", json!({ "secretName": name, "defaultMode": mode }));
    let mut sources = BTreeMap::from([
        (FILES_VOLUME, secret(&layout.unique_name(part), READ_AND_RUN)),
        (RUN_VOLUME, ("emptyDir", json!({}))),
    ]);
    if part == Part::Members && layout.flux_mount().is_some() {
        sources.insert(view::VOLUME, ("emptyDir", json!({})));
    }
    if let (Part::Members, Some(name)) = (part, &layout.spec.flux.munge_secret) {
        sources.insert(MUNGE_VOLUME, secret(name, 0o400));
    }
    for (name, volume) in layout
        .containers(part)
        .iter()
        .flat_map(|named| &named.container.volumes)
    {
        let source = source(volume);
        if *sources.entry(name).or_insert_with(|| source.clone()) != source {
            return Err(InvalidSpec(format!(
                "two different volumes are named {name}: rename one"
            )));
        }
    }
    Ok(sources
        .into_iter()
        .map(|(name, (kind, source))| json!({ "name": name, kind: source }))
        .collect())
}

fn source(volume: &Volume) -> (&'static str, Value) {
    let items: Vec<_> = volume
        .items
        .iter()
        .map(|(key, path)| json!({ "key": key, "path": path }))
        .collect();
    if let Some(name) = &volume.claim_name {
        ("persistentVolumeClaim", json!({ "claimName": name }))
    } else if let Some(name) = &volume.config_map_name {
        ("configMap", json!({ "name": name, "items": items }))
    } else if let Some(name) = &volume.secret_name {
        ("secret", json!({ "secretName": name, "items": items }))
    } else if let Some(path) = &volume.host_path {
        ("hostPath", json!({ "path": path }))
    } else if let Some(driver) = &volume.csi_driver {
        let attributes = &volume.csi_driver_attributes;
        ("csi", json!({ "driver": driver, "volumeAttributes": attributes }))
    } else {
        let (medium, limit) = (&volume.empty_dir_medium, &volume.empty_dir_size_limit);
        let medium = medium
            .iter()
            .any(|it| it.eq_ignore_ascii_case("memory"))
            .then_some("Memory");
        ("emptyDir", json!({ "medium": medium, "sizeLimit": limit }))
    }
}
