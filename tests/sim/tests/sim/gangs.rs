//! Gangs: one job for several pods.

use serde_json::json;
use slurm_injector_sim::slurm::State;
use slurm_injector_sim::*;

use crate::simulate;

fn member(name: &str) -> PodSpec {
    pod(name).in_gang("g", 2)
}

#[test]
fn a_gang_is_not_queued_until_it_is_whole_alike_and_able_to_fit() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let first = cluster.create(member("first")).await;
        first.await_reason("gang g waits for 1 more pod of 2").await;
        let greedy = cluster.create(member("greedy").key("time", "2")).await;
        first.await_reason("must all ask for the same").await;
        cluster.create(pod("x").in_gang("cornered", 2).on("node1")).await;
        cluster
            .create(pod("y").in_gang("cornered", 2).on("node1"))
            .await
            .await_reason("no partition has 2 nodes")
            .await;
        assert!(cluster.slurm().jobs_of_pods().is_empty());

        greedy.delete();
        let second = cluster.create(member("second").env("MASTER_PORT", "1234")).await;
        until(60, "both run", || first.has_started() && second.has_started()).await;
        assert_eq!(
            [&first, &second].map(|pod| [pod.env("RANK"), pod.env("MASTER_PORT")]),
            [["0", "29500"], ["1", "1234"]]
        );
        cluster.finish().await;
    });
}

#[test]
fn a_queued_gang_that_loses_a_member_takes_no_node() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let batch = cluster.slurm().sbatch("--nodelist=node1 --gres=gpu:4");
        let (stays, leaves) = (cluster.create(member("a")).await, cluster.create(member("b")).await);
        let job = (leaves.job().await, stays.job().await).1;
        leaves.delete();
        until(60, "the job is held", || {
            cluster.slurm().job(job).reason == "JobHeldUser"
        })
        .await;
        stays.await_reason("waits for 1 more pod").await;
        cluster.slurm().run(&format!("scancel {batch}"));
        throughout(60, "the job waits", || cluster.slurm().job(job).state == State::Pending).await;

        let joins = cluster.create(member("c")).await;
        until(60, "both run", || stays.has_started() && joins.has_started()).await;
        assert_eq!(
            [&stays, &joins].map(|pod| pod.env("NVIDIA_VISIBLE_DEVICES")),
            ["0", "0"]
        );
        assert_eq!(joins.job().await, job);
        cluster.finish().await;
    });
}

#[test]
fn an_owners_hold_outlasts_a_replaced_member_and_a_new_leader() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let batch = cluster.slurm().sbatch("--nodelist=node1 --gres=gpu:4");
        let (stays, leaves) = (cluster.create(member("a")).await, cluster.create(member("b")).await);
        let job = (leaves.job().await, stays.job().await).1;
        cluster.slurm().run(&format!("scontrol uhold {job}"));
        cluster.slurm().run(&format!("scancel {batch}"));
        let is_held = || cluster.slurm().job(job).reason == "JobHeldUser";
        throughout(20, "the job is held", is_held).await;
        leaves.delete();
        throughout(20, "the job is held", is_held).await;
        cluster.start_webhook().await;
        let joins = cluster.create(member("c")).await;
        throughout(20, "the job is held", is_held).await;
        assert_eq!(joins.annotation("reason"), "JobHeldUser");
        cluster.slurm().run(&format!("scontrol release {job}"));
        await_all(&[stays, joins]).await;
        cluster.finish().await;
    });
}

#[test]
fn a_gang_keeps_its_gate_and_its_place_while_our_waiting_pods_fill_a_node() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let batch = cluster.slurm().sbatch("--nodelist=node1 --gres=gpu:4");
        let members = [
            cluster.create(member("a").cpus(8)).await,
            cluster.create(member("b").cpus(8)).await,
        ];
        let job = members[0].job().await;
        let large = cluster
            .create(pod("large").gpus(4).cpus(60).on("node1").runs_for(30))
            .await;
        members[0].await_reason("Kubernetes has no room").await;
        until(10, "the job is held", || {
            cluster.slurm().job(job).reason == "JobHeldUser"
        })
        .await;
        cluster.slurm().run(&format!("scancel {batch}"));
        large.await_start().await;
        until(60, "both run", || members.iter().all(Pod::has_started)).await;
        assert_eq!(members[0].job().await, job);
        cluster.finish().await;
    });
}

pub async fn create_all<const N: usize>(cluster: &Cluster, specs: [PodSpec; N]) -> Vec<Pod> {
    let mut pods = Vec::new();
    for spec in specs {
        pods.push(cluster.create(spec).await);
    }
    pods
}

pub async fn await_all(pods: &[Pod]) {
    until(60, "all run", || pods.iter().all(Pod::has_started)).await;
}

