//! Each of `doctor`'s checks, with that thing broken.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use super::{assert_says, listed, slurm, try_slurm};

const KEYS: &str = "/home/k8s/.ssh/authorized_keys";

/// Asserts that exactly these checks fail, and returns what they say, fixes included.
#[track_caller]
fn failures(lab: &Lab, flags: &str, expected: &[&str]) -> String {
    let checks = listed(lab, &format!("doctor {flags}"));
    let mut failed: Vec<_> = checks.iter().filter(|check| check["outcome"] == "fail").collect();
    // The webhook tries its login now and then, so a fault may or may not have made it unready yet.
    failed.retain(|check| check["check"] != "webhook" || expected.contains(&"webhook"));
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    assert_eq!(
        failed.iter().map(|check| text(&check["check"])).collect::<Vec<_>>(),
        expected,
        "{checks:#?}"
    );
    failed
        .iter()
        .map(|check| format!("{}\n{}\n", text(&check["message"]), text(&check["fix"])))
        .collect()
}

/// Runs a command that breaks something. The result mends it, as the test's end would.
fn breaking(lab: &Lab, host: &'static str, command: &str, mend: &str) -> impl Fn() + use<> {
    let (mend, is_mended) = (mend.to_owned(), std::rc::Rc::new(std::cell::Cell::new(false)));
    let mend_once = move || _ = (!is_mended.replace(true)).then(|| on(host, &mend));
    lab.afterwards(mend_once.clone());
    on(host, command);
    mend_once
}

#[test]
fn a_sound_installation_passes_and_a_trial_pod_that_slurm_refuses_fails() {
    let lab = Lab::both_nodes();
    run(&format!(
        "kubectl label namespace {} pod-security.kubernetes.io/enforce=restricted",
        lab.namespace
    ));
    let limits = json!([{ "type": "Container", "min": { "cpu": "100m", "memory": "90Mi" } }]);
    lab.apply(&json!({ "apiVersion": "v1", "kind": "LimitRange", "metadata": { "name": "floor" }, "spec": { "limits": limits } }));
    let report = slurm(&lab, "doctor");
    // Other tests' Deployments can be among what the guard would stop, and their Accounts need not be Ready.
    let starts = ["ok ", "WARN  guard ", "WARN  accounting "];
    let passed = report
        .lines()
        .filter(|line| starts.iter().any(|start| line.starts_with(start)));
    assert_eq!(passed.count(), 20, "{report}");
    assert_says(
        &failures(&lab, "--key account=nobody", &["trial-pod"]),
        &["Invalid account", "--key account=NAME"],
    );
    lab.await_pods(0);
    lab.await_no_jobs();
}

#[test]
fn faults_of_the_site_are_each_named_with_a_fix() {
    let lab = Lab::alone();
    lab.afterwards(webhook::settle);
    let public_key = run("cut -d ' ' -f 1,2 /lab/id_rsa.pub");

    // These four do not hide each other. A file that it cannot write keeps the webhook from enrolling again.
    let kill_wait = "sed -i /^KillWait/d /etc/slurm/slurm.conf";
    let slurm_name = "kubectl annotate node node2 k8s-slurm-injector/slurm-node-name";
    let mends = [
        (
            format!("cp -p {KEYS} /tmp/keys && sed -i /^cert-authority/d {KEYS} && chmod 400 {KEYS}"),
            format!("cp -p /tmp/keys {KEYS}"),
        ),
        (
            "mv /usr/bin/sbatch /usr/bin/sbatch.away".into(),
            "mv /usr/bin/sbatch.away /usr/bin/sbatch".into(),
        ),
        (format!("{slurm_name}=gpu-2"), format!("{slurm_name}-")),
        (
            "echo KillWait=5 >>/etc/slurm/slurm.conf && scontrol reconfigure".into(),
            format!("{kill_wait} && scontrol reconfigure"),
        ),
    ]
    .map(|(command, mend)| breaking(&lab, "head", &command, &mend));
    let told = failures(&lab, "", &["certificate", "slurm-path", "node-names", "kill-wait"]);
    let line = format!("\ncert-authority,restrict {public_key}\n");
    assert_says(
        &told,
        &[
            &line,
            "finds no sbatch",
            "--slurm-bin-dir",
            "annotation of node2",
            "KillWait is 5 s",
        ],
    );
    mends.iter().for_each(|mend| mend());

    let mend = breaking(
        &lab,
        "head",
        &format!("mv {KEYS} {KEYS}.away"),
        &format!("mv {KEYS}.away {KEYS}"),
    );
    assert_says(
        &failures(&lab, "", &["ssh"]),
        &["refuses the key for user k8s", &format!("\n{public_key}\n")],
    );
    mend();

    lab.stop("sshd");
    assert_says(
        &failures(&lab, "", &["ssh"]),
        &["cannot reach login.lab.example", "refused"],
    );
    lab.start("sshd");

    let hide =
        "mount -o remount,hidepid=2 /proc && find /sys/fs/cgroup -maxdepth 2 -name kubepods -exec chmod 700 {} +";
    let _mend = breaking(
        &lab,
        "node2",
        hide,
        &hide.replace("hidepid=2", "hidepid=0").replace("700", "755"),
    );
    // Old replicas may remember the short KillWait, or still be unready.
    webhook::replace();
    assert_says(
        &failures(&lab, "--node node2", &["keeper"]),
        &["a job on node2 cannot see", "hidepid"],
    );
}

