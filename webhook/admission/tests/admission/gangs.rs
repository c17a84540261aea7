//! Gangs whose pods are made as their operators make them, and workloads whose gangs could never start.

use serde_json::{Value, json};

use crate::site::*;

fn template() -> Value {
    pod(&[("gang", "g")])
}

fn prefixed(prefix: &str, keys: &[(&str, &str)]) -> Value {
    keys.iter()
        .map(|(name, value)| (format!("{prefix}/{name}"), json!(value)))
        .collect()
}

fn made(name: &str, labels: Value) -> Value {
    merged(template(), json!({ "metadata": { "name": name, "labels": labels } }))
}

fn owned_by(spec: &Value) -> Site {
    let mut site = Site::new(&[]);
    site.owner = json!({ "spec": spec });
    site
}

/// `RANK/SIZE`, with a star for a head.
fn place(spec: &Value, pod: &Value) -> String {
    let request = owned_by(spec).create(pod).unwrap().request();
    let rank = request
        .membership
        .rank
        .map_or("any".to_owned(), |rank| rank.to_string());
    format!(
        "{rank}/{}{}",
        request.gang_size(),
        if request.membership.is_head { "*" } else { "" }
    )
}

fn replicated_job(name: &str, replicas: u32, pods: u32) -> Value {
    let spec = json!({ "completionMode": "Indexed", "parallelism": pods, "completions": pods, "template": template() });
    json!({ "name": name, "replicas": replicas, "template": { "spec": spec } })
}

fn job_set_pod(role: &str, job: &str, index: &str) -> Value {
    let keys = [
        ("jobset-name", "set"),
        ("replicatedjob-name", role),
        ("job-index", job),
        ("restart-attempt", "0"),
    ];
    let index = prefixed("batch.kubernetes.io", &[("job-completion-index", index)]);
    merged(
        made("p", prefixed("jobset.sigs.k8s.io", &keys)),
        json!({ "metadata": { "annotations": index } }),
    )
}

fn kubeflow_pod(operator: &str, key: &str, role: &str, name: &str) -> Value {
    made(
        name,
        prefixed(
            "training.kubeflow.org",
            &[("job-name", "job"), ("operator-name", operator), (key, role)],
        ),
    )
}

#[test]
fn a_job_sets_gang_is_the_jobs_that_have_the_key_and_are_made_together() {
    let mut set = json!({ "replicatedJobs": [replicated_job("driver", 1, 1), replicated_job("workers", 2, 3)] });
    let pods = [
        job_set_pod("driver", "0", "0"),
        job_set_pod("workers", "0", "2"),
        job_set_pod("workers", "1", "1"),
    ];
    assert_eq!(pods.each_ref().map(|pod| place(&set, pod)), ["0/7", "3/7", "5/7"]);

    let mut later = set.clone();
    later["replicatedJobs"][1]["dependsOn"] = json!([{ "name": "driver", "status": "Complete" }]);
    assert_eq!(pods.each_ref().map(|pod| place(&later, pod)), ["0/1", "2/6", "4/6"]);
    let group = |pod| owned_by(&later).create(pod).unwrap().request().membership.group;
    assert_ne!(group(&pods[0]), group(&pods[1]));

    set["replicatedJobs"][0]["template"]["spec"]["template"] = pod(&[]);
    assert_eq!(place(&set, &pods[2]), "4/6");
}

/// The groups of the replicated jobs that have these dependencies.
fn groups(dependencies: &[&[(&str, &str)]]) -> Vec<String> {
    let mut jobs = vec![replicated_job("server", 1, 1), replicated_job("data", 1, 1)];
    for (place, waits) in dependencies.iter().enumerate() {
        let waits = Vec::from_iter(
            waits
                .iter()
                .map(|(name, status)| json!({ "name": name, "status": status })),
        );
        jobs.push(merged(
            replicated_job(&place.to_string(), 1, 1),
            json!({ "dependsOn": waits }),
        ));
    }
    let site = owned_by(&json!({ "replicatedJobs": jobs }));
    let request = |place: usize| {
        site.create(&job_set_pod(&place.to_string(), "0", "0"))
            .unwrap()
            .request()
    };
    Vec::from_iter((0..dependencies.len()).map(|place| request(place).membership.group.unwrap()))
}

#[test]
fn a_dependencys_status_counts_and_the_lists_order_does_not() {
    let (ready, complete, data) = (("server", "Ready"), ("server", "Complete"), ("data", "Ready"));
    let groups = groups(&[&[ready], &[complete], &[ready, data], &[data, ready]]);
    assert!(groups[0] != groups[1] && groups[2] == groups[3], "{groups:?}");
    // As the pods have it that an earlier release admitted.
    assert_eq!(groups[0], "jobsets/set/0/after server");
}

