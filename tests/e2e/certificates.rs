//! Login hosts on which a pod's certificate would be more than its one command.

use slurm_injector_tests::*;

use crate::support::*;

const CONFIG: &str = "/etc/ssh/sshd_config";

/// Gives the second login host's sshd these lines in place of any earlier ones.
fn configure_second_host(lines: &str) {
    with_input(
        "login2",
        &format!("sed -i '/^# site/,$d' {CONFIG} && cat >>{CONFIG}"),
        &format!("# site\n{lines}\n"),
    )
    .unwrap();
    restart(&["login2-sshd"]);
}

/// `doctor`'s line on certificates, with its fix.
fn certificate_check() -> String {
    run("kubectl slurm doctor --no-trial | sed -n '/^[A-Za-z]* *certificate /,/slurm-path/p' | sed '$d'")
}

#[test]
fn no_certificate_is_issued_while_any_login_host_would_make_it_a_shell() {
    let lab = Lab::alone();
    let running = lab.create(&stubborn("running").gpus(4).on("node1"));
    running.await_start();
    lab.afterwards(|| configure_second_host(""));
    let wrapper = r#"ForceCommand sh -c "$SSH_ORIGINAL_COMMAND""#;
    configure_second_host(wrapper);
    use_both_login_hosts(&lab);

    // The first host is sound, and shares its authorized_keys with the second.
    let bound = lab.create(&pod("bound").on("node2"));
    let gated = lab.create(&pod("gated").by_slurm());
    bound.await_log(
        "slurm-shim",
        "login2.lab.example runs whatever a certificate's holder asks for",
    );
    gated.await_annotation("reason", "ForceCommand");
    assert_eq!(lab.jobs().len(), 1);
    let told = certificate_check();
    assert!(
        told.starts_with("FAIL") && told.contains("`Match User k8s` block with `ForceCommand none`"),
        "{told}"
    );
    assert!(running.app_runs());
    assert_no_overlap(&lab, successor(&lab, &running, "--partition urgent"));

    // A host that is down keeps its last result, also for replicas that never saw it.
    lab.stop("login2-sshd");
    webhook::replace();
    lab.create(&pod("later").on("node2"))
        .await_log("slurm-shim", "ForceCommand");
    assert!(certificate_check().starts_with("FAIL"));

    for (lines, words) in [
        ("ForceCommand internal-sftp", "runs something else"),
        ("AcceptEnv *", "BASH_ENV"),
    ] {
        configure_second_host(lines);
        let told = certificate_check();
        assert!(told.starts_with("FAIL") && told.contains(words), "{told}");
    }
    assert!(lab.jobs().is_empty() && !bound.app_runs());

    // Each of the two ways out.
    configure_second_host(&format!("{wrapper}\nPubkeyAcceptedAlgorithms -*-cert-v01@openssh.com"));
    bound.await_start();
    gated.await_start();
    configure_second_host(&format!("{wrapper}\nMatch User k8s\nForceCommand none"));
    assert!(certificate_check().starts_with("ok"));
}
