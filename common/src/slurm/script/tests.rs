//! The scripts under `sh`, with stand-ins for Slurm's commands.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::*;
use crate::slurm::Job;
use crate::slurm::keeper::{ENDING_FILE, SIGNAL_FILE};
use crate::slurm::reply::Answers;
use crate::slurm::sbatch::{Nodes, SubmitOutcome};

/// Whether a live process of that name is in the script's process group.
fn has(script: &Child, name: &str) -> bool {
    let search = ["--pgroup", &script.id().to_string(), "--runstates", "R,S,D", name];
    Command::new("pgrep").args(search).output().unwrap().status.success()
}

/// Beside the labs these tests have the lowest priority, and looking without a pause would use up the scripts' share.
fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(300), "timed out until {what}");
        std::thread::sleep(Duration::from_millis(30));
    }
}

/// Starts a script as Slurm does, and returns when it waits for this command. A tether finds its keeper by the job.
fn start(job: &str, script: &str, waits_for: &str) -> Child {
    let job = [
        ("SLURM_JOB_ID", format!("{job}{}", std::process::id())),
        ("SLURM_JOB_NUM_NODES", "1".into()),
    ];
    // A shell cannot trap a signal that its parent ignores, as under nohup.
    let mut shell = Command::new("env");
    shell
        .args(["--default-signal", "sh", "-c", script])
        .envs(job)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let script = shell.spawn().unwrap();
    wait_until("the script waits", || has(&script, waits_for));
    script
}

#[test]
fn on_sigterm_the_keeper_and_the_tether_leave_no_process_behind() {
    // Longer than the test, so that nothing ends by itself.
    let keeper = start("ended", &keeper(&site(300)).replace("SLEEP=10", "SLEEP=90"), "sleep");
    let mut tether = start("ended", &tether("90", "uid"), "timeout");
    let _heartbeats = tether.stdin.take();
    signal("TERM", &[&tether, &keeper]);
    for mut script in [keeper, tether] {
        assert!(script.wait().unwrap().success());
        wait_until("its processes are gone", || !has(&script, "."));
    }
}

