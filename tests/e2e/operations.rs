//! Installing and running the webhook.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;
use slurm_injector_tests::*;

use crate::support::*;

const SITE_SECRET: &str = "k8s-slurm-injector-ssh-id-rsa";

fn apply_app(namespace: &str) -> String {
    let placeholders = "-e 's/<SSH Destination>/k8s@login.lab.example/' -e 's/<SSH Port>/22/'";
    format!("sed {placeholders} -e 's/namespace: {NAME}/namespace: {namespace}/' deploy/app.yaml")
}

fn state() -> Value {
    get(&format!("/api/v1/namespaces/{NAME}/secrets/{NAME}-state"))["data"].clone()
}

/// Replaces the site's Secret with these `--from-file` arguments.
fn give_site_secret(files: &str) {
    run(&format!(
        "kubectl -n {NAME} create secret generic {SITE_SECRET} {files} --dry-run=client -o yaml | kubectl replace -f -"
    ));
}

fn await_not_ready(words: &str) {
    let why = || {
        let name = webhook::pods()[0]["metadata"]["name"].as_str().unwrap().to_owned();
        request(
            "GET",
            &format!("/api/v1/namespaces/{NAME}/pods/{name}:8081/proxy/readyz"),
            &Value::Null,
        )
        .text
    };
    until(&format!("/readyz says {words:?}"), why, |why| why.contains(words));
}

#[test]
fn no_admission_is_refused_while_manifests_are_reapplied_certificates_rotate_and_replicas_roll() {
    let lab = Lab::alone();
    let held = lab.create(&pod("held"));
    held.await_start();
    let (done, path) = (
        AtomicBool::new(false),
        format!("{}?dryRun=All", lab.path("api/v1", "pods")),
    );
    std::thread::scope(|scope| {
        let reviews = scope.spawn(in_this_lab(|| {
            let review = || (!done.load(Ordering::Relaxed)).then(|| request("POST", &path, &pod("probe").json));
            let paced =
                std::iter::from_fn(review).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(30)));
            paced
                .map(|reply| reply.text.contains("slurm-wait").then_some(()).ok_or(reply))
                .collect::<Result<Vec<_>, _>>()
        }));
        let changes = std::panic::catch_unwind(|| {
            run(&format!(
                "{} | kubectl apply -f - -f deploy/webhooks.yaml",
                apply_app(NAME)
            ));
            let before = state();
            run(&format!(
                r#"kubectl -n {NAME} patch secret {NAME}-state --patch '{{"stringData": {{"renew-at": "1"}}}}'"#
            ));
            let after = until("the certificate is renewed", state, |now| {
                now["tls.crt"] != before["tls.crt"]
            });
            run(&format!("kubectl -n {NAME} delete secret {NAME}-state"));
            until("the authority is stored again", state, |now| {
                now["ca.crt"] == after["ca.crt"]
            });
            webhook::replace();
        });
        done.store(true, Ordering::Relaxed);
        assert!(changes.is_ok() && reviews.join().unwrap().unwrap().len() > 10);
    });
    run(&format!("scancel {}", held.job()));
    held.await_phase("Failed");
    assert!(held.get()["metadata"]["finalizers"].is_null());
}

#[test]
fn keys_and_known_hosts_are_taken_as_people_save_them_and_host_keys_are_checked() {
    let lab = Lab::alone();
    lab.afterwards(webhook::settle);
    lab.afterwards(|| give_site_secret("--from-file /lab/id_rsa --from-file /lab/id_rsa.pub"));
    restore_afterwards(&lab, "/home/k8s/.ssh/authorized_keys", || ());
    restore_afterwards(&lab, "/etc/ssh/sshd_config", || restart(&["sshd"]));
    let dir = format!("/tmp/{}", lab.namespace);
    run(&format!(
        r#"set -e; mkdir {dir}; cd {dir}; ssh-keygen -q -t ed25519 -N secret -f locked
        for type in ecdsa ed25519; do
          ssh-keygen -q -t $type -N '' -f $type; echo "from=\"10.*\" $(cat $type.pub)" >>/home/k8s/.ssh/authorized_keys
          sed 's/$/\r/' $type | head -c -2 >$type.crlf
        done
        for key in new authority; do ssh-keygen -q -t ed25519 -N '' -f $key; done
        ssh-keygen -q -s authority -h -I login -n login.lab.example new.pub
        sed 's/$/\r/' /lab/known_hosts | head -c -2 >old_hosts
        echo "@cert-authority *.lab.example $(cat authority.pub)" >new_hosts"#
    ));
    give_site_secret(&format!("--from-file id_rsa={dir}/locked"));
    await_not_ready("the private key is encrypted");

    give_site_secret(&format!(
        "--from-file id_rsa={dir}/ecdsa.crlf --from-file known_hosts={dir}/old_hosts"
    ));
    let enrolled = || run("grep -c '^cert-authority,restrict,from=\"10.\\*\" ' /home/k8s/.ssh/authorized_keys || true");
    until("the key is enrolled with its options", enrolled, |lines| lines == "1");
    webhook::settle();
    let held = lab.create(&pod("held").on("node2"));
    held.await_start();

    run(&format!(
        "sed -i /^HostKey/d /etc/ssh/sshd_config; printf 'HostKey {dir}/new\nHostCertificate {dir}/new-cert.pub\n' >>/etc/ssh/sshd_config"
    ));
    restart(&["sshd"]);
    held.await_log("slurm-shim", "host key of login.lab.example has changed");
    give_site_secret(&format!(
        "--from-file id_ed25519={dir}/ed25519.crlf --from-file known_hosts={dir}/new_hosts"
    ));
    held.await_log("slurm-shim", "Slurm answers again");
    until("the new key is enrolled too", enrolled, |lines| lines == "2");
    assert!(held.app_runs());
    held.delete();
    lab.await_no_jobs();
}

