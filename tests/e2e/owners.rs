//! Under a rule's `runAs`, a pod's job is its user's.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

const RULES: &str = "/apis/k8s-slurm-injector.io/v1alpha1/podrules";
const HUB: &str = "system:serviceaccount:hub:hub";

/// A new user of both systems, in a namespace under `runAs`.
struct Owner<'a> {
    lab: &'a Lab,
    login: String,
    name: String,
}

impl<'a> Owner<'a> {
    fn new(lab: &'a Lab, enforce: Value) -> Self {
        let login = lab.namespace.replace('-', "");
        let owner = Self {
            lab,
            name: format!("{login}@example.edu"),
            login,
        };
        add_user(&owner.login);
        let_edit(lab, &[&owner.name]);
        let spec = json!({
            "match": { "namespaces": [lab.namespace], "userLabel": { "key": "hub.jupyter.org/username", "creators": [HUB] } },
            "slurm": { "runAs": { "stripSuffix": "@example.edu" }, "enforce": enforce },
        });
        lab.apply(&json!({
            "apiVersion": "k8s-slurm-injector.io/v1alpha1", "kind": "PodRule", "metadata": { "name": lab.namespace }, "spec": spec,
        }));
        let path = format!("{RULES}/{}", lab.namespace);
        lab.afterwards(move || drop(request("DELETE", &path, &Value::Null)));
        // A request goes to either replica.
        let is_refused = |_| lab.dry_run(&pod("probe")).text.contains("slurm.runAs does not map");
        until("the rule holds", || (0..12).all(is_refused), |holds| *holds);
        owner
    }

    fn try_run(&self, command: &str) -> Result<String, String> {
        try_run(&format!("cd /tmp; runuser -u {} -- {command}", self.login))
    }

    fn enroll(&self) {
        let line = run(&format!("kubectl slurm enroll {} --as {}", self.login, self.name));
        assert!(
            line.starts_with("cert-authority,restrict ecdsa-") && !line.contains('\n'),
            "{line}"
        );
        self.write(".ssh/authorized_keys", &line);
    }

    fn write(&self, file: &str, text: &str) {
        let install = format!("install -o {0} /dev/stdin /home/{0}/{file}", self.login);
        with_input("head", &install, &format!("{text}\n")).unwrap();
    }

    fn create(&self, spec: &PodSpec) -> Pod {
        create_as(self.lab, &self.name, spec)
    }

    fn failed_logins(&self) -> usize {
        sshd_log()
            .matches(&format!("Failed publickey for {} ", self.login))
            .count()
    }
}

fn sshd_log() -> String {
    std::fs::read_to_string(state_dir().join("log/sshd.log")).unwrap()
}

fn create_as(lab: &Lab, user: &str, spec: &PodSpec) -> Pod {
    let reply = request_as(&[user], "POST", &lab.path("api/v1", "pods"), &spec.json);
    assert!(reply.is_ok(), "{reply:?}");
    lab.handle(&reply.json())
}

#[test]
fn a_users_pods_start_once_the_user_has_enrolled_and_wait_on_the_users_own_limit() {
    let lab = Lab::shared();
    let owner = Owner::new(&lab, Value::Null);
    let login = &owner.login;
    run(&format!("sacctmgr -i modify user {login} set MaxJobs=1"));
    let mut pods = ["node1", "node2"].map(|node| owner.create(&pod(node).on(node)));
    for pod in &pods {
        pod.await_log("slurm-shim", &format!("`kubectl slurm enroll {login}`"));
    }
    assert!(run(&format!("kubectl slurm -n {} why node1", lab.namespace)).contains("has not enrolled"));
    assert!((1..=3).contains(&owner.failed_logins()) && lab.jobs().is_empty());

    owner.enroll();
    // Slurm starts whichever job has its node first.
    let granted = || pods.iter().position(|pod| !pod.annotation("granted").is_empty());
    let running = until("one has its grant", granted, Option::is_some).unwrap();
    pods.swap(0, running);
    pods[0].await_start();
    pods[1].await_annotation("reason", "AssocMaxJobsLimit");
    assert_eq!(
        owner.try_run("squeue --me --noheader --format %u").unwrap(),
        format!("{login}\n{login}")
    );
    let first = pods[0].job();
    pods[0].delete();
    pods[1].await_start();
    assert!(accounted(first, "User,State").starts_with(&format!("{login}|CANCELLED")));
    let history = run(&format!(
        "kubectl slurm -n {} history -o wide --as {}",
        lab.namespace, owner.name
    ));
    assert!(history.contains(login), "{history}");
}

