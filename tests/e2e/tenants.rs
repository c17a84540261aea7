//! Promise 6: a tenant gains no shell, no site key, and no say over a grant or another pod's job.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

fn token(lab: &Lab, pod: &str, audience: &str) -> String {
    lab.kubectl(&format!(
        "create token default --audience {audience} --bound-object-kind Pod --bound-object-name {pod}"
    ))
}

/// Calls one replica as a shim would. Gives the status, or 0 for a dropped connection, and the body.
fn call(token: &str, path: &str, body: &Value) -> (u16, String) {
    let (address, body) = (
        webhook::pods()[0]["status"]["podIP"].as_str().unwrap().to_owned(),
        body.to_string(),
    );
    let request = format!(
        "POST {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let answer = with_input(
        "head",
        &format!("openssl s_client -quiet -connect {address}:8444 2>/dev/null"),
        &request,
    );
    let answer = answer.unwrap_or_else(|answer| answer);
    let status = answer
        .split(' ')
        .nth(1)
        .and_then(|status| status.parse().ok())
        .unwrap_or(0);
    (status, answer.split_once("\r\n\r\n").unwrap_or_default().1.to_owned())
}

/// The same claims, signed by the lab's own key, with the times moved.
fn shifted(token: &str, seconds: i64) -> String {
    let script = format!(
        r#"IFS=. read -r head claims _; encode() {{ basenc --base64url -w0 | tr -d =; }}
        claims=$(basenc -d --base64url <<<"$claims====" 2>/dev/null | jq -cj '(.exp, .iat, .nbf) += {seconds}' | encode)
        echo "$head.$claims.$(printf %s "$head.$claims" | openssl dgst -sha256 -sign /lab/pki/key.pem | encode)""#
    );
    with_input("head", &script, &format!("{token}\n")).unwrap()
}

