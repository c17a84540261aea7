//! The Jobs, the Secrets and the Service of a MiniCluster.

use std::collections::{BTreeMap, BTreeSet};

use common::api::keys::{Key, PREFIX};
use common::api::minicluster::REPLACE_ME;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::group::Group;
use super::growth::GATE;
use super::layout::{CLUSTER_LABEL, HEADLESS_LABEL, Layout, NamedContainer, PART_LABEL, Part, SCALE_LABEL};
use super::member::Member;
use super::template::{self, InvalidSpec};
use super::view;

/// What the pods need to know of the installation.
#[derive(Debug, Clone)]
pub struct Installation {
    pub shim_image: String,
    pub cluster_domain: String,
    /// How many nodes Slurm and Kubernetes share.
    pub nodes: u32,
}

/// Reads the domain from a pod's `resolv.conf`.
pub fn cluster_domain(resolv_conf: &str) -> &str {
    let mut searched = resolv_conf
        .lines()
        .filter_map(|line| line.strip_prefix("search"))
        .flat_map(str::split_whitespace);
    searched
        .find_map(|domain| domain.strip_prefix("svc."))
        .unwrap_or("cluster.local")
}

/// A Job, or a bare pod.
pub fn job(layout: &Layout<'_>, part: Part, installation: &Installation) -> Result<Value, InvalidSpec> {
    let mut labels = layout.spec.job_labels.clone();
    labels.extend(our_labels(layout, part));
    let (pod_labels, annotations) = pod_metadata(layout, part, installation);
    let mut template = json!({ "metadata": { "labels": pod_labels, "annotations": annotations }, "spec": pod(layout, part, installation)? });
    let owner = layout.cluster.controller_owner_ref(&layout.group.resource());
    if layout.is_bare_pod(part) {
        (template["apiVersion"], template["kind"]) = (json!("v1"), json!("Pod"));
        template["metadata"]["name"] = json!(layout.job_name(part));
        template["metadata"]["ownerReferences"] = json!(owner.as_slice());
        return Ok(template);
    }
    let spec = match part {
        Part::Services => json!({ "backoffLimit": i32::MAX, "template": template }),
        // A pod that fails leaves the others be: they end with rank 0, and their logs stay.
        Part::Members => json!({
            "completionMode": "Indexed",
            "completions": layout.spec.size,
            "parallelism": layout.spec.size,
            "backoffLimitPerIndex": 0,
            "podReplacementPolicy": "Failed",
            "podFailurePolicy": replace_workers(layout),
            "template": template,
        }),
    };
    let metadata = json!({ "name": layout.job_name(part), "labels": labels, "ownerReferences": owner.as_slice() });
    Ok(json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec }))
}

fn replace_workers(layout: &Layout<'_>) -> Option<Value> {
    let main = layout
        .main()
        .filter(|main| main.role.is_some() && !layout.spec.flux.complete_workers)?;
    let codes = json!({ "containerName": main.name, "operator": "In", "values": [REPLACE_ME] });
    Some(json!({ "rules": [{ "action": "Ignore", "onExitCodes": codes }] }))
}

fn our_labels(layout: &Layout<'_>, part: Part) -> [(String, String); 2] {
    [
        (CLUSTER_LABEL.to_owned(), layout.name.clone()),
        (PART_LABEL.to_owned(), part.to_string()),
    ]
}

