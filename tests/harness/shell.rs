//! Commands on the lab's hosts.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::state_dir;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn call(arguments: &[&str], input: &str) -> Result<String, String> {
    let mut command = Command::new(repository().join("tests/lab/lab"));
    command
        .args(arguments)
        .current_dir(repository())
        .env("LAB", state_dir());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output().unwrap()
    });
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned());
    if output.status.success() {
        Ok(stdout)
    } else {
        Err(format!("{stdout}\n{stderr}").trim().to_owned())
    }
}

/// `tests/lab/lab ARGUMENT...`
#[track_caller]
pub fn lab(arguments: &[&str]) -> String {
    call(arguments, "").unwrap()
}

/// Starts those that do not run.
pub fn start(services: &[&str]) {
    lab(&[&["start"], services].concat());
    // They would otherwise back off for minutes after the API server's outage.
    if services.contains(&"apiserver") {
        restart(&["controllers", "scheduler"]);
    }
}

pub fn restart(services: &[&str]) {
    lab(&[&["stop"], services].concat());
    start(services);
}

pub fn try_lab(arguments: &[&str]) -> Result<String, String> {
    call(arguments, "")
}

/// Runs bash as root. Gives its stdout, or on failure all that it printed.
pub fn with_input(host: &str, script: &str, input: &str) -> Result<String, String> {
    call(&["on", host, "bash", "-c", script], input)
}

pub fn try_on(host: &str, script: &str) -> Result<String, String> {
    with_input(host, script, "")
}

#[track_caller]
pub fn on(host: &str, script: &str) -> String {
    match try_on(host, script) {
        Ok(output) => output,
        Err(output) => panic!("`{script}` failed on {host}: {output}"),
    }
}

pub fn try_run(script: &str) -> Result<String, String> {
    try_on("head", script)
}

/// On the login host, in the repository.
#[track_caller]
pub fn run(script: &str) -> String {
    on("head", script)
}

/// A line of `/proc/PID/status` for each process on the nodes whose command matches.
pub fn memory_kib(command: &str, field: &str) -> Vec<u64> {
    let script = format!("for pid in $(pgrep -f '{command}'); do grep -s ^{field}: /proc/$pid/status; done; true");
    let lines = ["node1", "node2"].map(|node| on(node, &script)).join("\n");
    lines.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}