#[test]
fn no_pod_runs_as_a_privileged_or_unknown_user_and_none_falls_back_to_the_site() {
    let lab = Lab::shared();
    Owner::new(&lab, Value::Null);
    for (user, words) in [
        ("root@example.edu", "a system account"),
        ("k8s@example.edu", "the site's"),
        ("bob", "does not map"),
    ] {
        let_edit(&lab, &[user]);
        let refusal = request_as(&[user], "POST", &lab.path("api/v1", "pods"), &pod("p").json).refusal();
        assert!(refusal.contains(words), "{refusal}");
    }
    let operator = format!("{}op", lab.namespace.replace('-', ""));
    run(&format!(
        "flock /run/useradd.lock useradd {operator}; sacctmgr -i add user {operator} Account=lab AdminLevel=Operator"
    ));
    eventually("slurmctld knows the operator", || {
        try_run(&format!("scontrol show assoc_mgr users={operator} | grep =Operator"))
    });
    for (login, words) in [
        ("daemon", "a system account"),
        ("nobody", "a system account"),
        ("nosuch", "is unknown"),
        (&operator, "a Slurm operator"),
    ] {
        let user = format!("{login}@example.edu");
        let_edit(&lab, &[&user]);
        let pod = create_as(&lab, &user, &pod(login));
        pod.await_annotation("stopped", "Refused");
        assert!(pod.annotation("reason").contains(words), "{}", pod.annotation("reason"));
        assert!(pod.annotation("jobid").is_empty() && !sshd_log().contains(&format!(" {login} from ")));
    }
}

#[test]
fn an_owner_has_no_say_over_the_grant_and_gpus_keep_their_uuids() {
    let lab = Lab::alone();
    lab.afterwards(|| drop(run("rm /usr/local/bin/nvidia-smi")));
    let driver =
        r#"for index in $(echo "$SLURM_STEP_GPUS" | tr , ' '); do echo "GPU 0: A100 (UUID: GPU-a$index)"; done"#;
    with_input(
        "head",
        "install /dev/stdin /usr/local/bin/nvidia-smi",
        &format!("#!/bin/sh\n{driver}\n"),
    )
    .unwrap();
    let owner = Owner::new(&lab, json!({ "partition": "main", "account": "lab", "time": "30m" }));
    owner.enroll();
    let batch = lab.occupy("node2", 2);
    for program in ["scontrol", "nvidia-smi"] {
        owner.write(
            &format!("bin/{program}"),
            "#!/bin/sh\necho 'GPU 0: A100 (UUID: GPU-a0)'",
        );
    }
    assert_eq!(owner.create(&pod("honest").gpus(1).on("node2")).await_start(), "GPU-a2");

    let moved = owner.create(&pod("moved").gpus(3).on("node2"));
    owner
        .try_run(&format!("scontrol update job {} Partition=urgent", moved.job()))
        .unwrap();
    run(&format!("scancel {batch}"));
    owner.write(
        "bin/sbatch",
        "#!/bin/bash\nexec /usr/bin/sbatch \"${@/#--time=*/--time=600}\"",
    );
    let longer = owner.create(&pod("longer").on("node1"));
    for (pod, words) in [(moved, "its partition is urgent"), (longer, "its time is 10:00:00")] {
        pod.await_annotation("reason", words);
        assert!(accounted(pod.job(), "State").starts_with("CANCELLED") && pod.log("main").is_empty());
    }
}