/// The labels, then the annotations.
fn pod_metadata(
    layout: &Layout<'_>,
    part: Part,
    installation: &Installation,
) -> (BTreeMap<String, String>, BTreeMap<String, String>) {
    let (mut labels, mut annotations) = (layout.spec.pod.labels.clone(), layout.spec.pod.annotations.clone());
    let is_given = |key: Key| {
        [&labels, &annotations]
            .iter()
            .any(|map| map.contains_key(&key.qualified()))
    };
    let mut keys = Vec::new();
    if part == Part::Members {
        keys.extend([
            (Key::Gang, layout.unique_name(part)),
            (Key::GangSize, layout.least.to_string()),
        ]);
        keys.extend((!is_given(Key::Name)).then(|| (Key::Name, layout.name.clone())));
        keys.extend((!is_given(Key::Ntasks) && layout.slots() > 1).then(|| (Key::Ntasks, layout.slots().to_string())));
        // The operator spreads the pods where it can, and else lets them share nodes.
        let pods_per_node = layout.least.div_ceil(installation.nodes.max(1));
        if layout.group == Group::FluxOperator
            && installation.nodes > 0
            && pods_per_node > 1
            && !is_given(Key::GangPodsPerNode)
        {
            keys.push((Key::GangPodsPerNode, pods_per_node.to_string()));
        }
        if let Some(main) = layout.main() {
            annotations
                .entry("kubectl.kubernetes.io/default-container".into())
                .or_insert(main.name);
        }
    } else {
        // The keys that size a member's job are not for the services. Those that say who pays are.
        let pays = [Key::Account, Key::Qos, Key::Partition, Key::Reservation, Key::Wckey].map(Key::qualified);
        for map in [&mut labels, &mut annotations] {
            map.retain(|name, _| !name.starts_with(PREFIX) || pays.contains(name));
        }
    }
    // A service that asks for a device must get it from Slurm. Any other is an ordinary pod.
    let amounts = layout
        .spec
        .services
        .iter()
        .flat_map(|service| [&service.resources.requests, &service.resources.limits]);
    if part == Part::Members || amounts.flat_map(BTreeMap::keys).any(|resource| resource.contains('/')) {
        labels.insert(Key::Injection.qualified(), "enabled".into());
        keys.push((Key::Mode, "slurm".into()));
    }
    annotations.extend(keys.into_iter().map(|(key, value)| (key.qualified(), value)));
    labels.extend(our_labels(layout, part));
    if part == Part::Services || !layout.spec.flux.minimal_service {
        labels.insert(HEADLESS_LABEL.into(), layout.spec.network.headless_name.clone());
    }
    if layout.group == Group::FluxOperator {
        let operators = [
            ("app", "flux-operator"),
            ("app.kubernetes.io/name", &layout.name),
            ("namespace", layout.namespace),
            (
                if part == Part::Members { SCALE_LABEL } else { "job-name" },
                &layout.name,
            ),
        ];
        labels.extend(operators.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }
    (labels, annotations)
}

/// Those that depend on the rank, and so cannot be in the Job's template. Nothing if the pod has them.
pub fn missing_labels(layout: &Layout<'_>, member: Member<'_>) -> Option<BTreeMap<&'static str, String>> {
    let index = (layout.group == Group::FluxOperator).then(|| ("job-index", member.rank.to_string()));
    let name = (member.rank == 0).then(|| (HEADLESS_LABEL, layout.spec.network.headless_name.clone()));
    let mut labels = BTreeMap::from_iter(index.into_iter().chain(name));
    labels.retain(|name, _| !member.pod.labels().contains_key(*name));
    (member.is_live() && !labels.is_empty()).then_some(labels)
}

fn pod(layout: &Layout<'_>, part: Part, installation: &Installation) -> Result<Value, InvalidSpec> {
    let (settings, service) = (&layout.spec.pod, &layout.spec.network.headless_name);
    let (init_containers, containers) = template::containers(layout, part, &installation.shim_image)?;
    let secrets: BTreeSet<_> = layout
        .containers(part)
        .iter()
        .filter_map(|named| named.container.image_pull_secret.as_ref())
        .chain(layout.view().and_then(|view| view.image_pull_secret.as_ref()))
        .collect();
    let mut selector = settings.node_selector.clone();
    let arch = layout.spec.flux.arch.as_deref().and_then(view::architecture);
    selector.extend(arch.map(|arch| ("kubernetes.io/arch".to_owned(), arch.to_owned())));
    let one_of = |(key, values)| json!({ "key": key, "operator": "In", "values": values });
    let term = json!({ "matchExpressions": Vec::from_iter(settings.node_affinity.iter().map(one_of)) });
    let affinity = json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } } });
    let is_member = part == Part::Members;
    let namespace = layout.namespace;
    Ok(json!({
        "restartPolicy": if is_member { "Never" } else { "OnFailure" },
        // A pod's own deadline starts when it has left the queue, and admission makes it the time limit.
        "activeDeadlineSeconds": layout.deadline().filter(|_| is_member),
        "hostname": (!is_member).then(|| layout.job_name(part)),
        "subdomain": service,
        // MPI launchers hand each other bare host names.
        "dnsConfig": { "searches": [format!("{service}.{namespace}.svc.{}", installation.cluster_domain)] },
        "schedulingGates": (is_member && layout.is_elastic()).then(|| json!([{ "name": GATE }])),
        "shareProcessNamespace": layout.spec.share_process_namespace,
        "serviceAccountName": settings.service_account_name,
        "schedulerName": settings.scheduler_name,
        "nodeSelector": selector,
        "affinity": (!settings.node_affinity.is_empty()).then_some(affinity),
        "tolerations": settings.tolerations,
        "runtimeClassName": settings.runtime_class_name,
        "securityContext": settings.security_context,
        "automountServiceAccountToken": settings.automount_service_account_token,
        "dnsPolicy": settings.dns_policy,
        "hostIPC": settings.host_ipc,
        "hostPID": settings.host_pid,
        "imagePullSecrets": secrets.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
        "initContainers": init_containers,
        "containers": containers,
        "volumes": template::volumes(layout, part)?,
    }))
}

/// It belongs to the Job, so that `cleanup` takes the keys away too.
pub fn secret(
    layout: &Layout<'_>,
    part: Part,
    owner: Option<&OwnerReference>,
    files: &BTreeMap<String, String>,
) -> Value {
    let labels = BTreeMap::from(our_labels(layout, part));
    let metadata = json!({ "name": layout.unique_name(part), "labels": labels, "ownerReferences": owner.as_slice() });
    json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": true, "stringData": files })
}

