//! Gangs that operators make. Each test does what the operator would, and no more.

use serde_json::{Value, json};
use slurm_injector_sim::slurm::State;
use slurm_injector_sim::*;

use crate::gangs::{await_all, create_all};
use crate::simulate;

fn controller(api_version: &str, kind: &str) -> Value {
    json!([{ "apiVersion": api_version, "kind": kind, "name": "job", "uid": kind, "controller": true }])
}

fn member(name: &str, gpus: u32) -> PodSpec {
    pod(name).gpus(gpus).key("gang", "g")
}

/// Each worker takes all of a node's GPUs.
fn put_mpi_job(cluster: &Cluster, workers: u32, launcher_gpus: u32, fields: &Value) {
    let roles = json!({
        "Launcher": { "template": member("", launcher_gpus).template() },
        "Worker": { "replicas": workers, "template": member("", 4).template() },
    });
    let mut job = json!({ "spec": { "mpiReplicaSpecs": roles } });
    json_patch::merge(&mut job, fields);
    cluster.api.put("mpijobs", "job", job);
}

fn mpi_pod(name: &str, role: &str, gpus: u32, owners: &Value) -> PodSpec {
    let labels = json!({
        "training.kubeflow.org/job-name": "job", "training.kubeflow.org/job-role": role,
        "training.kubeflow.org/operator-name": "mpi-operator",
    });
    member(name, gpus).metadata(&json!({ "labels": labels, "ownerReferences": owners }))
}

fn worker(name: &str) -> PodSpec {
    mpi_pod(name, "worker", 4, &controller("kubeflow.org/v2beta1", "MPIJob"))
}

fn launcher(name: &str, gpus: u32) -> PodSpec {
    mpi_pod(name, "launcher", gpus, &controller("batch/v1", "Job"))
}

fn waits_for_workers() -> Value {
    json!({ "spec": { "launcherCreationPolicy": "WaitForWorkersReady", "runLauncherAsWorker": true } })
}

fn has_condition(name: &str) -> Value {
    json!({ "status": { "conditions": [{ "type": name, "status": "True" }] } })
}

async fn await_gone(pods: &[Pod]) {
    until(60, "all are gone", || pods.iter().all(|pod| pod.phase().is_empty())).await;
}

async fn running_mpi_job(cluster: &Cluster) -> Vec<Pod> {
    put_mpi_job(cluster, 2, 0, &json!({}));
    let pods = create_all(cluster, [worker("w-0"), worker("w-1"), launcher("first", 0)]).await;
    await_all(&pods).await;
    pods
}

async fn cancel(cluster: &Cluster, pods: &[Pod]) {
    let job = pods[0].job().await;
    cluster.slurm().run(&format!("scancel {job}"));
    for pod in pods {
        pod.await_phase("Failed").await;
    }
}

#[test]
fn the_failed_workers_of_an_mpi_job_stay_until_a_new_launcher_needs_others() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let old = running_mpi_job(&cluster).await;
        cancel(&cluster, &old).await;
        throughout(60, "they keep their logs", || {
            old.iter().all(|pod| pod.phase() == "Failed")
        })
        .await;
        let second = cluster.create(launcher("second", 0)).await;
        await_gone(&old[..2]).await;
        let workers = create_all(&cluster, [worker("w-0"), worker("w-1")]).await;
        await_all(&[&workers[..], &[second]].concat()).await;
        assert_eq!(old[2].phase(), "Failed");
        cluster.finish().await;
    });
}

#[test]
fn a_worker_that_waits_for_the_launcher_of_a_failed_mpi_job_is_stopped() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        put_mpi_job(&cluster, 1, 0, &json!({}));
        let lonely = cluster.create(worker("w-0")).await;
        throughout(30, "it waits", || lonely.phase() == "Pending").await;
        put_mpi_job(&cluster, 1, 0, &has_condition("Failed"));
        lonely.await_reason("will never be whole").await;
        lonely.await_phase("Failed").await;
        cluster.finish().await;
    });
}