#[test]
fn a_users_claim_and_shard_are_the_granted_ones() {
    let lab = Lab::alone();
    lab.shard_gpus();
    let owner = Owner::new(&lab, Value::Null);
    owner.enroll();
    lab.occupy("node1", 2);
    let sharer = owner.create(&pod("sharer").app(App::Listing).key("gres", "shard:2").on("node1"));
    let shared = sharer.await_start();
    assert!(["/dev/nvidia2", "/dev/nvidia3"].contains(&&*shared), "{shared}");
    if lab.offer_gpu_template() {
        let mut both = [
            owner.create(&pod("claimer").app(App::Listing).claiming()).await_start(),
            shared,
        ];
        both.sort();
        assert_eq!(both, ["/dev/nvidia2", "/dev/nvidia3"]);
    }
}

#[test]
fn gangs_workloads_and_notebooks_run_as_their_user_and_a_withdrawal_leaks_no_job() {
    let lab = Lab::both_nodes();
    let owner = Owner::new(&lab, Value::Null);
    owner.enroll();
    let gang = pod("gang")
        .key("gang", "g")
        .gpus(4)
        .job(json!({ "completionMode": "Indexed", "completions": 2 }));
    assert!(request_as(&[&owner.name], "POST", &lab.path("apis/batch/v1", "jobs"), &gang).is_ok());
    let mut running = lab.await_pods(2);
    lab.kubectl("create rolebinding hub --clusterrole edit --serviceaccount hub:hub");
    eventually("the role holds", || {
        lab.try_kubectl(&format!("auth can-i create pods --as {HUB}"))
    });
    let spawned = json!({ "metadata": {
        "labels": { "hub.jupyter.org/username": format!("{}-example-edu---0a1b2c3d", owner.login) },
        "annotations": { "hub.jupyter.org/username": owner.name },
    } });
    running.push(create_as(&lab, HUB, &pod("notebook").on("node1").merge(spawned)));
    running.iter().for_each(|pod| drop(pod.await_start()));
    let queued = owner.create(&pod("queued").by_slurm().gpus(1));
    queued.job();
    assert_eq!(
        Vec::from_iter(lab.jobs().into_iter().map(|job| job.user)),
        [&*owner.login; 3]
    );

    owner.write(".ssh/authorized_keys", "");
    owner.create(&pod("late")).await_annotation("reason", "has withdrawn");
    throughout(3, "the pods run on", || running.iter().all(Pod::app_runs));
    assert_eq!(lab.jobs().len(), 3);
    lab.kubectl("delete jobs,pods --all --wait=false");
    lab.await_no_jobs();
}

#[test]
fn a_new_leader_cancels_the_job_of_a_user_who_has_no_pod_left() {
    let lab = Lab::alone();
    let owner = Owner::new(&lab, Value::Null);
    owner.enroll();
    lab.occupy("node1", 4);
    let queued = owner.create(&pod("queued").by_slurm().gpus(1).on("node1"));
    let job = queued.job();
    lab.stop_webhook();
    queued.delete();
    queued.await_deleted();
    webhook::scale(2);
    lab.await_job(job, "CANCELLED");
}

#[test]
fn a_site_can_trust_the_authority_for_a_group_unless_it_forces_a_command_or_hides_jobs() {
    let lab = Lab::alone();
    let owner = Owner::new(&lab, Value::Null);
    restore_afterwards(&lab, "/etc/ssh/sshd_config", || restart(&["sshd"]));
    run(&format!(
        r#"kubectl slurm enroll {0} | cut -d ' ' -f 2- >/etc/ssh/k8s-users.pub
        printf '%s\n' 'Match Group {0}' 'TrustedUserCAKeys /etc/ssh/k8s-users.pub' 'ForceCommand eval "$SSH_ORIGINAL_COMMAND"' \
            >>/etc/ssh/sshd_config"#,
        owner.login
    ));
    restart(&["sshd"]);
    let first = owner.create(&pod("first").on("node2"));
    first.await_annotation("reason", "could be a shell");
    run("sed -i /^ForceCommand/d /etc/ssh/sshd_config");
    restart(&["sshd"]);
    first.await_start();
    first.delete();
    lab.await_no_jobs();

    restore_afterwards(&lab, "/etc/slurm/slurm.conf", || restart(&["slurmctld"]));
    run("echo PrivateData=jobs,users >>/etc/slurm/slurm.conf");
    restart(&["slurmctld"]);
    let hidden = owner.create(&pod("hidden"));
    hidden.await_annotation("reason", "PrivateData=jobs");
    lab.await_no_jobs();
}
