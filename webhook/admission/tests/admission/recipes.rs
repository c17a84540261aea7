//! The YAML of `docs/recipes.md`, made into pods as each controller would make them.

use serde_json::{Value, json};

use crate::site::*;

const PAGE: &str = include_str!("../../../../docs/recipes.md");
/// Only `make test-ecosystem` runs these, through their real controllers.
const NOT_IMITATED: [&str; 4] = ["A JobSet", "A TrainJob", "A PyTorchJob", "An MPIJob"];
const KUEUE_GATE: &str = "kueue.x-k8s.io/admission";

/// The guard refuses the most, so what passes here passes without it too.
fn site() -> Site {
    Site::new(&["--guard-taint=slurm"])
}

/// Each section that has YAML: its heading, and its documents.
fn recipes() -> impl Iterator<Item = (&'static str, Vec<Value>)> {
    PAGE.split("\n## ").filter_map(|section| {
        let blocks = section.split("```").filter_map(|block| block.strip_prefix("yaml"));
        let documents: Vec<Value> = blocks
            .flat_map(|block| serde_saphyr::from_multiple::<Value>(block).unwrap())
            .collect();
        (!documents.is_empty()).then_some((section.lines().next()?, documents))
    })
}

/// A section's first document, which is the one that makes pods.
fn recipe(heading: &str) -> Value {
    recipes().find(|recipe| recipe.0 == heading).unwrap().1.remove(0)
}

fn admit(object: &Value) -> Admitted {
    let mut site = site();
    site.owner = recipe("Ray");
    let admitted = site.create(object).unwrap();
    // Nearly every pod gets that one, for Kubernetes' default of 30 s.
    let is_usual = |warning: &String| warning.contains("terminationGracePeriodSeconds");
    assert!(admitted.warnings.iter().all(is_usual), "{:?}", admitted.warnings);
    admitted
}

fn pods_of(object: &Value) -> Vec<Value> {
    let pods = match object["kind"].as_str() {
        Some("Job") => job_pods(&admit(object).object),
        Some("Deployment") => deployment_pods(&admit(object).object),
        Some("LeaderWorkerSet") => leader_worker_set_pods(object),
        Some("RayCluster") => ray_pods(object),
        Some("Workflow") => workflow_pods(object),
        Some("Pod") => vec![airflow_pod(object)],
        None => vec![notebook_pod(object)],
        Some(kind) => panic!("no controller for {kind}"),
    };
    pods.into_iter()
        .map(|pod| merged(pod, json!({ "kind": "Pod" })))
        .collect()
}

fn owned(template: &Value, owner: &Value, labels: Value) -> Value {
    let reference = json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner["metadata"]["name"],
        "uid": "owner", "controller": true,
    });
    merged(
        template.clone(),
        json!({ "metadata": { "labels": labels, "ownerReferences": [reference] } }),
    )
}

