//! Login hosts and Slurms that are not like the manual's.

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::*;

#[test]
fn an_sbatch_that_chatters_or_times_out_still_gives_one_job() {
    let lab = Lab::shared();
    let user = bring_own_user(
        &lab,
        r#"echo "plugin: job 7 of 99"; id=$(/usr/bin/sbatch --parsable "$@") || exit; echo "$id;alpha"; echo "sbatch: warning: 13" >&2
        case $* in *late*) echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"; exit 1 ;; esac"#,
    );
    for pod in [pod("chatty"), pod("late"), pod("late-gated").by_slurm()].map(|spec| lab.create(&spec)) {
        pod.await_start();
        assert_eq!(jobs_that_ran(&pod), [pod.job()]);
    }
    assert_eq!(lab.jobs().iter().filter(|job| job.user == user).count(), 3);
}

#[test]
fn a_shim_says_what_is_wrong_with_the_login_and_goes_on_once_it_is_mended() {
    let lab = Lab::shared();
    let user = bring_own_user(&lab, "echo 'sh: sbatch: not found' >&2; exit 127");
    run(&format!("cd /home/{user}; mv .ssh/authorized_keys keys"));
    let pod = lab.create(&pod("told").by_kubernetes());
    pod.await_log(
        "slurm-shim",
        &format!("refused the key for user {user}. Put the public key in that user's authorized_keys"),
    );
    run(&format!("cd /home/{user}; mv keys .ssh/authorized_keys"));
    pod.await_log("slurm-shim", "set --slurm-bin-dir");
    run(&format!("rm /home/{user}/bin/sbatch"));
    pod.await_start();
}

#[test]
fn a_home_directory_that_is_missing_does_not_matter() {
    let lab = Lab::shared();
    let user = bring_own_user(&lab, REAL_SBATCH);
    run(&format!(
        "install -D -m 644 /home/{user}/key.pub /etc/ssh/keys/{user}; rm -r /home/{user}"
    ));
    lab.create(&pod("homeless")).await_start();
}

#[test]
fn pods_run_on_while_the_login_host_cannot_look_their_user_up() {
    let lab = Lab::alone();
    let user = bring_own_user(&lab, REAL_SBATCH);
    let pod = lab.create(&pod("nameless"));
    pod.await_start();
    let rename = |from: &str, to: &str| {
        run(&format!(
            r#"users=$(sed 's/^{from}:/{to}:/' /etc/passwd); echo "$users" >/etc/passwd"#
        ));
    };
    rename(&user, "unknown");
    throughout(PAST_THE_LEASE, "the pod runs", || {
        pod.app_runs() && pod.annotation("stopped").is_empty()
    });
    rename("unknown", &user);
    assert_eq!(lab.job_field(pod.job(), "JobState"), "RUNNING");
}

#[test]
fn a_job_in_a_hidden_partition_is_tracked() {
    let lab = Lab::alone();
    run("scontrol create PartitionName=secret Nodes=ALL Hidden=YES");
    lab.afterwards(|| {
        drop(eventually("the partition is deleted", || {
            try_run("scontrol delete PartitionName=secret")
        }))
    });
    let spec = pod("hidden").key("partition", "secret");
    until("admission knows the new partition", || lab.dry_run(&spec), Reply::is_ok);
    let made = || request("POST", &lab.path("api/v1", "pods"), &spec.json);
    until("the other replica does too", made, Reply::is_ok);
    let pod = &lab.pods()[0];
    pod.await_start();
    assert_eq!(lab.job_field(pod.job(), "Partition"), "secret");
    run(&format!("scancel {}", pod.job()));
    pod.await_annotation("reason", "cancelled");
}

#[test]
#[ignore = "make test-long: it fills the processors"]
fn fifty_pods_get_through_an_sshd_that_takes_two_at_a_time() {
    let lab = Lab::alone();
    restore_afterwards(&lab, "/etc/ssh/sshd_config", || restart(&["sshd"]));
    // As in FIPS mode, too.
    run(
        "printf '%s\n' 'MaxStartups 2' 'MaxSessions 2' 'KexAlgorithms ecdh-sha2-nistp256' 'Ciphers aes256-ctr' \
         'PubkeyAcceptedAlgorithms -*ed25519*' >>/etc/ssh/sshd_config",
    );
    restart(&["sshd"]);
    webhook::replace();
    let pods: Vec<_> = (0..50)
        .map(|number| lab.create(&pod(&format!("crowd-{number}"))))
        .collect();
    // They start in no order, and together take minutes of a small machine.
    lab.kubectl("wait pods --all --for condition=Ready --timeout 10m");
    pods.iter().for_each(|pod| drop(pod.await_start()));
    assert_eq!(lab.jobs().len(), 50);
}