/// To each script's own process alone.
fn signal(name: &str, scripts: &[&Child]) {
    let ids = scripts.iter().map(|script| script.id().to_string());
    assert!(
        Command::new("kill")
            .arg(format!("-{name}"))
            .args(ids)
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn the_tether_outlasts_a_steps_sigterm_and_a_cleaned_tmp_and_tells_of_the_keepers_end() {
    let mut keeper = start("told", &keeper(&site(300)).replace("SLEEP=10", "SLEEP=1"), "sleep");
    let mut tether = start("told", &tether("90", "uid"), "timeout");
    let (mut beats, lines) = (
        tether.stdin.take().unwrap(),
        BufReader::new(tether.stdout.take().unwrap()).lines(),
    );
    let mut lines = lines.map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "@ksi attached blind");

    let directory = format!("/tmp/k8s-slurm-injector.told{}.*", std::process::id());
    let shell = |line: String| Command::new("sh").args(["-c", &line]).status().unwrap().success();
    assert!(shell(format!("rm -r {directory}; kill -TERM -{}", tether.id())));
    assert_eq!(lines.next().unwrap(), "@ksi signalled");
    wait_until("the directory is back", || shell(format!("[ -s {directory}/pid ]")));
    writeln!(beats, "beat").unwrap();
    assert_eq!(lines.next().unwrap(), "@ksi beat");
    assert!(shell(format!("[ -e {directory}/pod.uid ]")));

    signal("TERM", &[&keeper, &tether]);
    assert!(keeper.wait().unwrap().success());
    assert_eq!(lines.last().unwrap(), "@ksi ended");
    assert!(tether.wait().unwrap().success());
}

/// Slurm begins `GraceTime` with both signals, in either order.
#[test]
fn a_sigcont_after_a_steps_sigterm_is_not_the_jobs_end() {
    let mut keeper = start("grace", &keeper(&site(300)), "sleep");
    let mut tether = start("grace", &tether("90", "uid"), "timeout");
    let (mut beats, told) = (
        tether.stdin.take().unwrap(),
        BufReader::new(tether.stdout.take().unwrap()),
    );
    let signals = "kill -TERM $0; n=0; while [ $((n += 1)) -lt 200000 ] && kill -CONT $0; do :; done";
    Command::new("sh")
        .args(["-c", signals, &tether.id().to_string()])
        .status()
        .unwrap();
    writeln!(beats, "beat").unwrap();
    let mut lines = told.lines().map(Result::unwrap).skip(1);
    assert_eq!(lines.find(|line| line != "@ksi signalled").unwrap(), "@ksi beat");

    signal("TERM", &[&keeper, &tether]);
    // First, as by slurmstepd. Until then the tether would find its process, and may have missed its directory.
    assert!(keeper.wait().unwrap().success());
    assert_eq!(lines.last().unwrap(), "@ksi ended");
    assert!(tether.wait().unwrap().success());
}

fn site(lease_seconds: u64) -> Site {
    Site {
        bin_dir: None,
        lease_seconds,
        linger: true,
    }
}

#[test]
fn the_reapers_signal_ends_a_nap() {
    let mut keeper = start("reaped", &keeper(&site(300)).replace("SLEEP=10", "SLEEP=900"), "sleep");
    Command::new("kill")
        .args(["-URG", &keeper.id().to_string()])
        .status()
        .unwrap();
    wait_until("the keeper has left", || !has(&keeper, "."));
    assert_eq!(
        keeper.wait().unwrap().code(),
        Some(143),
        "with no outcome and no scancel, it claims no success"
    );
}

#[test]
fn the_keeper_exits_with_the_code_that_the_tether_brings_and_takes_no_other_text() {
    let mut keeper = start("failed", &keeper(&site(300)).replace("SLEEP=10", "SLEEP=900"), "sleep");
    let mut tether = start("failed", &tether("90", "uid"), "timeout");
    let mut input = tether.stdin.take().unwrap();
    write!(input, "@ksi outcome 1 $(id) Exited\n@ksi outcome 1 7 Exited\n").unwrap();
    assert_eq!(keeper.wait().unwrap().code(), Some(7));
    drop(input);
    let output = String::from_utf8(tether.wait_with_output().unwrap().stdout).unwrap();
    assert!(
        output.ends_with("@ksi exit 1 outcome\n@ksi exit 0 outcome\n"),
        "{output}"
    );
}

#[test]
fn a_gangs_record_has_its_first_failure_and_is_a_success_only_if_every_node_had_one() {
    let record = |outcomes: &[&str]| {
        let directory = tempfile::tempdir().unwrap();
        let files = outcomes.iter().map(|text| ("outcome", *text));
        for (pod, (kind, text)) in files
            .chain([("usage", "1250000 1048577"), ("usage", "50000 9")])
            .enumerate()
        {
            std::fs::write(directory.path().join(format!("{kind}.{pod}")), format!("{text}\n")).unwrap();
        }
        let script = format!("{ACCOUNTING}\nread_outcomes .; make_comment .; echo \"$code $comment\"");
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &script])
            .envs([("COMMENT", "ml/g"), ("SLURM_JOB_NUM_NODES", "2")]);
        let output = String::from_utf8(shell.current_dir(&directory).output().unwrap().stdout).unwrap();
        output.trim_end().replace(" ml/g cpu=1.3s mem=2M", "")
    };
    assert_eq!(record(&["9 0 Exited", "8 0 Exited"]), "0");
    assert_eq!(record(&["9 0 Exited"]), "");
    assert_eq!(
        record(&["7 0 Exited", "9 1 Exited", "8 137 OOMKilled"]),
        "137 exit=137 OOMKilled (out of memory)"
    );
}

#[test]
fn a_keeper_records_the_apps_signals_and_outlives_them() {
    let mut keeper = start("warned", &keeper(&site(300)).replace("SLEEP=10", "SLEEP=90"), "sleep");
    let directory = std::path::PathBuf::from(format!("/proc/{}/cwd", keeper.id()));
    for name in recorded_signals() {
        signal(name, &[&keeper]);
        wait_until(name, || directory.join(format!("{SIGNAL_FILE}{name}")).exists());
    }
    std::fs::remove_dir_all(directory.read_link().unwrap()).unwrap();
    signal("USR1", &[&keeper]);
    wait_until("it is in a new directory", || directory.join("signal.USR1").exists());
    signal("TERM", &[&keeper]);
    assert!(keeper.wait().unwrap().success());
}