fn apps_object(kind: &str, name: &str) -> Value {
    json!({ "apiVersion": "apps/v1", "kind": kind, "metadata": { "name": name } })
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(1)
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn job_pods(job: &Value) -> Vec<Value> {
    let pod = |index: u64| {
        let labels = json!({ "batch.kubernetes.io/job-name": name_of(job) });
        let pod = owned(&job["spec"]["template"], job, labels);
        if job["spec"]["completionMode"] != "Indexed" {
            return pod;
        }
        let index = json!({ "batch.kubernetes.io/job-completion-index": index.to_string() });
        merged(pod, json!({ "metadata": { "labels": index, "annotations": index } }))
    };
    (0..count(&job["spec"]["parallelism"])).map(pod).collect()
}

fn deployment_pods(deployment: &Value) -> Vec<Value> {
    let (spec, owner) = (&deployment["spec"], apps_object("ReplicaSet", "llm-5d4f"));
    let pod = |_| owned(&spec["template"], &owner, json!({ "pod-template-hash": "5d4f" }));
    (0..count(&spec["replicas"])).map(pod).collect()
}

/// One StatefulSet has all the leaders, and each leader has another for its workers.
fn leader_worker_set_pods(set: &Value) -> Vec<Value> {
    let (name, templates) = (name_of(set), &set["spec"]["leaderWorkerTemplate"]);
    let size = count(&templates["size"]);
    let pod = |group: u64, worker: u64| {
        let (template, owner, ordinal) = match worker {
            0 => (&templates["leaderTemplate"], name.to_owned(), group),
            _ => (&templates["workerTemplate"], format!("{name}-{group}"), worker),
        };
        let labels = json!({
            "leaderworkerset.sigs.k8s.io/name": name,
            "leaderworkerset.sigs.k8s.io/group-index": group.to_string(),
            "leaderworkerset.sigs.k8s.io/group-key": format!("key{group}"),
            "leaderworkerset.sigs.k8s.io/worker-index": worker.to_string(),
            "leaderworkerset.sigs.k8s.io/template-revision-hash": "5d4f",
            "apps.kubernetes.io/pod-index": ordinal.to_string(),
        });
        let annotations = json!({ "leaderworkerset.sigs.k8s.io/size": size.to_string() });
        let metadata = json!({ "metadata": { "name": format!("{owner}-{ordinal}"), "annotations": annotations } });
        let pod = owned(template, &apps_object("StatefulSet", &owner), labels);
        merged(pod, metadata)
    };
    (0..count(&set["spec"]["replicas"]))
        .flat_map(|group| (0..size).map(move |worker| pod(group, worker)))
        .collect()
}

fn ray_pods(cluster: &Value) -> Vec<Value> {
    let pod = |group: &Value, kind: &str| {
        let labels = json!({
            "ray.io/cluster": name_of(cluster), "ray.io/node-type": kind,
            "ray.io/group": group["groupName"].as_str().unwrap_or("headgroup"),
        });
        let pod = owned(&group["template"], cluster, labels);
        let size = json!({ "cpu": "200m", "memory": "256Mi" });
        let wait = json!({ "name": "wait-gcs-ready", "resources": { "requests": size, "limits": size } });
        merged(
            pod,
            json!({ "spec": { "initContainers": (kind == "worker").then_some([wait]) } }),
        )
    };
    let mut pods = vec![pod(&cluster["spec"]["headGroupSpec"], "head")];
    for group in cluster["spec"]["workerGroupSpecs"].as_array().unwrap() {
        pods.extend((0..count(&group["replicas"])).map(|_| pod(group, "worker")));
    }
    pods
}

fn workflow_pods(workflow: &Value) -> Vec<Value> {
    let pod = |template: &Value| {
        let main = merged(template["container"].clone(), json!({ "name": "main" }));
        let spec = json!({
            "restartPolicy": "Never", "initContainers": [{ "name": "init" }], "containers": [{ "name": "wait" }, main],
        });
        let metadata = [&workflow["spec"]["podMetadata"], &template["metadata"]];
        let metadata = metadata.into_iter().filter(|metadata| !metadata.is_null()).cloned();
        json!({ "metadata": metadata.fold(json!({}), merged), "spec": spec })
    };
    let templates = workflow["spec"]["templates"].as_array().unwrap().iter();
    templates
        .filter(|template| template["container"].is_object())
        .map(pod)
        .collect()
}

fn airflow_pod(template: &Value) -> Value {
    assert_eq!(template["spec"]["containers"][0]["name"], "base");
    let labels = json!({ "dag_id": "train", "task_id": "train", "kubernetes_pod_operator": "True" });
    merged(
        template.clone(),
        json!({ "metadata": { "labels": labels }, "spec": { "restartPolicy": "Never" } }),
    )
}

/// As KubeSpawner makes it from the chart's values.
fn notebook_pod(values: &Value) -> Value {
    let user = &values["singleuser"];
    // JupyterHub's G is binary, and it writes bytes.
    let bytes = |size: &Value| size.as_str().unwrap().trim_end_matches('G').parse::<u64>().unwrap() << 30;
    let resources = json!({
        "requests": { "cpu": user["cpu"]["guarantee"], "memory": bytes(&user["memory"]["guarantee"]).to_string() },
        "limits": merged(
            user["extraResource"]["limits"].clone(),
            json!({ "memory": bytes(&user["memory"]["limit"]).to_string() }),
        ),
    });
    let blocker = json!({ "name": "block-cloud-metadata", "securityContext": { "privileged": true, "runAsUser": 0 } });
    let blocker = (user["cloudMetadata"]["blockWithIptables"] != false).then_some(blocker);
    json!({
        "metadata": {
            "name": "jupyter-bob",
            "labels": merged(user["extraLabels"].clone(), json!({ "component": "singleuser-server" })),
            "annotations": { "hub.jupyter.org/username": "bob" },
        },
        "spec": {
            "restartPolicy": "OnFailure", "schedulerName": "jupyterhub-user-scheduler",
            "automountServiceAccountToken": false, "initContainers": Vec::from_iter(blocker),
            "containers": [{ "name": "notebook", "resources": resources }],
        },
    })
}

/// Who picks the node, what the pod asks for, and its gang's size.
fn request_of(pod: &Value) -> String {
    let admitted = admit(pod);
    if admitted.patch.is_empty() {
        return "not injected".to_owned();
    }
    let mut request = admitted.request();
    let gang = request.gang.take().map(|gang| format!(", one of {}", gang.size));
    format!("{:?}: {request}{}", request.mode, gang.unwrap_or_default())
}

#[test]
fn every_recipes_pods_ask_slurm_for_what_the_page_says() {
    let (head, worker) = (
        "Slurm: 2 CPUs, 8192 MiB, time 4h, one of 3",
        "Slurm: 8 CPUs, 32768 MiB, 4 GPUs, time 4h, one of 3",
    );
    let step = "Auto: 2 CPUs, 4096 MiB, 1 GPU, time 2h";
    let expected = [
        (
            "PyTorch on several nodes",
            vec!["Slurm: 4 CPUs, 16384 MiB, 2 GPUs, time 1h, one of 2"; 2],
        ),
        ("A sweep", vec!["Slurm: 1 CPU, 1024 MiB, 1 GPU, time 30m"; 8]),
        ("vLLM as a Deployment", vec!["Slurm: 4 CPUs, 16384 MiB, 1 GPU"; 2]),
        (
            "vLLM as a LeaderWorkerSet",
            vec!["Slurm: 8 CPUs, 24576 MiB, 2 GPUs, one of 2"; 4],
        ),
        ("Ray", vec![head, worker, worker]),
        ("JupyterHub", vec!["Slurm: 2 CPUs, 8192 MiB, 1 GPU, time 8h"]),
        ("Argo Workflows", vec!["not injected", step]),
        ("Airflow", vec![step]),
        ("Beside Kueue", vec!["Slurm: 1 CPU, 1024 MiB, 1 GPU, time 1h"]),
    ];
    let imitated = recipes().filter(|recipe| !NOT_IMITATED.contains(&recipe.0));
    assert_eq!(imitated.count(), expected.len(), "a recipe has no expected request");
    for (heading, requests) in expected {
        let asked: Vec<_> = pods_of(&recipe(heading)).iter().map(request_of).collect();
        assert_eq!(asked, requests, "{heading}");
    }
}

#[test]
fn the_guard_refuses_a_notebook_with_the_charts_own_metadata_blocker() {
    let values = merged(recipe("JupyterHub"), json!({ "singleuser": { "cloudMetadata": null } }));
    let refusal = site().create(&pods_of(&values)[0]).unwrap_err();
    assert!(
        refusal.contains("privileged in container block-cloud-metadata"),
        "{refusal}"
    );
}

#[test]
fn the_airflow_recipes_amounts_are_strings_as_the_python_client_needs() {
    let limits = &recipe("Airflow")["spec"]["containers"][0]["resources"]["limits"];
    assert!(limits.as_object().unwrap().values().all(Value::is_string), "{limits}");
}

#[test]
fn the_sweep_counts_an_overrun_against_a_trial_and_no_preemption() {
    let ignore = json!({ "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget" }] });
    let job = admit(&recipe("A sweep")).object;
    assert_eq!(job["spec"]["podFailurePolicy"]["rules"], json!([ignore]));
    // Slurm's time limit of 30 minutes would be a disruption too.
    let deadline = job["spec"]["template"]["spec"]["activeDeadlineSeconds"].as_u64();
    assert!(deadline.is_some_and(|seconds| seconds < 30 * 60), "{deadline:?}");
}

