//! A command and all that it starts, as one process group.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

/// What a shell reports for a command that SIGTERM ended.
pub const TERMINATED: i32 = 143;
/// Names a file that gets a copy of the command's output.
const LOG_VARIABLE: &str = "MINICLUSTER_LOG";

pub struct Group {
    id: Pid,
    exit: watch::Receiver<Option<i32>>,
    copiers: JoinSet<()>,
    pub since: Instant,
}

impl Group {
    /// Runs the user's command, with our own stdout and stderr.
    pub fn start(program: &str, arguments: &[String]) -> anyhow::Result<Self> {
        let mut command = Command::new(program);
        command.args(arguments).env_remove(LOG_VARIABLE);
        let log = std::env::var(LOG_VARIABLE).ok().map(|path| {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
            File::options()
                .create(true)
                .append(true)
                .open(&path)
                .with_context(|| format!("cannot write to {path}"))
        });
        let log = log.transpose()?;
        let mut child = Self::spawn(&mut command).with_context(|| format!("cannot run {program}"))?;
        let mut copiers = JoinSet::new();
        if let (Some(log), Some(stdout), Some(stderr)) = (log, child.stdout.take(), child.stderr.take()) {
            let same_log = log.try_clone()?;
            copiers.spawn_blocking(move || tee(stdout, io::stdout(), log));
            copiers.spawn_blocking(move || tee(stderr, io::stderr(), same_log));
        }
        Ok(Self {
            copiers,
            ..Self::watch(child)
        })
    }

    pub fn spawn(command: &mut Command) -> io::Result<Child> {
        command.process_group(0).spawn()
    }

    /// Takes over a child from [`Self::spawn`].
    pub fn watch(mut child: Child) -> Self {
        let id = Pid::from_raw(child.id().cast_signed());
        let (report, exit) = watch::channel(None);
        spawn_blocking(move || {
            let code = child
                .wait()
                .ok()
                .and_then(|status| status.code().or(status.signal().map(|n| 128 + n)));
            report.send_replace(Some(code.unwrap_or(1)));
        });
        Self {
            id,
            exit,
            copiers: JoinSet::new(),
            since: Instant::now(),
        }
    }

    /// The exit code of the first process. Dropping the future loses nothing.
    pub async fn wait(&mut self) -> i32 {
        let code = self.exit.wait_for(Option::is_some).await.ok().and_then(|code| *code);
        // A daemon that the command left behind may hold the pipes for ever.
        timeout(Duration::from_secs(1), async {
            while self.copiers.join_next().await.is_some() {}
        })
        .await
        .ok();
        code.unwrap_or(1)
    }

    /// Sends SIGTERM and waits for the whole group: a shell dies of it at once, while its child may be saving state.
    pub async fn stop(&mut self) {
        killpg(self.id, Signal::SIGTERM).ok();
        while killpg(self.id, None).is_ok() {
            sleep(Duration::from_millis(50)).await;
        }
        self.wait().await;
    }
}

/// A log that cannot be written must not stop the command, so only the end of the input ends this.
fn tee(mut input: impl Read, mut output: impl Write, mut log: File) {
    let mut buffer = [0; 8192];
    while let Ok(length @ 1..) = input.read(&mut buffer) {
        output.write_all(&buffer[..length]).and_then(|()| output.flush()).ok();
        log.write_all(&buffer[..length]).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_exit_and_a_signal_give_the_codes_that_a_shell_would() {
        for (script, code) in [("exit 7", 7), ("kill -KILL $$", 137)] {
            assert_eq!(
                Group::start("sh", &["-c".into(), script.into()]).unwrap().wait().await,
                code
            );
        }
    }
}