#[test]
fn a_replacement_fails_if_the_rest_of_its_jobs_gang_has_succeeded() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let indexed = |name: &str, index: &str| {
            let labels = json!({ "batch.kubernetes.io/job-completion-index": index });
            let metadata = json!({ "labels": labels, "ownerReferences": controller("batch/v1", "Job") });
            pod(name).in_gang("g", 2).metadata(&metadata)
        };
        let pods = create_all(&cluster, [indexed("done", "0").runs_for(5), indexed("slow", "1")]).await;
        pods[0].await_phase("Succeeded").await;
        cancel(&cluster, &pods[1..]).await;
        let again = cluster.create(indexed("again", "1")).await;
        again.await_reason("its pod done has succeeded").await;
        again.await_phase("Failed").await;
        cluster.finish().await;
    });
}

#[test]
fn a_queued_gang_is_formed_anew_only_when_its_operator_wants_fewer_pods() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let put_cluster = |workers: u32| {
            let group = json!({ "groupName": "gpu", "replicas": workers, "template": member("", 4).template() });
            let spec =
                json!({ "headGroupSpec": { "template": member("", 0).template() }, "workerGroupSpecs": [group] });
            cluster.api.put("rayclusters", "c", json!({ "spec": spec }));
        };
        let ray = |name: &str, kind: &str, gpus| {
            let labels = json!({ "ray.io/cluster": "c", "ray.io/node-type": kind, "ray.io/group": "gpu" });
            member(name, gpus).metadata(&json!({ "labels": labels }))
        };
        put_cluster(2);
        cluster.slurm().sbatch("--nodelist=node1 --gres=gpu:4");
        let specs = [ray("head", "head", 0), ray("a", "worker", 4), ray("b", "worker", 4)];
        let pods = create_all(&cluster, specs).await;
        let old = pods[0].job().await;
        pods[1].delete();
        throughout(60, "it waits for a replacement", || {
            cluster.slurm().job(old).state == State::Pending
        })
        .await;
        put_cluster(1);
        await_all(&[pods[0].clone(), pods[2].clone()]).await;
        assert_eq!([pods[2].env("RANK"), pods[2].env("WORLD_SIZE")], ["1", "2"]);
        until(30, "the old job has ended", || {
            cluster.slurm().job(old).state == State::Cancelled
        })
        .await;
        assert_eq!(pods[0].job().await, pods[2].job().await);
        cluster.finish().await;
    });
}

#[test]
fn a_queued_indexed_job_that_shrinks_is_formed_anew() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let put_job = |completions: u32| {
            cluster
                .api
                .put("jobs", "job", json!({ "spec": { "completions": completions } }))
        };
        let indexed = |index: &str| {
            let labels =
                json!({ "batch.kubernetes.io/job-completion-index": index, "batch.kubernetes.io/job-name": "job" });
            let record = json!({ "k8s-slurm-injector/inherited": r#"{"k8s-slurm-injector/gang-size":"2"}"# });
            let metadata = json!({ "labels": labels, "annotations": record });
            pod(&format!("job-{index}")).gpus(4).in_gang("g", 2).metadata(&metadata)
        };
        put_job(2);
        cluster.slurm().sbatch("--nodelist=node1 --gres=gpu:4");
        let pods = create_all(&cluster, ["0", "1"].map(indexed)).await;
        pods[0].job().await;
        put_job(1);
        pods[1].delete();
        pods[0].await_start().await;
        assert_eq!(pods[0].env("WORLD_SIZE"), "1");
        cluster.finish().await;
    });
}

#[test]
fn a_worker_that_a_running_mpi_job_gains_has_its_own_job_and_replacements_go_on() {
    simulate(async {
        let cluster = Cluster::start(3, &[]).await;
        let pods = running_mpi_job(&cluster).await;
        put_mpi_job(&cluster, 3, 0, &json!({}));
        let added = cluster.create(worker("w-2")).await;
        added.await_start().await;
        let job = pods[0].job().await;
        assert_ne!(added.job().await, job);
        pods[1..].iter().for_each(Pod::delete);
        await_gone(&pods[1..]).await;
        let new = create_all(&cluster, [worker("w-1"), launcher("second", 0)]).await;
        await_all(&new).await;
        for (pod, rank) in new.iter().zip(["1", "2"]) {
            assert_eq!((pod.job().await, pod.env("RANK")), (job, rank.to_owned()));
        }
        cluster.finish().await;
    });
}