/// One restart of the webhook and of Slurm serves all that needs a setting.
#[test]
fn a_site_with_tcsh_banners_warnings_its_own_defaults_and_slurm_off_the_path_works_with_settings() {
    let lab = Lab::alone();
    let daemons = ["slurmctld", "node1-slurmd", "node2-slurmd"];
    restore_afterwards(&lab, "/etc/slurm/slurm.conf", move || restart(&daemons));
    run("sed -i 's/^GresTypes=gpu/&,fpga/; s/Gres=gpu:a100:4/&,fpga:2/' /etc/slurm/slurm.conf");
    restart(&daemons);
    lab.afterwards(|| {
        run("chsh --shell /bin/bash k8s; rm -r /home/k8s/.cshrc /opt/site");
        restart(&["sshd"]);
    });
    let site = r#"set -e; mkdir -p /opt/site/{base,slurm}; cp -s /usr/bin/* /opt/site/base
        for command in s{batch,queue,run,cancel,control,acctmgr}; do
            rm /opt/site/base/$command
            printf '#!/bin/sh\necho "%s: warning: ignoring an obsolete option" >&2\nexec /usr/bin/%s "$@"\n' \
                $command $command | install /dev/stdin /opt/site/slurm/$command
        done
        cat >/opt/site/slurm/nvidia-smi <<'END'
#!/bin/sh
for index in $(echo "$SLURM_STEP_GPUS" | tr , ' '); do echo "GPU 0: A100 (UUID: GPU-a$index)"; done
END
        chmod +x /opt/site/slurm/nvidia-smi
        cat >/home/k8s/.cshrc <<'END'
printf 'Welcome. 42 jobs ran today\nSubmitted batch job 7'
setenv PATH /opt/site/base
setenv SQUEUE_FORMAT %u; setenv SQUEUE_STATES CD; setenv SLURM_TIME_FORMAT relative
setenv SBATCH_PARTITION urgent; setenv SBATCH_GRES gpu:4; setenv SBATCH_WAIT 1
END
        chsh --shell /usr/bin/tcsh k8s"#;
    run(site);
    restart(&["sshd"]);
    until("the webhook explains exit 127", webhook::logs, |logs| {
        logs.contains("set --slurm-bin-dir")
    });
    lab.configure(&[
        "SLURM_INJECTOR_SLURM_BIN_DIR=/opt/site/slurm",
        "SLURM_INJECTOR_DEFAULT_MEMORY=300Mi",
        "SLURM_INJECTOR_DEFAULT_MODE=slurm",
        "SLURM_INJECTOR_ON_SUSPEND=keep",
        "SLURM_INJECTOR_GPU_RESOURCES=nvidia.com/gpu=gpu,example.com/fpga=fpga@FPGAS",
    ]);

    let gated = lab.create(&pod("gated").gpus(2).on("node1"));
    let bound = lab.create(&pod("bound").key("node-specification-mode", "auto"));
    let fileless =
        lab.create(&pod("fileless").container(json!({ "resources": { "limits": { "example.com/fpga": "1" } } })));
    assert_eq!(
        [gated.await_start(), gated.annotation("pinned"), bound.await_start()],
        ["GPU-a0,GPU-a1", "node1", "void"]
    );
    assert_eq!(
        ["Partition", "MinMemoryNode", "GRES"].map(|key| lab.job_field(bound.job(), key)),
        ["main", "300M", ""]
    );
    fileless.await_annotation("reason", "gres.conf must name their device files");

    let job = gated.job();
    run(&format!("scontrol suspend {job}"));
    gated.await_annotation("state", "SUSPENDED");
    throughout(PAST_THE_LEASE, "the app of a suspended job runs", || gated.app_runs());
    run(&format!("scontrol resume {job}"));
    gated.await_annotation("state", "RUNNING");
    assert_no_overlap(&lab, successor(&lab, &gated, "--partition urgent"));
    bound.delete();
    lab.await_no_jobs();
}

#[test]
fn a_keeper_that_sees_no_other_process_finds_the_pod_in_the_cgroup_tree() {
    let lab = Lab::shared();
    let pod = lab.create(&pod("sought"));
    pod.await_start();
    let look = format!(
        "PODS={}; . common/src/slurm/scripts/processes.sh; pods_are_here",
        pod.uid
    );
    let (node, blinkered) = (
        pod.node(),
        format!("unshare --pid --fork --mount-proc runuser -u k8s -- dash -c '{look}'"),
    );
    // cgroup v1 hides such processes from `cgroup.procs`, but still counts them.
    on(&node, &blinkered);
    pod.delete();
    until(
        "the pod is no longer found",
        || try_on(&node, &blinkered).is_ok(),
        |found| !found,
    );
}
