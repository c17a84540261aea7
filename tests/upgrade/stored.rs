//! The resources and Secrets that the first release stored. `af555cb/record.sh` says where the sample is from.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::version::NEXT;

const SAMPLE: &str = "tests/upgrade/af555cb/stored.json";

#[test]
fn what_af555cb_stored_opens_whole() {
    let lab = Lab::shared();
    let sample: Vec<Value> = serde_json::from_slice(&std::fs::read(repository().join(SAMPLE)).unwrap()).unwrap();
    restore(&sample);
    NEXT.install_by_manifests();
    NEXT.await_service(&lab);

    assert_the_keys_still_serve();
    assert_slurm_gets_the_accounts();
    assert_the_rules_know_a_workloads_creator();
    assert_miniclusters_go_on_from_where_they_were();
    for stored in &sample {
        assert_whole_and_editable(stored);
    }
}

fn collection(object: &Value) -> String {
    let text = |value: &Value| value.as_str().map(str::to_lowercase);
    let (version, kind) = (text(&object["apiVersion"]).unwrap(), text(&object["kind"]).unwrap());
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = text(&object["metadata"]["namespace"]).map_or(String::new(), |name| format!("/namespaces/{name}"));
    format!("/{root}/{version}{namespace}/{kind}s")
}

fn path(object: &Value) -> String {
    format!(
        "{}/{}",
        collection(object),
        object["metadata"]["name"].as_str().unwrap()
    )
}

/// A field that today's CRD does not know is an error, where the API server would else drop it.
#[track_caller]
fn write(method: &str, path: &str, object: &Value) {
    let reply = request(method, &format!("{path}?fieldValidation=Strict"), object);
    assert!(reply.is_ok(), "{path}: {reply:?}");
}

/// Puts the sample in the API server while no webhook runs, and gives the login host the keys that it had then.
fn restore(sample: &[Value]) {
    NEXT.apply_crds();
    run(&format!(
        "for name in {NAME} stored tenant; do kubectl create namespace $name; done"
    ));
    for object in sample {
        write("POST", &collection(object), object);
        // The sample has no Jobs, so the MiniCluster that waited must come to that status anew.
        let is_queued = object["status"]["phase"] == "Queued";
        if object["status"].is_object() && object["kind"] != "Deployment" && !is_queued {
            let status = json!({ "status": object["status"] });
            write("PATCH", &format!("{}/status", path(object)), &status);
        }
    }
    run(&format!(
        r#"set -eo pipefail; umask 077
        entry() {{ jq -r --arg name "$1" '.[].data[$name] // empty' {SAMPLE} | base64 -d; }}
        entry ssh_host_ed25519_key >/etc/ssh/ssh_host_ed25519_key; rm /etc/ssh/ssh_host_ed25519_key.pub
        entry id_rsa >/tmp/key
        for user in k8s k8sadmin alice; do ssh-keygen -y -f /tmp/key >/home/$user/.ssh/authorized_keys; done"#
    ));
    lab(&["stop", "sshd"]);
    lab(&["start", "sshd"]);
}

/// A pod's shim trusts the stored authority and the pinned host key, and its job goes by the site's key or the tenant's.
fn assert_the_keys_still_serve() {
    for (namespace, user) in [("stored", "k8s"), ("tenant", "alice")] {
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        write("POST", &pods, &pod("works").script("true").json);
        let look = || get(&format!("{pods}/works"));
        let done = until("the pod has run", look, |pod| pod["status"]["phase"] == "Succeeded");
        assert_eq!(done["metadata"]["annotations"][format!("{NAME}/user")], user);
    }
}

fn assert_slurm_gets_the_accounts() {
    let columns = "account,user,partition,grptres,maxjobs,maxwall";
    let associations = || {
        run(&format!(
            "sacctmgr --noheader --parsable2 show association format={columns}"
        ))
    };
    until("Slurm has what the resources say", associations, |rows| {
        [
            "physics|||cpu=64,gres/gpu=6,mem=256G||",
            "optics|student1|||4|12:00:00",
            "physics|student1|urgent||1|00:30:00",
            "all_limits|||cpu=10|7|01:00:00",
            "all_limits|student2|||7|01:00:00",
        ]
        .iter()
        .all(|row| rows.lines().any(|line| line == *row))
    });
    run(&format!(
        "kubectl -n {NAME} wait accounts,users --all --for condition=Ready --timeout 120s"
    ));
}

/// By the stamp on its template, which the stored authority's key sealed.
fn assert_the_rules_know_a_workloads_creator() {
    run("kubectl -n stored scale deployment stamped --replicas 1");
    let pods = || items("/api/v1/namespaces/stored/pods?labelSelector=app=stamped");
    let pods = until("the workload has its pod", pods, |pods| !pods.is_empty());
    assert_eq!(pods[0]["metadata"]["labels"]["class"], "marys");
    run("kubectl -n stored scale deployment stamped --replicas 0");
}

fn assert_miniclusters_go_on_from_where_they_were() {
    let jobs = || items("/apis/batch/v1/namespaces/stored/jobs");
    let jobs = until("the one that waited has its Job", jobs, |jobs| !jobs.is_empty());
    let (names, job) = (
        Vec::from_iter(jobs.iter().map(|job| &job["metadata"]["name"])),
        jobs[0].to_string(),
    );
    assert_eq!(names, ["everything"]);
    for part in [
        "physics", "run-7", "runner", "tokens", "IPC_LOCK", "in.lj", "touch", "munge", "mesh",
    ] {
        assert!(job.contains(part), "{part} is not in {job}");
    }
    let phase = run("kubectl -n stored get miniclusters.k8s-slurm-injector.io done -o 'jsonpath={.status.phase}'");
    assert_eq!(phase, "Succeeded");
    run("kubectl -n stored wait miniclusters.k8s-slurm-injector.io/everything --for 'jsonpath={.status.phase}=Queued'");
}

fn assert_whole_and_editable(stored: &Value) {
    let path = path(stored);
    let now = get(&path);
    // The serving certificate is renewed once the sample is two months old.
    let lasts = |name: &String| !["tls.crt", "tls.key", "renew-at"].contains(&name.as_str());
    for part in ["spec", "data"] {
        for (name, value) in stored[part]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| lasts(name))
        {
            assert_eq!(now[part][name], *value, "{name} of {path}");
        }
    }
    for name in ["ownership", "slurmName", "phase"] {
        assert_eq!(now["status"][name], stored["status"][name], "{name} of {path}");
    }
    let edit = json!({ "metadata": { "labels": { "edited": "yes" } }, "spec": stored["spec"] });
    if stored["kind"] != "Secret" {
        write("PATCH", &path, &edit);
    }
}