#[test]
fn a_worker_whose_job_has_no_launcher_is_made_anew_unless_its_mpi_job_ends() {
    let without_gang = json!({ "annotations": { "k8s-slurm-injector/gang": null } });
    for (metadata, ends) in [(json!({}), false), (without_gang.clone(), false), (without_gang, true)] {
        simulate(async move {
            let cluster = Cluster::start(3, &[]).await;
            let pods = running_mpi_job(&cluster).await;
            put_mpi_job(&cluster, 3, 0, &json!({}));
            let alone = [cluster.create(worker("w-2").metadata(&metadata)).await];
            await_all(&alone).await;
            cancel(&cluster, &alone).await;
            if ends {
                put_mpi_job(&cluster, 3, 0, &has_condition("Failed"));
                throughout(120, "it keeps its logs", || alone[0].phase() == "Failed").await;
            } else {
                await_gone(&alone).await;
            }
            assert!(pods.iter().all(Pod::app_runs));
            cluster.finish().await;
        });
    }
}

#[test]
fn a_worker_that_is_refused_before_its_launcher_is_made_fails_its_mpi_job() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        put_mpi_job(&cluster, 1, 0, &waits_for_workers());
        let refused = cluster.create(worker("w-0").key("account", "typo")).await;
        refused.await_phase("Failed").await;
        until(60, "the operator sees an eviction", || {
            refused.field("/status/reason") == "Evicted"
        })
        .await;
        assert_eq!(refused.annotation("stopped"), "Refused");
        cluster.finish().await;
    });
}

#[test]
fn the_workers_job_keeps_a_place_for_a_launcher_that_waits_for_them() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        put_mpi_job(&cluster, 1, 4, &waits_for_workers());
        let first = cluster.create(worker("w-0")).await;
        first.await_start().await;
        let rival = cluster.slurm().sbatch("--gres=gpu:4");
        cluster.start_webhook().await;
        throughout(300, "the place is kept", || {
            cluster.slurm().job(rival).state == State::Pending
        })
        .await;
        let late = cluster.create(launcher("late", 4)).await;
        late.await_start().await;
        assert_eq!(late.job().await, first.job().await);
        assert_eq!(
            [&first, &late].map(|pod| [pod.env("RANK"), pod.env("WORLD_SIZE")]),
            [["0", "2"], ["1", "2"]]
        );
        cluster.finish().await;
    });
}

#[test]
fn a_late_launcher_that_outgrows_its_place_has_its_own_job() {
    simulate(async {
        let cluster = Cluster::start(3, &[]).await;
        put_mpi_job(&cluster, 1, 1, &waits_for_workers());
        let first = cluster.create(worker("w-0")).await;
        first.await_start().await;
        let late = cluster.create(launcher("late", 1).cpus(9)).await;
        late.await_start().await;
        assert_ne!(late.job().await, first.job().await);
        cluster.finish().await;
    });
}

#[test]
fn workers_that_slurm_stops_before_their_launcher_is_made_are_deleted() {
    let outside = json!({ "template": { "metadata": { "labels": null, "annotations": null } } });
    for launcher in [json!({}), outside] {
        simulate(async move {
            let cluster = Cluster::start(2, &[]).await;
            let mut fields = waits_for_workers();
            fields["spec"]["mpiReplicaSpecs"] = json!({ "Launcher": launcher });
            put_mpi_job(&cluster, 1, 4, &fields);
            for node in ["node1", "node2"] {
                cluster.slurm().sbatch(&format!("--nodelist={node} --gres=gpu:4"));
            }
            let queued = cluster.create(worker("w-0")).await;
            let job = queued.job().await;
            cluster.slurm().run(&format!("scancel {job}"));
            await_gone(&[queued]).await;
            cluster.finish().await;
        });
    }
}