#[test]
fn a_pods_token_and_certificate_are_good_for_its_own_job_alone() {
    let lab = Lab::shared();
    let [mine, other] = ["mine", "other"].map(|name| lab.create(&pod(name)));
    lab.create(&pod("plain").unlabelled());
    let jobs = [&mine, &other].map(|pod| (pod.await_start(), pod.job()).1);
    let key = format!("/tmp/{}", lab.namespace);
    let ask =
        json!({ "publicKey": run(&format!("ssh-keygen -q -t ed25519 -N '' -f {key}; cat {key}.pub")), "pod": "other" });
    let own = token(&lab, "mine", NAME);
    let status = |token: &str| call(token, "/v1/credentials", &ask).0;
    assert_eq!([status(&shifted(&own, -1)), status(&shifted(&own, -7200))], [200, 401]);
    assert_eq!(
        [status(""), status("x"), status(&token(&lab, "mine", "elsewhere"))],
        [401; 3]
    );
    assert_eq!(
        [
            status(&lab.kubectl(&format!("create token default --audience {NAME}"))),
            status(&token(&lab, "plain", NAME))
        ],
        [401, 403]
    );

    for report in [json!({ "deferred": "later" }), json!({ "unseen": { "job": jobs[1] } })] {
        assert_eq!(call(&own, "/v1/report", &report).0, 409, "{report}");
    }

    let (_, answer) = call(&own, "/v1/credentials", &ask);
    assert!(!answer.contains("PRIVATE KEY"));
    let certificate = serde_json::from_str::<Value>(&answer).unwrap()["credentials"]["proof"]["certificate"].clone();
    with_input("head", &format!("cat >{key}-cert.pub"), certificate.as_str().unwrap()).unwrap();
    let ssh = |options: &str, command: &str, input: &str| {
        let line = format!(
            "ssh -i {key} -o IdentitiesOnly=yes -o BatchMode=yes {options} k8s@login.lab.example {command} 2>&1"
        );
        with_input("head", &line, input).unwrap_or_else(|output| output)
    };
    let typed = format!("id\nscancel {0}\nrelease {0}\nsubmit\n", jobs[1]);
    let output = ssh("", &format!("'id; scancel {}'", jobs[1]), &typed);
    assert!(
        output.contains(&mine.uid) && !output.contains("uid=") && !output.contains(&other.uid),
        "{output}"
    );
    assert!(ssh("-W 127.0.0.1:22", "", "").contains("administratively prohibited"));
    assert!(ssh("-o ExitOnForwardFailure=yes -R 45678:127.0.0.1:22", "", "").contains("forwarding failed"));
    assert!(ssh("-tt", "", "").contains("PTY allocation request failed"));
    assert!(try_run(&format!("sftp -i {key} -b - k8s@login.lab.example <<<ls")).is_err());
    assert!(run("cat /lab/log/sshd.log").contains(&format!("ID {}/mine", lab.namespace)));
    assert!(mine.app_runs() && other.app_runs());
    assert_eq!(
        lab.jobs()
            .iter()
            .filter(|job| job.state == "RUNNING" && jobs.contains(&job.id))
            .count(),
        lab.jobs().len()
    );

    let ending = json!({ "ending": { "job": jobs[1], "reason": "Preempted" } });
    assert!((200..300).contains(&call(&own, "/v1/report", &ending).0));
    mine.await_annotation("reason", &format!("job {} was preempted", jobs[0]));
    assert!(other.app_runs() && other.annotation("stopped").is_empty());
    let own = token(&lab, "other", NAME);

    // A flood: first of calls with a good token, then of bare connections. The limit is for each address, and other
    // tests' `kubectl slurm` comes from head's.
    let address = webhook::pods()[0]["status"]["podIP"].as_str().unwrap().to_owned();
    let one = format!(
        r"printf 'POST /v1/report HTTP/1.0\r\nAuthorization: Bearer {own}\r\n\r\n' | openssl s_client -quiet -connect {address}:8444"
    );
    let answers = on(
        "login2",
        &format!("for _ in $(seq 60); do {one} 2>/dev/null & done; wait"),
    );
    assert!(answers.contains(" 429 "), "{answers}");
    on(
        "login2",
        &format!("for _ in $(seq 1000); do exec 3<>/dev/tcp/{address}/8444; done"),
    );
    assert!(lab.dry_run(&pod("meanwhile")).is_ok());
    let metrics = webhook::metrics(webhook::pods()[0]["metadata"]["name"].as_str().unwrap());
    assert!(
        metrics
            .lines()
            .any(|line| line.contains(r#"status="dropped""#) && !line.ends_with(" 0")),
        "{metrics}"
    );
}

#[test]
fn no_one_but_the_webhook_edits_a_request_or_a_grant() {
    let lab = Lab::shared();
    let forged = pod("forged")
        .key("granted", "all")
        .key("env.SLURM_JOB_ID", "1")
        .key("jobid", "1");
    assert!(
        !lab.dry_run(&forged)
            .text
            .contains(r#""k8s-slurm-injector/granted":"all""#)
    );
    let held = lab.create(&pod("held"));
    let gated = lab.create(&pod("gated").by_slurm().on("nowhere"));
    let plain = lab.create(&pod("plain").unlabelled());
    held.await_start();
    let ours =
        |kind: &str, name: &str, value: Value| json!({ "metadata": { kind: { format!("{NAME}/{name}"): value } } });
    for (path, patch) in [
        (held.path.clone(), ours("annotations", "gpus.0-0", "0,1,2,3".into())),
        (
            format!("{}/status", held.path),
            ours("annotations", "env.SLURM_JOB_ID", "1".into()),
        ),
        (held.path.clone(), ours("annotations", "jobid", Value::Null)),
        (held.path.clone(), ours("labels", "status", Value::Null)),
        (held.path.clone(), ours("labels", "ngpus", "4".into())),
        (plain.path.clone(), ours("labels", "status", "injected".into())),
        (gated.path.clone(), json!({ "spec": { "schedulingGates": null } })),
    ] {
        assert!(
            request("PATCH", &path, &patch)
                .refusal()
                .contains("k8s-slurm-injector-freeze"),
            "{patch}"
        );
    }
    assert!(
        lab.try_kubectl("set image pod/held slurm-wait=lab.local/busybox:1")
            .unwrap_err()
            .contains("cannot change")
    );
    let binding = json!({ "metadata": { "name": "gated", "annotations": { "k8s-slurm-injector/granted": "x" } }, "target": { "name": "node1" } });
    assert!(
        request("POST", &format!("{}/binding", gated.path), &binding)
            .refusal()
            .contains("Binding cannot carry")
    );
    lab.kubectl("label pod held team=a");
}

#[test]
fn a_namespace_that_brings_its_own_key_runs_as_its_own_user() {
    let lab = Lab::one_node();
    let user = bring_own_user(&lab, REAL_SBATCH);
    let pods = [pod("auto"), pod("gated").by_slurm()].map(|spec| lab.create(&spec.gpus(2).on(lab.node)));
    let mut gpus = pods.each_ref().map(Pod::await_start);
    gpus.sort();
    assert_eq!(gpus, ["0,1", "2,3"]);
    let queued = lab.create(&pod("queued").by_slurm().gpus(1).on(lab.node));
    let job = queued.job();
    assert_eq!(lab.jobs().iter().map(|job| &job.user).collect::<Vec<_>>(), [&user; 3]);
    run(&format!("scancel {}", pods[0].job()));
    pods[0].await_phase("Failed");

    // The Secret goes first, as when the namespace is deleted.
    lab.kubectl(&format!("delete secret {NAME}-ssh"));
    queued.delete();
    until(
        "the queued pod's job is gone",
        || lab.jobs(),
        |jobs| jobs.iter().all(|other| other.id != job),
    );
}

#[test]
fn at_a_site_that_takes_no_certificates_pods_wait_for_their_namespaces_own_key() {
    let lab = Lab::alone();
    lab.configure(&["SLURM_INJECTOR_SSH_CERTIFICATES=false"]);
    let pods = [pod("bound").on("node2"), pod("gated").by_slurm()].map(|spec| lab.create(&spec));
    pods.iter()
        .for_each(|pod| drop(pod.await_annotation("reason", "needs its own Secret")));
    pods[0].await_log("slurm-shim", "needs its own Secret");
    assert_eq!(lab.jobs(), []);
    let user = bring_own_user(&lab, REAL_SBATCH);
    pods.iter().for_each(|pod| drop(pod.await_start()));
    assert_eq!(lab.jobs().iter().map(|job| &job.user).collect::<Vec<_>>(), [&user; 2]);
}