#[test]
fn workers_keep_a_place_for_a_launcher_that_waits_until_they_are_ready_and_can_share_their_job() {
    let kept_places = |status: &str, keys: &[(&str, &str)]| {
        let mut launcher = replicated_job("launcher", 1, 1);
        launcher["dependsOn"] = json!([{ "name": "node", "status": status }]);
        launcher["template"]["metadata"] = json!({ "labels": qualified(keys) });
        let set = json!({ "replicatedJobs": [replicated_job("node", 1, 2), launcher] });
        let pods = [job_set_pod("node", "0", "1"), job_set_pod("launcher", "0", "0")];
        let [worker, launcher] = pods
            .each_ref()
            .map(|pod| owned_by(&set).create(pod).unwrap().request().membership);
        let is_together = worker.group == launcher.group && launcher.comes_late;
        (
            pods.map(|pod| place(&set, &pod)).join(" "),
            is_together,
            json!(worker.kept_place)["gpus"]["count"].take(),
        )
    };
    assert_eq!(
        kept_places("Ready", &[("ngpus", "4")]),
        ("1/2 2/3*".into(), true, json!(4))
    );
    assert_eq!(kept_places("Ready", &[("ngpus", "4"), ("time", "5m")]).2, Value::Null);
    assert_eq!(
        kept_places("Complete", &[("ngpus", "4")]),
        ("1/2 0/1*".into(), false, Value::Null)
    );
}

/// The place that `worker` keeps for a launcher whose Job has these fields.
fn kept_place(worker: &Value, fields: Value) -> Value {
    let waits = json!({ "dependsOn": [{ "name": "node", "status": "Ready" }], "template": { "spec": fields } });
    let jobs = [
        replicated_job("node", 1, 2),
        merged(replicated_job("launcher", 1, 1), waits),
    ];
    let site = owned_by(&json!({ "replicatedJobs": jobs }));
    json!(site.create(worker).unwrap().request().membership.kept_place)
}

#[test]
fn a_launchers_place_has_what_a_limit_range_added_to_the_workers() {
    let worker = limited(job_set_pod("node", "0", "0"), json!({ "cpu": 3, "memory": "1Gi" }));
    let place = kept_place(&worker, json!({}));
    assert_eq!([&place["cpus"], &place["memoryMib"]], [3, 1024]);
}

#[test]
fn no_place_is_kept_for_a_launcher_whose_jobs_deadline_gives_it_another_time() {
    let worker = job_set_pod("node", "0", "0");
    let deadline = json!({ "activeDeadlineSeconds": 600 });
    assert_eq!(kept_place(&worker, deadline.clone()), Value::Null);
    let timed = merged(
        worker,
        json!({ "metadata": { "annotations": qualified(&[("time", "10")]) } }),
    );
    assert_ne!(kept_place(&timed, deadline), Value::Null);
}

#[test]
fn a_pod_is_sized_by_its_job_only_if_the_user_gave_no_size() {
    let is_sized_by_job = |keys: &[(&str, &str)]| {
        let spec = json!({ "completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": pod(keys) });
        let mut job = create(&json!({ "kind": "Job", "spec": spec })).unwrap().object;
        let mut pod = job["spec"]["template"].take();
        pod["metadata"]["labels"]["batch.kubernetes.io/job-name"] = "train".into();
        create(&pod).unwrap().request().membership.is_sized_by_job
    };
    assert!(is_sized_by_job(&[("gang", "g")]));
    assert!(!is_sized_by_job(&[("gang", "g"), ("gang-size", "2")]));
}

#[test]
fn an_mpi_jobs_deadline_gives_its_launcher_no_time_that_its_workers_lack() {
    let site = owned_by(&json!({ "mpiReplicaSpecs": { "Launcher": { "template": template() } } }));
    let launcher = kubeflow_pod("mpi-operator", "job-role", "launcher", "");
    let job = json!({ "kind": "Job", "spec": { "activeDeadlineSeconds": 600, "template": launcher } });
    assert_eq!(site.create(&job).unwrap().object, job);
}

