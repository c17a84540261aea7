//! Running and waiting work outlasts an upgrade from the released commit, which also brings the agent.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::version::{NEXT, RELEASED, Version};

const API_VERSION: &str = "k8s-slurm-injector.io/v1alpha1";
const GROUP: &str = "apis/k8s-slurm-injector.io/v1alpha1";

#[test]
fn outlasts_an_upgrade_by_manifests() {
    run(&format!(
        "kubectl create namespace {NAME} && kubectl -n {NAME} create secret generic {NAME}-ssh-id-rsa --from-file /lab/id_rsa"
    ));
    upgrade(Version::install_by_manifests);
}

#[test]
fn outlasts_an_upgrade_by_helm() {
    upgrade(Version::install_by_helm);
}

fn upgrade(install: fn(Version)) {
    let lab = Lab::shared_as("accounting");
    constrain_memory();
    install(RELEASED);
    RELEASED.await_service(&lab);
    let work = Work::start(&lab);
    let before = work.containers();
    let hog = start_hog(&lab);

    install(NEXT);
    NEXT.await_service(&lab);
    // Past the lease, so that a job that had lost its heartbeat would end.
    throughout(13, "no container restarts", || {
        assert_eq!(work.containers(), before);
        true
    });
    work.assert_the_released_plugin_says("queue", "PENDING");
    work.assert_the_released_plugin_says("why gated", "waits in Slurm's queue");
    work.assert_the_released_plugin_says("nodes", &format!("pod:{}/full-node1", lab.namespace));
    work.assert_resources_still_count();
    work.assert_the_queue_moves();
    work.assert_the_held_gang_starts_once_whole();
    // Its trial pod needs a free GPU.
    work.assert_the_released_plugin_says("doctor", "ok    keeper");

    assert!(
        hog.app_runs(),
        "the agent killed a pod by taking it over: {}",
        hog.get()["status"]
    );
    assert_eq!(hog.field("/status/phase"), "Running");

    lab.kubectl("delete miniclusters.k8s-slurm-injector.io desk");
    lab.kubectl("delete pods --all");
    lab.await_no_jobs();
}

/// Not by `lab constrain`, whose nodes have too few cores for the work.
fn constrain_memory() {
    run("echo ConstrainRAMSpace=yes >>/etc/slurm/cgroup.conf");
    for verb in ["stop", "start"] {
        lab(&[verb, "slurmctld", "node1-slurmd", "node2-slurmd"]);
    }
}

/// On the node that gets the agent, it holds 150 MiB under a job of 64 MiB.
fn start_hog(lab: &Lab) -> Pod {
    let script =
        "(head -c 150m /dev/zero; echo started >&2; sleep 3600) | tail -c 150m >/dev/null & trap exit TERM; wait $!";
    let hog = lab.create(&pod("hog").script(script).key("mem", "64Mi").on(agent::NODE));
    hog.await_start();
    hog
}

/// One of each thing that a release leaves behind.
struct Work<'a> {
    lab: &'a Lab,
    /// Each has all GPUs of its node: the one that gets the agent, and the other.
    full: [Pod; 2],
    /// Two for the first node, of which one is behind the gate, and one on the second.
    waiting: [Pod; 3],
    /// What is left of a gang that lost a member in the queue.
    held: Pod,
    /// These run throughout: the MiniCluster's pod, a gang, and a pod that Slurm placed.
    others: Vec<Pod>,
}

fn held_member(name: &str) -> PodSpec {
    pod(name).gpus(1).key("gang", "held").key("gang-size", "2")
}

