//! The client of `rshd`, with as much of `ssh`'s command line as MPI launchers use.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use russh::keys::{PrivateKey, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate};
use russh::{ChannelMsg, client};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::hosts::{ADDRESSES_FILE, address_of};
use super::local::{read, run_file, ssh_key};
use super::rshd::SHELL_PORT;

const LOGIN: Duration = Duration::from_secs(30);
/// `ssh`'s code for its own failures.
const FAILED: i32 = 255;

#[derive(Debug, PartialEq, Eq)]
struct Call<'a> {
    host: &'a str,
    script: String,
    reads_stdin: bool,
}

pub async fn main(arguments: &[String]) -> anyhow::Result<i32> {
    let attempt = async {
        let call = parse(arguments).context("usage: rsh [OPTION...] HOST COMMAND...")?;
        let addresses = read(&run_file(ADDRESSES_FILE)).context("only rank 0 can reach the other pods")?;
        let address = address_of(call.host, &addresses);
        let address = address.with_context(|| format!("{} is not a pod of this cluster, or is not up", call.host))?;
        let input = call.reads_stdin.then(stdin_chunks);
        execute(
            (address, SHELL_PORT).into(),
            ssh_key()?,
            &call.script,
            input,
            (io::stdout(), io::stderr()),
        )
        .await
    };
    Ok(attempt.await.unwrap_or_else(|error| {
        eprintln!("rsh: {error:#}");
        FAILED
    }))
}

/// Options may stand on either side of the host. All but `-n` concern things that are settled here.
fn parse(arguments: &[String]) -> Option<Call<'_>> {
    let mut words = arguments.iter().map(String::as_str);
    let (mut host, mut reads_stdin) = (None, true);
    let first = loop {
        match words.next()? {
            "-o" | "-p" | "-l" | "-i" | "-F" => drop(words.next()),
            "-n" => reads_stdin = false,
            option if option.starts_with('-') => {}
            word if host.is_none() => host = word.rsplit('@').next(),
            word => break word,
        }
    };
    Some(Call {
        host: host?,
        script: [first].into_iter().chain(words).collect::<Vec<_>>().join(" "),
        reads_stdin,
    })
}

fn stdin_chunks() -> mpsc::Receiver<Vec<u8>> {
    let (send, chunks) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut buffer = [0; 16384];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            if send.blocking_send(buffer[..length].to_vec()).is_err() {
                break;
            }
        }
    });
    chunks
}

struct HostCheck(PublicKey);

impl client::Handler for HostCheck {
    type Error = russh::Error;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        Ok(matches!(shown, PublicKeyOrCertificate::PublicKey { key, .. } if key.key_data() == self.0.key_data()))
    }
}

async fn log_in(address: SocketAddr, host: PublicKey, key: PrivateKey) -> anyhow::Result<client::Handle<HostCheck>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let mut connection = client::connect_stream(Arc::default(), stream, HostCheck(host)).await?;
    let outcome = connection.authenticate_publickey("minicluster", PrivateKeyWithHashAlg::new(Arc::new(key), None));
    ensure!(outcome.await?.success(), "it refused this cluster's key");
    Ok(connection)
}

async fn execute(
    address: SocketAddr,
    key: PrivateKey,
    script: &str,
    mut input: Option<mpsc::Receiver<Vec<u8>>>,
    (mut stdout, mut stderr): (impl Write, impl Write),
) -> anyhow::Result<i32> {
    let login = tokio::time::timeout(LOGIN, log_in(address, key.public_key().clone(), key)).await;
    let connection = login
        .context("no answer")
        .flatten()
        .with_context(|| format!("cannot reach {address}"))?;
    let (mut incoming, outgoing) = connection.channel_open_session().await?.split();
    outgoing.exec(false, script).await?;
    let feed = async {
        while let Some(chunks) = &mut input
            && let Some(chunk) = chunks.recv().await
            && outgoing.data_bytes(chunk).await.is_ok()
        {}
        outgoing.eof().await.ok();
        std::future::pending().await
    };
    let drain = async {
        let mut code = None;
        loop {
            match (incoming.wait().await, code) {
                (Some(ChannelMsg::Data { data }), _) => stdout.write_all(&data).and_then(|()| stdout.flush())?,
                (Some(ChannelMsg::ExtendedData { data, .. }), _) => stderr.write_all(&data)?,
                (Some(ChannelMsg::ExitStatus { exit_status }), _) => code = Some(exit_status.cast_signed()),
                (Some(ChannelMsg::Close) | None, Some(code)) => return Ok(code),
                (Some(ChannelMsg::Close) | None, None) => bail!("lost the connection to {address}"),
                (Some(_), _) => {}
            }
        }
    };
    tokio::select! {
        code = drain => code,
        code = feed => code,
    }
}

#[cfg(test)]
mod tests {
    use common::ssh::generate_key;

    use super::*;

    async fn server(key: &PrivateKey) -> SocketAddr {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(crate::minicluster::rshd::serve(listener, key.clone()));
        address
    }

    #[test]
    fn the_command_lines_of_mpich_open_mpi_and_pdsh_are_read() {
        for (line, reads_stdin) in [
            ("-x sim-1 proxy -p 3", true),
            ("-o ConnectionAttempts=10 -q me@sim-1 proxy -p 3", true),
            ("sim-1 -n -l me proxy -p 3", false),
        ] {
            let words: Vec<_> = line.split(' ').map(str::to_owned).collect();
            assert_eq!(
                parse(&words),
                Some(Call {
                    host: "sim-1",
                    script: "proxy -p 3".into(),
                    reads_stdin
                })
            );
        }
        assert_eq!(parse(&["sim-1".into()]), None);
    }

    #[tokio::test]
    async fn more_than_a_window_of_input_comes_back_with_the_errors_and_the_exit_code() {
        let key = generate_key().unwrap();
        let text = vec![b'x'; 3 << 20];
        let (send, input) = mpsc::channel(1);
        send.send(text.clone()).await.unwrap();
        drop(send);
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let script = "cat; echo oh >&2; exit 3";
        let code = execute(server(&key).await, key, script, Some(input), (&mut stdout, &mut stderr)).await;
        assert_eq!((code.unwrap(), stdout == text, stderr), (3, true, b"oh\n".to_vec()));
    }

    #[tokio::test]
    async fn another_clusters_key_is_refused_both_ways() {
        let (ours, theirs) = (generate_key().unwrap(), generate_key().unwrap());
        let address = server(&ours).await;
        let as_user = log_in(address, ours.public_key().clone(), theirs.clone()).await;
        assert!(as_user.err().unwrap().to_string().contains("refused"));
        assert!(log_in(address, theirs.public_key().clone(), ours).await.is_err());
    }
}
