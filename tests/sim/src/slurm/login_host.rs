//! A fake sshd. It takes every key and every certificate that has not expired, and runs a certificate's own command in place of the one that is asked for.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use common::slurm::script::READ_FROM_STDIN;
use common::ssh::channel::{Channel, Exec, Output};
use common::ssh::{Connection, Endpoint, Error, Identity, Login, Transport};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::commands::Caller;
use super::{Session, Slurm};
use crate::{Safeguard, TICK, up_to};

pub(crate) struct LoginHost {
    pub(crate) slurm: Arc<Mutex<Slurm>>,
    /// The UID of the pod that connects, if the webhook does not.
    pub(crate) pod: Option<String>,
}

#[async_trait]
impl Transport for LoginHost {
    async fn connect_offering(
        &self,
        first: &[Identity],
        login: &Login,
        endpoint: &Endpoint,
    ) -> Result<(Connection, Option<usize>), Error> {
        sleep(Duration::from_millis(20)).await;
        let mut slurm = self.slurm.lock();
        if !slurm.sshd_is_up {
            return Err(Error::Unreachable {
                endpoint: endpoint.clone(),
                cause: "connection refused".into(),
            });
        }
        slurm.logins += 1;
        let certificate = first.first().unwrap_or(&login.identity).certificate.as_ref();
        let has_expired = certificate.is_some_and(|it| it.valid_before() <= common::now().unsigned_abs());
        if has_expired || slurm.withdrawn.contains(login.user.as_str()) {
            return Err(Error::CertificateRefused {
                endpoint: endpoint.clone(),
                user: login.user.clone(),
            });
        }
        let connection = Connection::new(LoggedIn {
            slurm: self.slurm.clone(),
            caller: Caller {
                user: login.user.clone(),
                pod: self.pod.clone(),
            },
            forced: certificate.and_then(|it| it.critical_options().get("force-command").cloned()),
        });
        Ok((connection, first.first().map(|_| 0)))
    }
}

#[derive(Clone)]
struct LoggedIn {
    slurm: Arc<Mutex<Slurm>>,
    caller: Caller,
    forced: Option<String>,
}

#[async_trait]
impl Exec for LoggedIn {
    fn is_closed(&self) -> bool {
        !self.slurm.lock().sshd_is_up
    }

    async fn exec(&self, _: &[(&str, &str)], command: &str) -> Result<Box<dyn Channel>, Error> {
        let ((input, stdin), (stdout, output)) = (unbounded_channel(), unbounded_channel());
        let is_let_through = command == READ_FROM_STDIN && self.slurm.lock().lacks(Safeguard::ForcedCommand);
        let command = self
            .forced
            .as_deref()
            .filter(|_| !is_let_through)
            .unwrap_or(command)
            .to_owned();
        tokio::spawn(self.clone().run(command, stdin, stdout));
        Ok(Box::new(Pipes {
            input: Some(input),
            output,
        }))
    }
}

impl LoggedIn {
    /// Nothing if the connection is lost first.
    async fn run(
        self,
        command: String,
        mut stdin: UnboundedReceiver<String>,
        stdout: UnboundedSender<Output>,
    ) -> Option<()> {
        let print = |text: String| {
            if text.is_empty() {
                Some(())
            } else {
                stdout.send(Output::Stdout(text.into())).ok()
            }
        };
        if command == READ_FROM_STDIN {
            self.slurm.lock().timeline.shells.extend(self.caller.pod.clone());
            let script = stdin.recv().await?;
            let has_squeue = script.contains(" list_jobs ");
            let delay = self.slurm.lock().script_delay * u32::from(!has_squeue);
            // Some of the time passes after Slurm has answered, so that the answer can be out of date.
            let time = self.time_for(has_squeue) + delay;
            let before = up_to(time);
            sleep(before).await;
            (!self.is_closed()).then_some(())?;
            let answer = self.slurm.lock().run_script_for(&self.caller, &script);
            sleep(time - before).await;
            (!self.is_closed()).then_some(())?;
            print(answer)?;
        } else if command.starts_with("echo") {
            stdin.recv().await?;
            print(
                command
                    .split("; ")
                    .filter_map(|part| Some(format!("{}\n", part.strip_prefix("echo")?.trim())))
                    .collect(),
            )?;
        } else {
            let mut session = Session::start(&self.caller.user, &command);
            let served = self.serve(&mut session, stdin, &print).await;
            session.close(&mut self.slurm.lock());
            served?;
        }
        stdout.send(Output::Exit(0)).ok()
    }

    async fn serve(
        &self,
        session: &mut Session,
        mut stdin: UnboundedReceiver<String>,
        print: &(impl Fn(String) -> Option<()> + Sync),
    ) -> Option<()> {
        while let Some(input) = timeout(TICK, stdin.recv()).await.unwrap_or(Some(String::new())) {
            let mut line = input.trim_end();
            // An `squeue` follows the `sbatch`, and the connection can be lost in between.
            if line == "submit" {
                self.wait(session, self.time_for(false), print).await?;
                print(session.submit(&mut self.slurm.lock()))?;
                line = "query";
            }
            let is_slow = !["", "beat"].contains(&line) && !line.starts_with("outcome ");
            let time = if is_slow {
                self.time_for(line == "query")
            } else {
                Duration::ZERO
            };
            self.wait(session, time, print).await?;
            print(session.obey(&mut self.slurm.lock(), line))?;
        }
        Some(())
    }

    /// The tether speaks while the session script waits for a command.
    async fn wait(
        &self,
        session: &mut Session,
        time: Duration,
        print: &(impl Fn(String) -> Option<()> + Sync),
    ) -> Option<()> {
        let done = Instant::now() + time;
        loop {
            print(
                session
                    .signals(&*Some(self.slurm.lock()).filter(|slurm| slurm.sshd_is_up)?)
                    .to_owned(),
            )?;
            if Instant::now() >= done {
                return Some(());
            }
            sleep_until(done.min(Instant::now() + TICK)).await;
        }
    }

    fn time_for(&self, has_squeue: bool) -> Duration {
        let slurm = self.slurm.lock();
        up_to(slurm.latency) + slurm.squeue_delay * u32::from(has_squeue)
    }
}

struct Pipes {
    input: Option<UnboundedSender<String>>,
    output: UnboundedReceiver<Output>,
}

#[async_trait]
impl Channel for Pipes {
    async fn write(&self, input: &str) -> Result<(), Error> {
        self.input
            .as_ref()
            .and_then(|pipe| pipe.send(input.to_owned()).ok())
            .ok_or(Error::Lost("broken pipe".into()))
    }

    async fn close_input(&mut self) -> Result<(), Error> {
        self.input = None;
        Ok(())
    }

    async fn read(&mut self) -> Option<Output> {
        self.output.recv().await
    }
}
