//! The way to a login host. Everything that we do on Slurm goes through it, so a simulation can replace it.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Certificate, Connection, Endpoint, Error, KnownHosts, PrivateKey};

#[derive(Debug, Clone)]
pub struct Identity {
    pub key: Arc<PrivateKey>,
    pub certificate: Option<Certificate>,
}

#[derive(Debug, Clone)]
pub struct Login {
    pub user: String,
    pub identity: Identity,
    pub known_hosts: KnownHosts,
}

#[async_trait]
pub trait Transport: Send + Sync {
    async fn connect(&self, login: &Login, endpoint: &Endpoint) -> Result<Connection, Error> {
        Ok(self.connect_offering(&[], login, endpoint).await?.0)
    }

    /// Offers these identities before the login's own, and tells which was taken, if one of them was.
    ///
    /// All go over one connection, since sshd penalises only one on which no login succeeds.
    async fn connect_offering(
        &self,
        first: &[Identity],
        login: &Login,
        endpoint: &Endpoint,
    ) -> Result<(Connection, Option<usize>), Error>;

    /// Connects to the first endpoint that takes the login, and moves those that did not to the back.
    async fn connect_any(&self, login: &Login, endpoints: &mut [Endpoint]) -> Result<Connection, Error> {
        let mut failure = Error::Lost("no login host is configured".into());
        for _ in 0..endpoints.len() {
            match self.connect(login, &endpoints[0]).await {
                Ok(connection) => return Ok(connection),
                // A refusal says more than another host's silence.
                Err(Error::Unreachable { .. }) if !matches!(failure, Error::Lost(_)) => {}
                Err(error) => failure = error,
            }
            endpoints.rotate_left(1);
        }
        Err(failure)
    }
}