#[test]
fn the_job_of_pods_that_their_operator_deletes_is_completed_only_after_a_success() {
    for (status, state) in [
        (has_condition("Succeeded"), State::Completed),
        (json!({}), State::Cancelled),
    ] {
        simulate(async move {
            let cluster = Cluster::start(2, &[]).await;
            let pods = running_mpi_job(&cluster).await;
            let job = pods[0].job().await;
            put_mpi_job(&cluster, 2, 0, &status);
            pods.iter().for_each(Pod::delete);
            until(60, "the job ends so", || cluster.slurm().job(job).state == state).await;
            cluster.finish().await;
        });
    }
}

#[test]
fn a_ray_jobs_success_outlasts_its_cluster() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        let metadata = json!({ "ownerReferences": controller("ray.io/v1", "RayJob") });
        cluster.api.put("rayclusters", "c", json!({ "metadata": metadata }));
        let labels = json!({ "labels": { "ray.io/cluster": "c", "ray.io/node-type": "head" } });
        let head = pod("head")
            .metadata(&labels)
            .spec(&json!({ "restartPolicy": "Always" }));
        let head = cluster.create(head).await;
        head.await_start().await;
        let job = head.job().await;
        cluster.api.put("rayclusters", "c", json!({}));
        cluster
            .api
            .put("rayjobs", "job", json!({ "status": { "jobStatus": "SUCCEEDED" } }));
        head.delete();
        until(60, "it is completed", || {
            cluster.slurm().job(job).state == State::Completed
        })
        .await;
        cluster.finish().await;
    });
}

#[test]
fn without_its_leader_a_groups_first_worker_is_rank_0_and_so_is_its_replacement() {
    simulate(async {
        let cluster = Cluster::start(3, &[]).await;
        let worker = |index: u32| {
            let labels = json!({ "leaderworkerset.sigs.k8s.io/worker-index": index.to_string() });
            pod(&format!("w-{index}"))
                .in_gang("g", 3)
                .metadata(&json!({ "labels": labels }))
        };
        let pods = create_all(&cluster, [3, 1, 2].map(worker)).await;
        await_all(&pods).await;
        assert_eq!(Vec::from_iter(pods.iter().map(|pod| pod.env("RANK"))), ["2", "0", "1"]);
        pods[1..].iter().for_each(Pod::delete);
        await_gone(&pods[1..]).await;
        let new = create_all(&cluster, [1, 2].map(worker)).await;
        await_all(&new).await;
        assert_eq!([new[0].env("RANK"), new[1].env("RANK")], ["0", "1"]);
        cluster.finish().await;
    });
}

#[test]
fn a_gang_whose_nodes_kueue_has_picked_is_refused_and_a_single_pod_runs() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let placed = |name: &str, node: &str| {
            let annotations = json!({ "kueue.x-k8s.io/podset-unconstrained-topology": "true" });
            pod(name).on(node).metadata(&json!({ "annotations": annotations }))
        };
        for second in ["node1", "node2"] {
            let members = [("a", "node1"), ("b", second)];
            let members = members.map(|(name, node)| placed(&[name, second].concat(), node).in_gang(second, 2));
            for pod in create_all(&cluster, members).await {
                pod.await_reason("whose ResourceFlavor has no topologyName").await;
                pod.await_phase("Failed").await;
            }
        }
        cluster.create(placed("single", "node2")).await.await_start().await;
        cluster.finish().await;
    });
}

#[test]
fn a_notebook_whose_job_slurm_would_refuse_is_not_made_and_an_outage_refuses_none() {
    simulate(async {
        let cluster = Cluster::start(1, &[]).await;
        cluster.run_as_their_users(&["bob"]).await;
        let notebook = |name: &str, account: &str| {
            let labels = json!({ "labels": { "component": "singleuser-server" } });
            pod(name).key("account", account).metadata(&labels)
        };
        for spec in [notebook("a", "typo"), notebook("b", "typo").made_by("bob")] {
            let refusal = cluster.try_create(spec).await.err().unwrap();
            assert!(
                refusal.contains("Invalid account") && refusal.contains("typo"),
                "{refusal}"
            );
        }
        cluster.create(notebook("c", "lab")).await.await_start().await;
        crate::begin(&cluster, Fault::Controller, 20);
        crate::pause(1).await;
        cluster.create(notebook("d", "other")).await.await_phase("Failed").await;
        cluster.finish().await;
    });
}
