//! From the released commit to the checkout, under running and waiting work. `run.sh` gives each test an empty lab.
#![cfg(test)]

use serde_json::{Value, json};
use slurm_injector_tests::*;

const DESTINATION: &str = "k8s@login.lab.example";
const API_VERSION: &str = "k8s-slurm-injector.io/v1alpha1";
const GROUP: &str = "apis/k8s-slurm-injector.io/v1alpha1";

struct Version {
    deploy: &'static str,
    registry: &'static str,
}

const RELEASED: Version = Version {
    deploy: "target/released/deploy",
    registry: "lab.local/released",
};
const NEXT: Version = Version {
    deploy: "deploy",
    registry: "lab.local/next",
};

#[test]
fn work_outlasts_an_upgrade_by_manifests() {
    run(&format!(
        "set -e; kubectl create namespace {NAME}
        kubectl -n {NAME} create secret generic {NAME}-ssh-id-rsa --from-file /lab/id_rsa
        kubectl -n {NAME} create configmap {NAME}-settings --from-env-file tests/lab/settings.env"
    ));
    upgrade(|Version { deploy, registry }| {
        run(&format!(
            r"set -e; kubectl apply --server-side --force-conflicts -f {deploy}/crds.yaml
            sed -e 's/<SSH Destination>/{DESTINATION}/' -e 's/<SSH Port>/22/' \
                -e 's|{NAME}\(/[a-z]*\):[0-9][0-9.]*$|{registry}\1:0|' {deploy}/app.yaml | kubectl apply -f -
            kubectl -n {NAME} rollout status deployment/{NAME} --timeout 120s
            kubectl apply -f {deploy}/webhooks.yaml"
        ));
    });
}

#[test]
fn work_outlasts_an_upgrade_by_helm() {
    upgrade(|Version { deploy, registry }| {
        let mut values = json!({
            "image": { "registry": registry, "tag": "0" },
            "ssh": { "destination": DESTINATION, "enroll": true },
            "settings": { "accounting": true, "accounting-ssh-user": "k8sadmin", "accounting-namespaces": "accounting-*" },
        });
        // It must leave the released pods alone, whether they run or wait.
        if *deploy == NEXT.deploy {
            values["agent"] = json!({ "enabled": true, "nodeSelector": { "kubernetes.io/hostname": agent::NODE } });
        }
        let command = format!(
            "set -e; kubectl apply --server-side --force-conflicts -f {deploy}/crds.yaml </dev/null
            helm upgrade --install {NAME} {deploy}/chart -n {NAME} --create-namespace --wait --timeout 120s \
                --set-file ssh.privateKey=/lab/id_rsa --values -"
        );
        with_input("head", &command, &values.to_string()).unwrap();
    });
}

fn upgrade(install: impl Fn(&Version)) {
    let lab = Lab::shared_as("accounting");
    let change_to = |version: &Version| {
        install(version);
        webhook::settle();
        let image = || lab.dry_run(&pod("probe")).json()["spec"]["initContainers"][0]["image"].take();
        until("pods get that version's shim", image, |image| {
            *image == format!("{}/shim:0", version.registry)
        });
    };
    change_to(&RELEASED);
    let work = Work::start(&lab);
    let before = work.running_containers();

    change_to(&NEXT);
    // Past the lab's lease, so that a job that had lost its heartbeat would end.
    throughout(13, "no container restarts", || work.running_containers() == before);
    work.assert_the_released_plugin_answers();
    work.assert_resources_still_count();

    run(&format!("scancel {}", work.running.job()));
    work.running.await_annotation("reason", "cancelled");
    work.running.await_phase("Failed");
    let mut gpus = work.waiting.each_ref().map(Pod::await_start);
    gpus.sort();
    assert_eq!(gpus, ["0,1", "2,3"]);
    lab.kubectl("delete miniclusters.k8s-slurm-injector.io desk");
    lab.kubectl("delete pods --all");
    lab.await_no_jobs();
}

/// One of each thing that a release leaves behind.
struct Work<'a> {
    lab: &'a Lab,
    running: Pod,
    /// One on its node, and one behind the gate.
    waiting: [Pod; 2],
    /// The gang's members and the MiniCluster's.
    members: Vec<Pod>,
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
        let mut members = lab.await_pods(1);
        members
            .extend(["first", "second"].map(|name| lab.create(&pod(name).key("gang", "pair").key("gang-size", "2"))));
        let running = lab.create(&pod("running").gpus(4).on("node1"));
        members
            .iter()
            .chain([&running])
            .for_each(|pod| pod.await_phase("Running"));
        let waiting = [pod("waiting"), pod("gated").by_slurm()].map(|spec| lab.create(&spec.gpus(2).on("node1")));
        waiting
            .iter()
            .for_each(|pod| _ = pod.await_annotation("state", "PENDING"));
        Self {
            lab,
            running,
            waiting,
            members,
        }
    }

    /// Each pod's job, and the id and state of each container.
    fn running_containers(&self) -> Vec<Value> {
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
        self.members
            .iter()
            .chain([&self.running])
            .chain(&self.waiting)
            .map(of)
            .collect()
    }

    fn assert_the_released_plugin_answers(&self) {
        for (command, words) in [
            ("queue", "PENDING"),
            ("why gated", "waits in Slurm's queue"),
            ("nodes", &format!("pod:{}/running", self.lab.namespace)),
            ("doctor", "ok    keeper"),
        ] {
            let told = run(&format!(
                "target/released/bin/kubectl-slurm -n {} {command}",
                self.lab.namespace
            ));
            assert!(told.contains(words), "{command}: {told}");
        }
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