#[test]
fn a_job_sets_job_leaves_the_size_to_the_set_or_else_counts_its_siblings() {
    let role = replicated_job("workers", 3, 1);
    let mut job = merged(role["template"].clone(), json!({ "kind": "Job" }));
    job["spec"]["template"] = job_set_pod("workers", "2", "0");
    job["spec"]["template"]["metadata"]["labels"]["jobset.sigs.k8s.io/replicatedjob-replicas"] = "3".into();
    let set = json!({ "replicatedJobs": [replicated_job("driver", 1, 1), role] });
    for (set, expected) in [(set, "3/4"), (Value::Null, "2/3")] {
        let stored = owned_by(&set).create(&job).unwrap();
        assert_eq!(stored.warnings, [""; 0]);
        assert_eq!(place(&set, &stored.object["spec"]["template"]), expected);
    }
}

#[test]
fn a_train_jobs_pod_keeps_its_operators_settings_for_torchrun() {
    let mut pod = job_set_pod("node", "0", "1");
    pod["spec"]["containers"][0]["env"] = json!([{ "name": "PET_NNODES", "value": "2" }]);
    let set = json!({ "replicatedJobs": [replicated_job("node", 1, 2)] });
    assert_eq!(place(&set, &pod), "1/2");
    let env = owned_by(&set).create(&pod).unwrap().object["spec"]["containers"][0]["env"].to_string();
    assert_eq!(env.matches("PET_").count(), 1);
}

#[test]
fn a_pytorch_jobs_workers_follow_its_master_by_the_job_or_by_their_own_variables() {
    let roles = json!({ "Worker": { "replicas": 2, "template": template() }, "Master": { "template": template() } });
    let job = json!({ "pytorchReplicaSpecs": roles });
    let pod = |role, name| kubeflow_pod("pytorchjob-controller", "replica-type", role, name);
    let mut worker = pod("worker", "job-worker-1");
    assert_eq!(
        [place(&job, &pod("master", "job-master-0")), place(&job, &worker)],
        ["0/3", "2/3"]
    );
    assert!(
        create(&worker)
            .unwrap_err()
            .contains("needs k8s-slurm-injector/gang-size")
    );
    let env = [("PET_NNODES", "3"), ("WORLD_SIZE", "12"), ("RANK", "2")];
    worker["spec"]["containers"][0]["env"] = json!(env.map(|(name, value)| json!({ "name": name, "value": value })));
    assert_eq!(place(&Value::Null, &worker), "2/3");
}

#[test]
fn an_mpi_jobs_launcher_comes_last_unless_it_works_too_and_is_made_at_once() {
    let roles = json!({ "Launcher": { "template": template() }, "Worker": { "replicas": 2, "template": template() } });
    let pods = [("launcher", "job-launcher-24567"), ("worker", "job-worker-1")];
    let places = |fields: Value| {
        let job = merged(json!({ "mpiReplicaSpecs": roles }), fields);
        pods.map(|(role, name)| place(&job, &kubeflow_pod("mpi-operator", "job-role", role, name)))
    };
    assert_eq!(places(json!({})), ["2/3*", "1/3"]);
    assert_eq!(places(json!({ "runLauncherAsWorker": true })), ["0/3", "2/3"]);
    assert_eq!(
        places(json!({ "launcherCreationPolicy": "WaitForWorkersReady" })),
        ["2/3*", "1/2"]
    );
}

#[test]
fn a_ray_clusters_gang_is_its_head_and_the_workers_that_it_wants() {
    let group = |name: &str, fields| merged(json!({ "groupName": name, "template": template() }), fields);
    let cluster = json!({ "headGroupSpec": { "template": template() }, "workerGroupSpecs": [
        group("a", json!({ "replicas": 0, "minReplicas": 1, "numOfHosts": 2 })),
        group("b", json!({ "replicas": 9, "maxReplicas": 1 })),
        group("c", json!({ "replicas": 9, "suspend": true })),
    ] });
    let pod = |kind, group| {
        made(
            "p",
            prefixed("ray.io", &[("cluster", "c"), ("node-type", kind), ("group", group)]),
        )
    };
    assert_eq!(
        [pod("head", "headgroup"), pod("worker", "b")].map(|pod| place(&cluster, &pod)),
        ["0/4*", "any/4"]
    );
}

fn workload(kind: &str, size: &str, spec: Value) -> Value {
    let template = pod(&[("gang", "g"), ("gang-size", size), ("ngpus", "2")]);
    json!({ "kind": kind, "spec": merged(json!({ "template": template }), spec) })
}

fn told(object: &Value) -> String {
    create(object).map_or_else(|refusal| refusal, |admitted| admitted.warnings.concat())
}