impl<'a> Work<'a> {
    fn start(lab: &'a Lab) -> Self {
        let resource = |kind: &str, name: &str, spec: Value| {
            lab.apply(&json!({ "apiVersion": API_VERSION, "kind": kind, "metadata": { "name": name }, "spec": spec }));
        };
        resource(
            "PodRule",
            "class",
            json!({ "match": { "namespaces": [lab.namespace] }, "labels": { "class": "a" } }),
        );
        resource("Account", "physics", json!({ "description": "before" }));
        await_description("before");
        lab.kubectl("apply -f deploy/examples/minicluster-interactive.yaml");
        let mut others = lab.await_pods(1);
        others.extend(["first", "second"].map(|name| lab.create(&pod(name).key("gang", "pair").key("gang-size", "2"))));
        others.push(lab.create(&pod("placed").by_slurm()));
        let full = ["node1", "node2"].map(|node| lab.create(&pod(&format!("full-{node}")).gpus(4).on(node)));
        others.iter().chain(&full).for_each(|pod| pod.await_phase("Running"));

        let waiting = [
            pod("waiting-node1").on("node1"),
            pod("gated").by_slurm().on("node1"),
            pod("waiting-node2").on("node2"),
        ];
        let waiting = waiting.map(|spec| lab.create(&spec.gpus(1)));
        let [held, leaves] = ["held", "leaves"].map(|name| lab.create(&held_member(name)));
        for pod in waiting.iter().chain([&held, &leaves]) {
            pod.await_annotation("state", "PENDING");
        }
        leaves.delete();
        let job = held.job();
        until(
            "the gang's job is held",
            || lab.job_field(job, "Reason"),
            |reason| reason == "JobHeldUser",
        );
        held.await_annotation("reason", "1 more pod");
        for bound in [&waiting[0], &waiting[2]] {
            let since = || bound.field("/status/initContainerStatuses/1/state/running/startedAt");
            until("the pod's status shows that it waits", since, |since| !since.is_empty());
        }
        Self {
            lab,
            full,
            waiting,
            held,
            others,
        }
    }

    /// Each pod's job, and the id and state of each container.
    fn containers(&self) -> Vec<Value> {
        let of = |pod: &Pod| {
            let status = pod.get()["status"].take();
            let all = ["initContainerStatuses", "containerStatuses"].map(|list| status[list].as_array().cloned());
            let states = all
                .into_iter()
                .flatten()
                .flatten()
                .map(|it| json!([it["containerID"], it["state"]]));
            json!([
                pod.annotation("jobid"),
                pod.annotation("stopped"),
                Vec::from_iter(states)
            ])
        };
        self.others
            .iter()
            .chain(&self.full)
            .chain(&self.waiting)
            .chain([&self.held])
            .map(of)
            .collect()
    }

    /// The released shims stop their pods for the new replicas and agent, and those that waited get the GPUs.
    fn assert_the_queue_moves(&self) {
        for pod in &self.full {
            run(&format!("scancel {}", pod.job()));
        }
        for pod in &self.full {
            pod.await_annotation("reason", "cancelled");
            pod.await_phase("Failed");
        }
        let mut gpus = self.waiting.each_ref().map(Pod::await_start);
        gpus[..2].sort();
        assert_eq!(gpus, ["0", "1", "0"]);
    }

    /// The hold was the released version's, and the new one must know it for its own.
    fn assert_the_held_gang_starts_once_whole(&self) {
        let job = self.held.job();
        assert_eq!(self.lab.job_field(job, "Reason"), "JobHeldUser");
        let joins = self.lab.create(&held_member("joins"));
        for member in [&self.held, &joins] {
            member.await_start();
            assert_eq!(member.job(), job);
        }
    }

    fn assert_the_released_plugin_says(&self, command: &str, words: &str) {
        let (directory, namespace) = (RELEASED.directory(), &self.lab.namespace);
        let told = run(&format!("{directory}/bin/kubectl-slurm -n {namespace} {command}"));
        assert!(told.contains(words), "{command}: {told}");
    }

    fn assert_resources_still_count(&self) {
        assert_eq!(
            self.lab.dry_run(&pod("probe").unlabelled()).json()["metadata"]["labels"]["class"],
            "a"
        );
        let account = format!("{}/physics", self.lab.path(GROUP, "accounts"));
        assert!(request("PATCH", &account, &json!({ "spec": { "description": "after" } })).is_ok());
        await_description("after");
        self.lab
            .kubectl("apply -f deploy/examples/minicluster-interactive.yaml");
        let cluster = get(&format!("{}/desk", self.lab.path(GROUP, "miniclusters")));
        assert_eq!(cluster["status"]["phase"], "Running");
    }
}

fn await_description(wanted: &str) {
    let description = || run("sacctmgr --noheader --parsable2 show account physics format=description");
    until("Slurm has the account", description, |text| text == wanted);
}