#[test]
fn accounting_that_cannot_work_fails_with_its_cause() {
    let lab = Lab::alone();
    let fails_with = |words: &[&str]| assert_says(&failures(&lab, "--no-trial", &["accounting"]), words);
    let level = "sacctmgr -i modify user k8sadmin set AdminLevel";
    let secret = format!("secret -n {NAME} {NAME}-ssh-accounting");
    let own_key = |source: &str| format!("kubectl create {} {source}", secret.replace("secret", "secret generic"));
    let sacctmgr = "/usr/bin/sacctmgr";
    for (command, mend, words) in [
        (
            format!("{level}=None"),
            format!("{level}=Administrator"),
            ["k8sadmin may not change", "set AdminLevel=Operator"],
        ),
        (
            format!("mv {sacctmgr} {sacctmgr}.away"),
            format!("mv {sacctmgr}.away {sacctmgr}"),
            ["finds no sacctmgr", "--slurm-bin-dir"],
        ),
        (
            own_key("--from-literal id_rsa=nonsense"),
            format!("kubectl delete {secret}"),
            ["cannot use the Secret", "no passphrase"],
        ),
    ] {
        let mend = breaking(&lab, "head", &command, &mend);
        fails_with(&words);
        mend();
    }

    lab.stop("slurmdbd");
    fails_with(&["Connection refused", "start slurmdbd"]);
    lab.start("slurmdbd");

    let role = format!("clusterrole {NAME}");
    let narrow = r#"jq '.rules |= map(select(.resources != ["accounts/status", "users/status"]))' /tmp/role"#;
    let mend = breaking(
        &lab,
        "head",
        &format!(
            "kubectl get {role} -o json | jq 'del(.metadata.resourceVersion)' >/tmp/role && {narrow} | kubectl replace -f -"
        ),
        "kubectl replace -f /tmp/role",
    );
    fails_with(&["may not patch accounts/status", "Apply"]);
    mend();
    failures(&lab, "--no-trial", &[]);

    // A user that the host does not have.
    lab.configure(&["SLURM_INJECTOR_ACCOUNTING_SSH_USER=clerk"]);
    let public_key = run("cut -d ' ' -f 1,2 /lab/id_rsa.pub");
    fails_with(&["refuses the key for user clerk", &format!("\n{public_key}\n")]);
}

#[test]
fn a_webhook_that_is_not_ready_is_still_explained() {
    let lab = Lab::alone();
    lab.afterwards(webhook::settle);
    let secret = format!("/api/v1/namespaces/{NAME}/secrets/{NAME}-ssh-id-rsa");
    let wrong_key = run("sed -n 's/^login2,[^ ]*/login.lab.example/p' /lab/known_hosts");
    let mend = secret.clone();
    lab.afterwards(move || assert!(request("PATCH", &mend, &json!({ "data": { "known_hosts": null } })).is_ok()));
    assert!(request("PATCH", &secret, &json!({ "stringData": { "known_hosts": wrong_key } })).is_ok());
    let binding = format!("validatingadmissionpolicybinding {NAME}-freeze");
    let remove = format!("kubectl get {binding} --output json >/tmp/binding && kubectl delete {binding}");
    let _mend = breaking(
        &lab,
        "head",
        &remove,
        "jq 'del(.metadata.resourceVersion)' /tmp/binding | kubectl create -f -",
    );

    let deployment = || get(&format!("/apis/apps/v1/namespaces/{NAME}/deployments/{NAME}"))["status"].clone();
    until("no replica is ready", deployment, |status| {
        status.is_object() && status["readyReplicas"].is_null()
    });
    let told = failures(&lab, "", &["webhook", "admission", "host-key"]);
    let fingerprint = run("ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub | cut -d ' ' -f 2");
    let changed = format!("login.lab.example shows {fingerprint}");
    assert_says(
        &told,
        &[
            "0 of 2 replicas ready",
            "ssh: the host key",
            &changed,
            "freeze is not in force",
        ],
    );
    let refusal = || try_slurm(&lab, "nodes").err().unwrap_or_default();
    until("nodes points to doctor", refusal, |why| {
        why.contains("kubectl slurm doctor")
    });

    let elsewhere = try_slurm(&lab, "doctor --injector-namespace default").unwrap_err();
    assert_says(
        &elsewhere,
        &["FAIL  webhook        namespace default has no pod", "SKIP  ssh"],
    );
}