#[test]
fn a_workload_whose_gang_can_never_be_whole_is_told_the_field_to_change() {
    let rolling = |fields: Value| json!({ "replicas": 2, "strategy": { "rollingUpdate": fields } });
    for (kind, spec, words) in [
        ("Deployment", json!({ "replicas": 2 }), "set strategy.type to Recreate"),
        (
            "Deployment",
            rolling(json!({ "maxSurge": 0, "maxUnavailable": "50%" })),
            "maxSurge",
        ),
        ("Deployment", rolling(json!({ "maxSurge": "100%" })), ""),
        ("Deployment", rolling(json!({ "maxSurge": 0, "maxUnavailable": 2 })), ""),
        (
            "Deployment",
            json!({ "replicas": 2, "strategy": { "type": "Recreate" } }),
            "",
        ),
        (
            "Deployment",
            json!({ "strategy": { "type": "Recreate" } }),
            "replicas is 1",
        ),
        (
            "StatefulSet",
            json!({ "replicas": 2 }),
            "set podManagementPolicy to Parallel",
        ),
        (
            "StatefulSet",
            json!({ "replicas": 2, "podManagementPolicy": "Parallel" }),
            "",
        ),
        ("Job", json!({ "completions": 2 }), "parallelism is 1"),
        ("Job", json!({ "completions": 1, "parallelism": 2 }), "completions is 1"),
        ("Job", json!({ "parallelism": 2 }), ""),
    ] {
        let told = told(&workload(kind, "2", spec.clone()));
        assert!(
            told.contains(words) && told.is_empty() == words.is_empty(),
            "{kind} {spec}: {told}"
        );
    }
}

#[test]
fn too_few_nodes_refuse_only_a_gang_that_is_known_to_be_all_alike() {
    let mut job = workload("Job", "4", json!({ "parallelism": 4 }));
    assert!(create(&job).unwrap_err().contains("use at most 2"));
    assert!(
        create(&job["spec"]["template"]).unwrap().warnings[0].contains("if all of the gang's pods are like this one")
    );
    job["metadata"]["labels"] = qualified(&[("gang-pods-per-node", "2")]);
    assert_eq!(told(&job), "");
    job["metadata"]["labels"] = qualified(&[("gang-pods-per-node", "2"), ("gres", "gpu:3")]);
    assert!(create(&job).unwrap_err().contains("no node holds so many"));
}

#[test]
fn an_operator_that_would_wait_for_the_gangs_first_pod_is_told_so() {
    let set = |kind: &str, spec: Value, annotation: &str| {
        told(&json!({ "kind": kind, "metadata": { "annotations": { annotation: "rack" } }, "spec": spec }))
    };
    let groups = |policy: &str, template: Value| json!({ "startupPolicy": policy, "leaderWorkerTemplate": { "size": 2, "workerTemplate": template } });
    let exclusive = "leaderworkerset.sigs.k8s.io/exclusive-topology";
    assert!(
        set("LeaderWorkerSet", groups("LeaderReady", template()), "a").contains("set startupPolicy to LeaderCreated")
    );
    assert!(set("LeaderWorkerSet", groups("LeaderCreated", template()), exclusive).contains(exclusive));
    assert_eq!(set("LeaderWorkerSet", groups("LeaderReady", pod(&[])), exclusive), "");
    let jobs = json!({ "replicatedJobs": [replicated_job("a", 1, 2)] });
    assert!(
        set("JobSet", jobs.clone(), "alpha.jobset.sigs.k8s.io/exclusive-topology").contains("remove the annotation")
    );
    assert_eq!(set("JobSet", jobs, "a"), "");
}

#[test]
fn a_change_of_the_replicas_alone_is_warned_of_too() {
    let [old, new] = [2, 1].map(|replicas| workload("StatefulSet", "2", json!({ "replicas": replicas })));
    assert!(Site::new(&[]).review("team", &new, &old).unwrap().warnings[0].contains("replicas is 1"));
}

#[test]
fn a_size_that_is_given_keeps_a_pod_in_the_gang_of_its_name_and_rays_clean_up_is_in_none() {
    let site = owned_by(&json!({ "headGroupSpec": { "template": template() } }));
    let pod = |kind| {
        made(
            "p",
            prefixed(
                "ray.io",
                &[("cluster", "c"), ("node-type", kind), ("group", "headgroup")],
            ),
        )
    };
    let sized = merged(
        pod("head"),
        json!({ "metadata": { "labels": qualified(&[("gang-size", "1")]) } }),
    );
    assert_eq!(site.create(&sized).unwrap().request().membership.group, None);
    assert_eq!(site.create(&pod("redis-cleanup")).unwrap().request().gang, None);
}