/// `RANK NODE GPUS`
fn place(pod: &Pod) -> String {
    format!(
        "{} {} {}",
        pod.env("RANK"),
        pod.node(),
        pod.env("NVIDIA_VISIBLE_DEVICES")
    )
}

#[test]
fn each_group_of_a_leader_worker_set_is_a_gang_with_its_leader_as_rank_0() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let member = |group: u32, worker: u32| {
            let labels = json!({
                "leaderworkerset.sigs.k8s.io/name": "set",
                "leaderworkerset.sigs.k8s.io/group-index": group.to_string(),
                "leaderworkerset.sigs.k8s.io/worker-index": worker.to_string(),
                "apps.kubernetes.io/pod-index": if worker == 0 { group } else { worker }.to_string(),
            });
            let metadata = json!({ "labels": labels, "annotations": { "leaderworkerset.sigs.k8s.io/size": "2" } });
            pod(&format!("set-{group}-{worker}"))
                .key("gang", "g")
                .metadata(&metadata)
        };
        let pods = create_all(&cluster, [member(0, 0), member(1, 0), member(1, 1), member(0, 1)]).await;
        await_all(&pods).await;
        assert_eq!(
            Vec::from_iter(pods.iter().map(|pod| pod.env("RANK"))),
            ["0", "0", "1", "1"]
        );
        let [a, b, c, d] = [0, 1, 2, 3].map(|n| pods[n].annotation("jobid"));
        assert!(a == d && b == c && a != b);
        cluster.finish().await;
    });
}

#[test]
fn each_revision_of_a_deployment_is_a_gang_and_a_gang_may_span_deployments() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let replica = |name: &str, deployment: &str, hash: &str| {
            let owner = json!({
                "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{deployment}-{hash}"), "uid": hash, "controller": true,
            });
            member(name).metadata(&json!({ "labels": { "pod-template-hash": hash }, "ownerReferences": [owner] }))
        };
        let old = create_all(&cluster, [replica("a", "head", "1"), replica("b", "worker", "2")]).await;
        await_all(&old).await;
        let new = create_all(&cluster, [replica("c", "worker", "3"), replica("d", "worker", "3")]).await;
        await_all(&new).await;
        assert!(old[0].job().await == old[1].job().await && new[0].job().await != old[0].job().await);
        cluster.finish().await;
    });
}

#[test]
fn unlike_members_keep_their_places_across_a_new_leader_and_a_replacement() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let member = |name: &str, gpus| pod(name).gpus(gpus).in_gang("g", 5).key("gang-pods-per-node", "2");
        let specs = [("a", 0), ("b", 1), ("c", 3), ("d", 2), ("e", 2)].map(|(name, gpus)| member(name, gpus));
        let pods = create_all(&cluster, specs).await;
        await_all(&pods).await;
        assert_eq!(
            Vec::from_iter(pods.iter().map(place)),
            [
                "0 node1 void",
                "1 node1 0",
                "2 node1 1,2,3",
                "3 node2 0,1",
                "4 node2 2,3"
            ]
        );
        cluster.stop_webhook();
        [0, 2, 4].into_iter().for_each(|rank| pods[rank].delete());
        cluster.start_webhook().await;
        let greedy = cluster.create(member("greedy", 2).key("ncpus", "2")).await;
        greedy.await_reason("has no free place").await;
        let new = create_all(&cluster, [member("f", 2), member("g", 3), member("h", 0)]).await;
        await_all(&new).await;
        assert_eq!(
            Vec::from_iter(new.iter().map(place)),
            ["4 node2 2,3", "2 node1 1,2,3", "0 node1 void"]
        );
        assert_eq!(cluster.slurm().jobs_of_pods().len(), 1);
        cluster.finish().await;
    });
}

#[test]
fn a_worker_that_ray_adds_gets_a_job_of_its_own_and_one_that_it_replaces_does_not() {
    simulate(async {
        let cluster = Cluster::start(2, &[]).await;
        let ray = |name: &str, kind: &str| {
            member(name).metadata(&json!({ "labels": { "ray.io/cluster": "c", "ray.io/node-type": kind } }))
        };
        let pods = create_all(&cluster, [ray("a", "worker"), ray("b", "head").gpus(0)]).await;
        await_all(&pods).await;
        assert_eq!([place(&pods[0]), place(&pods[1])], ["1 node1 0", "0 node1 void"]);
        let added = cluster.create(ray("c", "worker")).await;
        added.await_start().await;
        assert_eq!(
            (added.env("WORLD_SIZE"), cluster.slurm().jobs_of_pods().len()),
            ("1".into(), 2)
        );
        pods[0].delete();
        let replacement = cluster.create(ray("d", "worker")).await;
        assert_eq!(replacement.job().await, pods[1].job().await);
        cluster.finish().await;
    });
}