#[test]
fn argos_own_containers_wait_for_the_job_and_get_no_gpu() {
    let admitted = admit(&pods_of(&recipe("Argo Workflows"))[1]);
    assert_eq!(admitted.object["spec"]["initContainers"][2]["name"], "init");
    assert_eq!(Vec::from_iter(admitted.request().gpus.unwrap().shares.keys()), ["main"]);
}

#[test]
fn kueue_sees_the_gpus_of_a_job_and_not_those_of_a_pod() {
    let job = recipe("Beside Kueue");
    let gpus = |pod: &Value| pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"].clone();
    assert_eq!(gpus(&admit(&job).object["spec"]["template"]), 1);
    assert_eq!(gpus(&admit(&pods_of(&job)[0]).object), Value::Null);
}

#[test]
fn kueue_can_lift_its_gate_and_ours_stays() {
    let pod = pods_of(&recipe("Beside Kueue")).remove(0);
    let stored = admit(&merged(
        pod,
        json!({ "spec": { "schedulingGates": [{ "name": KUEUE_GATE }] } }),
    ))
    .object;
    let mut lifted = merged(
        stored.clone(),
        json!({ "spec": { "nodeSelector": { "flavor": "a100" } } }),
    );
    let gates = lifted["spec"]["schedulingGates"].as_array_mut().unwrap();
    assert_eq!(gates.len(), 2);
    gates.retain(|gate| gate["name"] != KUEUE_GATE);
    assert_eq!(gates.len(), 1);
    assert_eq!(site().review("team", &lifted, &stored).unwrap().object, lifted);
}