#[test]
fn two_installations_and_a_person_share_an_account_and_leave_each_others_jobs_alone() {
    // The second stands for another cluster's. Here it sees our Nodes, and takes the agent's label off one.
    let lab = Lab::alone();
    let held = lab.create(&pod("held"));
    held.await_start();
    let ours = lab.jobs()[0].name.split('.').nth(1).unwrap().to_owned();
    let submit = |name: &str| {
        let job = sbatch(
            "k8s",
            &format!("--comment {} --hold --job-name {name}", lab.namespace),
            "true",
        );
        lab.afterwards(move || drop(run(&format!("scancel {job}"))));
        job
    };
    let [personal, stray_of_second, stray_of_first] =
        ["thesis", "x.k8s-second.gone", &format!("x.{ours}.gone")].map(submit);
    lab.await_job(stray_of_first, "CANCELLED");
    assert_eq!(lab.job_field(stray_of_second, "JobState"), "PENDING");

    let second = format!("second-{}", lab.namespace);
    run(&format!(
        r#"set -e; kubectl create namespace {second}
        kubectl -n {second} create secret generic {SITE_SECRET} --from-file /lab/id_rsa
        kubectl -n {second} create configmap {NAME}-settings --from-literal SLURM_INJECTOR_INSTALLATION_ID=second
        kubectl create clusterrolebinding {second} --clusterrole {NAME} --serviceaccount {second}:{NAME}
        {} | kubectl create --dry-run=client -f - -o json |
          jq 'select(.metadata.namespace == "{second}") | if .kind == "Deployment" then .spec.replicas = 1 else . end' |
          kubectl create -f -"#,
        apply_app(&second)
    ));
    lab.afterwards(move || drop(run(&format!("kubectl delete --wait=false clusterrolebinding/{second} namespace/{second}; kubectl -n {second} delete deployment {NAME}"))));
    lab.await_job(stray_of_second, "CANCELLED");
    throughout(2, "the pod of the first installation runs", || {
        held.annotation("stopped").is_empty() && held.app_runs()
    });
    assert_eq!(
        [held.job(), personal].map(|job| lab.job_field(job, "JobState")),
        ["RUNNING", "PENDING"]
    );
}

#[test]
fn a_review_that_is_huge_malformed_or_slow_is_refused_and_disturbs_no_other() {
    let lab = Lab::shared();
    let address = webhook::pods()[0]["status"]["podIP"].as_str().unwrap().to_owned();
    let send = |length: usize, body: &str| {
        let head = format!("POST /wh/mutating/injectsidecar HTTP/1.1\r\nConnection: close\r\nContent-Length: {length}");
        let answer = with_input(
            "head",
            &format!("openssl s_client -quiet -connect {address}:8080"),
            &format!("{head}\r\n\r\n{body}"),
        );
        answer
            .unwrap_or_else(|answer| answer)
            .lines()
            .next()
            .unwrap()
            .trim()
            .to_owned()
    };
    std::thread::scope(|scope| {
        let slow = scope.spawn(in_this_lab(|| send(100, "{")));
        assert_eq!(send((8 << 20) + 1, ""), "HTTP/1.1 413 Payload Too Large");
        for body in ["", "{}", r#"{"request": 7}"#, &"[".repeat(200_000)] {
            assert_eq!(send(body.len(), body), "HTTP/1.1 400 Bad Request");
        }
        assert!(lab.dry_run(&pod("meanwhile")).is_ok());
        assert_eq!(slow.join().unwrap(), "HTTP/1.1 408 Request Timeout");
    });
}
