//! The [`Transport`] that really connects: SSH over TCP, by russh.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use russh::client::{self, Handle, Msg};
use russh::keys::{Algorithm, HashAlg, PrivateKeyWithHashAlg, PublicKeyOrCertificate};
use russh::{ChannelMsg, Preferred, kex};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::channel::{Channel, Exec, Output};
use super::session::{STEP_TIMEOUT, in_time};
use super::{Connection, Endpoint, Error, Identity, KnownHosts, Login, Transport};

const DIAL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub struct Tcp;

#[async_trait]
impl Transport for Tcp {
    async fn connect_offering(
        &self,
        first: &[Identity],
        login: &Login,
        endpoint: &Endpoint,
    ) -> Result<(Connection, Option<usize>), Error> {
        let unreachable = |cause: String| Error::Unreachable {
            endpoint: endpoint.clone(),
            cause,
        };
        let dial = timeout(
            DIAL_TIMEOUT,
            TcpStream::connect((endpoint.host.as_str(), endpoint.port)),
        )
        .await;
        let stream = dial
            .map_err(|_| unreachable("no answer".into()))?
            .map_err(|e| unreachable(e.to_string()))?;
        stream
            .set_nodelay(true)
            .map_err(|cause| unreachable(cause.to_string()))?;
        match in_time(STEP_TIMEOUT, login.log_in(first, endpoint, stream)).await {
            Err(Error::Lost(cause)) => Err(unreachable(cause)),
            other => other,
        }
    }
}

impl Login {
    async fn log_in(
        &self,
        first: &[Identity],
        endpoint: &Endpoint,
        stream: TcpStream,
    ) -> Result<(Connection, Option<usize>), Error> {
        let known = self.known_hosts.of(endpoint);
        let config = Arc::new(config(&known));
        let mut handle = client::connect_stream(
            config,
            stream,
            HostCheck {
                endpoint: endpoint.clone(),
                known,
            },
        )
        .await?;
        for (place, identity) in first.iter().enumerate() {
            if authenticate(&mut handle, &self.user, identity.clone()).await? {
                return Ok((Connection::new(handle), Some(place)));
            }
        }
        let (endpoint, user) = (endpoint.clone(), self.user.clone());
        match authenticate(&mut handle, &user, self.identity.clone()).await? {
            true => Ok((Connection::new(handle), None)),
            false if self.identity.certificate.is_some() => Err(Error::CertificateRefused { endpoint, user }),
            false => Err(Error::KeyRefused { endpoint, user }),
        }
    }
}

async fn authenticate(handle: &mut Handle<HostCheck>, user: &str, identity: Identity) -> Result<bool, Error> {
    // To russh no hash means SHA-1, which a current sshd refuses.
    let key = PrivateKeyWithHashAlg::new(identity.key, Some(HashAlg::Sha512));
    let outcome = match identity.certificate {
        Some(certificate) => handle.authenticate_openssh_cert(user, key, certificate).await?,
        None => handle.authenticate_publickey(user, key).await?,
    };
    Ok(outcome.success())
}

fn config(known: &KnownHosts) -> client::Config {
    let defaults = Preferred::default();
    // A host has keys of several types, and must show one that we can check.
    let mut host_keys = defaults.key.to_vec();
    host_keys.retain(|algorithm| *algorithm != Algorithm::Rsa { hash: None });
    host_keys.sort_by_key(|algorithm| !known.has_key_for(algorithm));
    // Sites in FIPS mode offer only the NIST curves.
    let nist = [
        kex::ECDH_SHA2_NISTP256,
        kex::ECDH_SHA2_NISTP384,
        kex::ECDH_SHA2_NISTP521,
    ];
    client::Config {
        preferred: Preferred {
            kex: defaults.kex.iter().copied().chain(nist).collect(),
            host_key_certificates: if known.has_authority() {
                host_keys.clone()
            } else {
                Vec::new()
            }
            .into(),
            key: host_keys.into(),
            ..defaults
        },
        keepalive_interval: Some(Duration::from_secs(3)),
        keepalive_max: 3,
        ..client::Config::default()
    }
}

struct HostCheck {
    endpoint: Endpoint,
    known: KnownHosts,
}

impl client::Handler for HostCheck {
    type Error = Error;

    async fn check_server_key(&mut self, shown: &PublicKeyOrCertificate) -> Result<bool, Error> {
        match shown {
            PublicKeyOrCertificate::PublicKey { key, .. } => self.known.check_key(&self.endpoint, key.key_data())?,
            PublicKeyOrCertificate::Certificate(shown) => self.known.check_certificate(&self.endpoint, shown)?,
        }
        Ok(true)
    }
}

#[async_trait]
impl Exec for Handle<HostCheck> {
    fn is_closed(&self) -> bool {
        Handle::is_closed(self)
    }

    async fn exec(&self, variables: &[(&str, &str)], command: &str) -> Result<Box<dyn Channel>, Error> {
        let channel = self.channel_open_session().await?;
        for (name, value) in variables {
            channel.set_env(false, *name, *value).await?;
        }
        channel.exec(false, command).await?;
        Ok(Box::new(channel))
    }
}

#[async_trait]
impl Channel for russh::Channel<Msg> {
    async fn write(&self, input: &str) -> Result<(), Error> {
        Ok(self.data(input.as_bytes()).await?)
    }

    async fn close_input(&mut self) -> Result<(), Error> {
        Ok(self.eof().await?)
    }

    async fn read(&mut self) -> Option<Output> {
        loop {
            // Data can follow the exit status, so only the close ends the output.
            match self.wait().await? {
                ChannelMsg::Data { data } => return Some(Output::Stdout(data.to_vec())),
                ChannelMsg::ExtendedData { data, .. } => return Some(Output::Stderr(data.to_vec())),
                ChannelMsg::ExitStatus { exit_status } => return Some(Output::Exit(exit_status)),
                ChannelMsg::Close => return None,
                _ => {}
            }
        }
    }
}
