//! The SSH server in each pod of a launcher's cluster. It takes the cluster's own key, and offers `exec` alone.

use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use russh::keys::{PrivateKey, PublicKey};
use russh::server::{self, Auth, ChannelOpenHandle, Msg, Session, VerifiedPublicKey};
use russh::{Channel, ChannelMsg};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::net::unix::pipe;

use super::process::Group;

pub const SHELL_PORT: u16 = 8052;

const STDERR: u32 = 1;

pub async fn serve(listener: TcpListener, key: PrivateKey) {
    let ours = key.public_key().clone();
    let config = Arc::new(server::Config {
        keys: vec![key],
        // A launcher's daemon may be silent for days.
        inactivity_timeout: None,
        keepalive_interval: Some(Duration::from_secs(60)),
        keepalive_max: 10,
        ..server::Config::default()
    });
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        stream.set_nodelay(true).ok();
        let (config, handler) = (config.clone(), SshHandler { ours: ours.clone() });
        tokio::spawn(async move { server::run_stream(config, stream, handler).await?.await });
    }
}

struct SshHandler {
    ours: PublicKey,
}

impl server::Handler for SshHandler {
    type Error = russh::Error;

    async fn auth_publickey(&mut self, _user: &str, shown: VerifiedPublicKey<'_>) -> Result<Auth, Self::Error> {
        Ok(if shown.public_key.key_data() == self.ours.key_data() {
            Auth::Accept
        } else {
            Auth::reject()
        })
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _session: &mut Session,
    ) -> Result<(), Self::Error> {
        reply.accept().await;
        tokio::spawn(async move {
            if let Err(error) = execute(channel).await {
                eprintln!("minicluster: a remote command failed: {error:#}");
            }
        });
        Ok(())
    }
}

async fn execute(channel: Channel<Msg>) -> anyhow::Result<()> {
    let (mut incoming, outgoing) = channel.split();
    let script = loop {
        match incoming.wait().await {
            Some(ChannelMsg::Exec { command, .. }) => break String::from_utf8_lossy(&command).into_owned(),
            Some(_) => {}
            None => return Ok(()),
        }
    };
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", &script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = match Group::spawn(&mut shell) {
        Ok(child) => child,
        Err(cause) => {
            outgoing.close().await?;
            return Err(cause).context("cannot run /bin/sh");
        }
    };
    let mut stdin = Some(pipe::Sender::from_owned_fd(descriptor(child.stdin.take())?)?);
    let stdout = pipe::Receiver::from_owned_fd(descriptor(child.stdout.take())?)?;
    let stderr = pipe::Receiver::from_owned_fd(descriptor(child.stderr.take())?)?;
    let mut group = Group::watch(child);

    let feed = async {
        loop {
            match (incoming.wait().await, &mut stdin) {
                (Some(ChannelMsg::Data { data }), Some(stdin)) => drop(stdin.write_all(&data).await),
                (Some(ChannelMsg::Eof), _) => stdin = None,
                (Some(ChannelMsg::Close) | None, _) => break,
                _ => {}
            }
        }
    };
    let run = async {
        tokio::try_join!(outgoing.data(stdout), outgoing.extended_data(STDERR, stderr))?;
        outgoing.exit_status(group.wait().await.unsigned_abs()).await?;
        outgoing.eof().await?;
        outgoing.close().await
    };
    let finished = tokio::select! {
        sent = run => sent.is_ok(),
        () = feed => false,
    };
    // A launcher that is gone must leave no ranks behind.
    if !finished {
        group.stop().await;
    }
    Ok(())
}

fn descriptor(pipe: Option<impl Into<OwnedFd>>) -> anyhow::Result<OwnedFd> {
    pipe.map(Into::into).context("the shell has no pipe")
}