/// Each MiniCluster that uses the name adds itself as an owner, and the Service goes with the last.
pub fn service(layout: &Layout<'_>) -> Value {
    let name = &layout.spec.network.headless_name;
    let owner = layout.cluster.owner_ref(&layout.group.resource());
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": { "name": name, "labels": { HEADLESS_LABEL: name }, "ownerReferences": owner.as_slice() },
        "spec": { "clusterIP": "None", "publishNotReadyAddresses": true, "selector": { HEADLESS_LABEL: name } },
    })
}

/// The operator gives each sidecar that has ports a Service of the sidecar's name.
pub fn port_services(layout: &Layout<'_>) -> Vec<Value> {
    let owner = layout.cluster.controller_owner_ref(&layout.group.resource());
    let mut sidecars = layout.containers(Part::Members);
    sidecars.retain(|named| layout.group == Group::FluxOperator && !named.is_main && !named.container.ports.is_empty());
    let port = |port: &i32| json!({ "name": format!("port-{port}"), "port": port });
    let service = |named: NamedContainer<'_>| {
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": { "name": named.name, "ownerReferences": owner.as_slice() },
            "spec": {
                "selector": BTreeMap::from(our_labels(layout, Part::Members)),
                "ports": Vec::from_iter(named.container.ports.iter().map(port)),
                // A pod is Ready only once the command has started, which may need the sidecar at once.
                "publishNotReadyAddresses": true,
            },
        })
    };
    sidecars.into_iter().map(service).collect()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::batch::v1::Job;
    use k8s_openapi::api::core::v1::PodTemplateSpec;

    use super::*;
    use crate::layout::example;

    fn render(spec: Value, part: Part) -> Result<Value, InvalidSpec> {
        let installation = Installation {
            shim_image: "shim:1".into(),
            cluster_domain: "cluster.local".into(),
            nodes: 2,
        };
        job(&Layout::of(&example(spec)), part, &installation)
    }

    fn template(spec: Value, part: Part) -> PodTemplateSpec {
        serde_json::from_value(render(spec, part).unwrap()["spec"]["template"].take()).unwrap()
    }

    #[test]
    fn every_field_of_the_pod_and_its_containers_reaches_the_job() {
        let spec = serde_saphyr::from_str(include_str!("fixtures/everything.yaml")).unwrap();
        let job: Job = serde_json::from_value(render(spec, Part::Members).unwrap()).unwrap();
        insta::assert_json_snapshot!(job);
    }

    #[test]
    fn only_a_deadline_that_was_set_reaches_the_pods_and_so_slurm() {
        let deadline = |spec| template(spec, Part::Members).spec.unwrap().active_deadline_seconds;
        let by_default = render(json!({ "containers": [{ "image": "i" }] }), Part::Members).unwrap();
        assert!(
            !by_default.to_string().contains("31500000"),
            "admission reads the Job's deadline too"
        );
        assert_eq!(
            deadline(json!({ "deadlineSeconds": 90, "containers": [{ "image": "i" }] })),
            Some(90)
        );
    }

    #[test]
    fn services_go_through_slurm_only_for_a_device_and_never_join_the_gang() {
        let metadata = |resources| {
            let keys = json!({ "k8s-slurm-injector/account": "lab", "k8s-slurm-injector/ngpus": "4" });
            let services = json!([{ "image": "i", "resources": { "limits": resources } }]);
            let spec =
                json!({ "containers": [{ "image": "i" }], "pod": { "annotations": keys }, "services": services });
            template(spec, Part::Services).metadata.unwrap()
        };
        let ordinary = metadata(json!({ "cpu": 1 }));
        assert!(!ordinary.labels.unwrap().contains_key(&Key::Injection.qualified()));
        assert_eq!(
            Vec::from_iter(ordinary.annotations.unwrap().into_keys()),
            [Key::Account.qualified()]
        );
        assert_eq!(
            metadata(json!({ "nvidia.com/gpu": 1 })).labels.unwrap()[&Key::Injection.qualified()],
            "enabled"
        );
    }

    #[test]
    fn what_can_never_run_is_named() {
        let claim = |name| json!({ "image": "i", "volumes": { "data": { "path": "/data", "claimName": name } } });
        assert!(render(json!({ "containers": [claim("a"), claim("a")] }), Part::Members).is_ok());
        let clash = render(json!({ "containers": [claim("a"), claim("b")] }), Part::Members);
        assert!(clash.unwrap_err().0.contains("named data"));
        let unclosed = json!({ "containers": [{ "image": "i", "noWrapEntrypoint": true, "command": "echo 'a" }] });
        assert!(render(unclosed, Part::Members).unwrap_err().0.contains("quote"));
    }

    #[test]
    fn the_domain_is_the_one_that_our_own_pod_searches() {
        assert_eq!(
            cluster_domain("nameserver 10.0.0.1\nsearch ns.svc.hpc.example svc.hpc.example hpc.example"),
            "hpc.example"
        );
        assert_eq!(cluster_domain(""), "cluster.local");
    }
}
