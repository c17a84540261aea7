//! The login hosts, and the keys by which we know them.

use std::sync::Arc;

use common::ssh::{self, Connection, Endpoint, Identity, KnownHosts, Login, Transport};
use parking_lot::Mutex;

use super::Logins;
use super::forced_command::CertificateChecks;
use crate::k8s::{Entries, State};

const PINNED: &str = "known_hosts";

pub struct Hosts {
    /// The one that last answered comes first.
    endpoints: Mutex<Vec<Endpoint>>,
    logins: Arc<Logins>,
    pub(super) state: Arc<State>,
    pub transport: Arc<dyn Transport>,
    pub checks: CertificateChecks,
}

impl Hosts {
    pub(crate) fn over(
        transport: Arc<dyn Transport>,
        endpoints: Vec<Endpoint>,
        logins: Arc<Logins>,
        state: Arc<State>,
    ) -> Self {
        Self {
            endpoints: Mutex::new(endpoints),
            logins,
            checks: CertificateChecks::new(state.clone()),
            state,
            transport,
        }
    }

    /// A host that replaces commands comes last. It stays in the list, since pods must be stopped even if it alone answers.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let (user, mut endpoints) = (self.logins.site_user(), self.endpoints.lock().clone());
        endpoints.sort_by_cached_key(|host| {
            self.checks
                .on(user, host)
                .and_then(|it| it.danger(user, host))
                .is_some()
        });
        endpoints
    }

    /// The hosts for a new certificate of this user's, or why none may be issued.
    pub fn for_certificates(&self, user: &str) -> anyhow::Result<Vec<Endpoint>> {
        self.checks.allow(user, self.endpoints())
    }

    /// The given `known_hosts`, else the keys that we pinned.
    pub fn known_hosts(&self) -> String {
        self.logins
            .given_known_hosts()
            .or_else(|| self.state.now().get(PINNED).cloned())
            .unwrap_or_default()
    }

    pub fn login(&self, user: &str, identity: &Identity) -> Login {
        Login {
            user: user.to_owned(),
            identity: identity.clone(),
            known_hosts: KnownHosts::parse(&self.known_hosts()),
        }
    }

    pub(crate) async fn connect(&self, user: &str, identity: &Identity) -> Result<Connection, ssh::Error> {
        // Before both are listed, a known host would look new.
        tokio::join!(self.logins.site_secret_data.filled(), self.state.mirror.filled());
        let (mut endpoints, known) = (self.endpoints(), self.known_hosts());
        let mut result = self
            .transport
            .connect_any(&self.login(user, identity), &mut endpoints)
            .await;
        // Another task or replica may have pinned the key meanwhile.
        if result.is_err() && (self.pin_new_hosts(user, identity).await || self.known_hosts() != known) {
            result = self
                .transport
                .connect_any(&self.login(user, identity), &mut endpoints)
                .await;
        }
        *self.endpoints.lock() = endpoints;
        result
    }

    /// Pins every host that has no key yet, so that shims can fail over without us. Tells whether it pinned any.
    pub(crate) async fn pin_new_hosts(&self, user: &str, identity: &Identity) -> bool {
        if self.logins.given_known_hosts().is_some() {
            return false;
        }
        let login = self.login(user, identity);
        let mut pinned = false;
        for endpoint in self
            .endpoints()
            .iter()
            .filter(|endpoint| login.known_hosts.of(endpoint).is_empty())
        {
            let Err(ssh::Error::UnknownHost { line, .. }) = self.transport.connect(&login, endpoint).await else {
                continue;
            };
            let pin = |entries: &mut Entries| {
                let known = entries.entry(PINNED.to_owned()).or_default();
                if KnownHosts::parse(known).of(endpoint).is_empty() {
                    tracing::info!("Pinning a host key on first use: {line}");
                    *known = known
                        .lines()
                        .chain([line.as_str()])
                        .flat_map(|line| [line, "\n"])
                        .collect();
                }
                Ok(())
            };
            match self.state.update(pin).await {
                Ok(()) => pinned = true,
                Err(error) => tracing::warn!("Cannot pin the host key of {endpoint}: {error:#}"),
            }
        }
        pinned
    }
}