#[test]
fn a_keeper_that_sees_no_pod_stays_while_the_agent_locks_its_directory() {
    let mut keeper = start("locked", &keeper(&site(300)), "sleep");
    let directory = std::path::PathBuf::from(format!("/proc/{}/cwd", keeper.id()));
    let lock = std::fs::File::open(&directory).unwrap();
    lock.lock_shared().unwrap();
    signal("TERM", &[&keeper]);
    wait_until("it waits again", || {
        directory.join(ENDING_FILE).exists() && has(&keeper, "sleep")
    });
    drop(lock);
    assert!(keeper.wait().unwrap().success());
}

#[test]
fn naps_add_up_to_the_lease() {
    assert_eq!(pauses("pauses", "", &keeper(&site(300))), "10\n".repeat(30));
}

#[test]
fn the_first_lease_lasts_until_the_first_heartbeat() {
    let keeper = keeper_with_first_lease(&site(10), 80);
    assert_eq!(pauses("unheard", "", &keeper), "1\n".repeat(80));
    assert_eq!(
        pauses("heard", r#"[ "$silence" -gt -70 ] || true >"$state_dir/beat""#, &keeper),
        "1\n".repeat(11)
    );
}

/// The length of each pause of a keeper, in which `meanwhile` runs.
fn pauses(job: &str, meanwhile: &str, keeper: &str) -> String {
    let script = format!("sleep() {{ echo \"$1\"\n{meanwhile}\n}}\n{keeper}");
    let job = [("SLURM_JOB_ID", job), ("SLURM_JOB_NUM_NODES", "1")];
    String::from_utf8(
        Command::new("sh")
            .args(["-c", &script])
            .envs(job)
            .output()
            .unwrap()
            .stdout,
    )
    .unwrap()
}

/// Runs a script after the shell functions that stand in for Slurm.
fn run(slurm: &str, script: &Script, input: &str) -> std::process::Output {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{slurm}\n{}", script.0)]).process_group(0);
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    shell.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    shell.wait_with_output().unwrap()
}

fn list(squeue: &str) -> Result<Vec<u32>, String> {
    let output = run(
        &format!("squeue() {{ {squeue}; }}"),
        &Script::new(&site(300)).list_jobs("k8s"),
        "",
    );
    let answers = Answers::parse(&String::from_utf8(output.stdout).unwrap());
    Ok(Job::parse_list(answers.get("jobs k8s")?)
        .iter()
        .map(|job| job.id)
        .collect())
}

/// Sets `$end` to what follows the id in a row.
const ROW: &str = r#"end=${SQUEUE_FORMAT2#JobID:}; end="${end%%,*}RUNNING|k8s|1|2|N/A|node1|*/a.k8s-i.uid|None|""#;

#[test]
fn a_warning_of_squeues_hides_no_job() {
    let chatter = r#"echo "squeue: warning" >&2; printf 7; echo "squeue: error" >&2; echo "$end""#;
    assert_eq!(list(&format!("{ROW}; {chatter}")), Ok(vec![7]));
}

#[test]
fn a_failed_squeue_gives_its_own_words_and_no_list() {
    let fails = r#"echo "7$end"; echo "Unable to contact slurm controller" >&2; return 1"#;
    assert_eq!(
        list(&format!("{ROW}; {fails}")),
        Err("Unable to contact slurm controller".into())
    );
}

#[test]
fn a_user_who_cannot_be_looked_up_has_no_empty_list() {
    assert_eq!(
        list("echo 'squeue: error: Invalid user: k8s' >&2"),
        Err("squeue: error: Invalid user: k8s".into())
    );
    assert_eq!(list("true"), Ok(vec![]));
}

#[test]
fn the_leader_hears_each_jobs_outcome_and_a_shim_only_sbatchs() {
    use SubmitOutcome::*;
    let jobs = ["a", "b", "c", "d"].map(|label| Submission {
        name: JobName::new(label, "i", "uid"),
        pods: vec![],
        comment: String::new(),
        request: Default::default(),
        nodes: Nodes::AnyBut(vec![]),
    });
    let up =
        format!(r#"squeue() {{ {ROW}; echo "7$end"; }}; sbatch() {{ case $* in *=c.k8s*) echo busy; false; esac; }}"#);
    let down = "squeue() { echo down >&2; false; }";
    let answers = |slurm, script, input| Answers::parse(&String::from_utf8(run(slurm, script, input).stdout).unwrap());
    let script = Script::new(&site(300)).submit_in_order(&site(300), 300, &jobs);
    let outcomes = |answers: Answers| jobs.each_ref().map(|job| SubmitOutcome::read(&answers, &job.name));
    assert_eq!(
        outcomes(answers(&*up, &script, "")),
        [AlreadyQueued, Submitted, Failed("busy".into()), NotTried]
    );
    assert_eq!(outcomes(answers(down, &script, ""))[3], QueueUnreadable("down".into()));

    let terms = SessionTerms {
        name: &jobs[0].name,
        pod_uid: "uid",
        node: "node1",
        submission: Some((&jobs[0], Epoch::MAX)),
        may_cancel: false,
    };
    let session = Script::session(&site(300), &terms);
    for slurm in [&up, down] {
        let tags = answers(slurm, &session, "submit\n").0.into_iter().map(|it| it.tag);
        assert_eq!(Vec::from_iter(tags), ["jobs"]);
    }
}

#[test]
fn a_gangs_keepers_have_started_only_when_each_has_said_so() {
    let started = |lines: &str| {
        let srun = format!("srun=$(mktemp -d)/srun; printf '#!/bin/sh\\nprintf \"{lines}\"' >$srun; chmod +x $srun");
        let script = format!(
            "set -- none; {}\n{srun}; PATH=${{srun%/*}}:$PATH; start_keepers; code=$?; rm -r ${{srun%/*}}; exit $code",
            keeper(&site(300))
        );
        Command::new("sh")
            .args(["-c", &script])
            .env("SLURM_JOB_NUM_NODES", "2")
            .output()
            .unwrap()
            .status
            .success()
    };
    assert_eq!(
        [r"prolog\nup\nprolog\nup\n", r"prolog\nup\n", ""].map(started),
        [true, false, false]
    );
}

#[test]
fn the_session_script_cancels_every_job_of_its_name_but_the_lowest() {
    let slurm = format!(
        r#"squeue() {{ {ROW}; printf '%s\n' "12$end" "9$end" 3 "4x0|RUNNING" "100$end"; }}
        exec 5>&1; scancel() {{ echo "cancel $2" >&5; }}"#
    );
    let name = JobName::new("a", "i", "uid");
    let terms = SessionTerms {
        name: &name,
        pod_uid: "uid",
        node: "node1",
        submission: None,
        may_cancel: true,
    };
    let output = String::from_utf8(run(&slurm, &Script::session(&site(300), &terms), "query\n").stdout).unwrap();
    assert_eq!(
        output
            .lines()
            .filter_map(|line| line.strip_prefix("cancel "))
            .collect::<Vec<_>>(),
        ["12", "100"]
    );
}

#[test]
fn a_gangs_relay_is_given_up_only_after_five_quick_failures_while_slurmctld_answers() {
    let attempts = |down: u32, long_runs: u32| {
        let script = format!(
            r#"set -- none; {}
            sleep() {{ :; }}; date() {{ echo "$clock"; }}; calls=0 clock=0
            scontrol() {{ [ $calls -le {down} ] && echo "primary is DOWN" || echo "primary is DOWN, backup is UP"; }}
            srun() {{ calls=$((calls + 1)); [ $calls -gt {long_runs} ] || clock=$((clock + 3600)); false; }}
            retry srun || echo $calls"#,
            keeper(&site(300))
        );
        String::from_utf8(Command::new("sh").args(["-c", &script]).output().unwrap().stdout).unwrap()
    };
    assert_eq!(
        [attempts(0, 0), attempts(20, 0), attempts(0, 20)],
        ["5\n", "25\n", "25\n"]
    );
}
