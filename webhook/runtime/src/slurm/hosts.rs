//! The login hosts, and the keys by which we know them.

use std::sync::Arc;

use common::ssh::{self, Certificate, Connection, Endpoint, Identity, KnownHosts, Login, PrivateKey, Transport};
use parking_lot::Mutex;

use super::forced_command::CertificateChecks;
use super::{Logins, SshLogin};
use crate::k8s::{Entries, State};

const PINNED: &str = "known_hosts";

pub struct Hosts {
    /// The one that last answered comes first.
    pub(super) endpoints: Mutex<Vec<Endpoint>>,
    pub(super) logins: Arc<Logins>,
    pub(super) state: Arc<State>,
    pub transport: Arc<dyn Transport>,
    pub checks: CertificateChecks,
}

impl Hosts {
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

    /// With the account's own key.
    pub fn login(&self, account: &SshLogin) -> Login {
        self.login_with(&account.user, account.key.clone(), None)
    }

    pub(super) fn login_with(&self, user: &str, key: Arc<PrivateKey>, certificate: Option<Certificate>) -> Login {
        Login {
            user: user.to_owned(),
            identity: Identity { key, certificate },
            known_hosts: KnownHosts::parse(&self.known_hosts()),
        }
    }

    pub(crate) async fn connect(&self, account: &SshLogin) -> Result<Connection, ssh::Error> {
        // Before both are listed, a known host would look new.
        tokio::join!(self.logins.site_secret_data.filled(), self.state.mirror.filled());
        let (mut endpoints, known) = (self.endpoints(), self.known_hosts());
        let mut result = self.transport.connect_any(&self.login(account), &mut endpoints).await;
        // Another task or replica may have pinned the key meanwhile.
        if result.is_err() && (self.pin_new_hosts(account).await || self.known_hosts() != known) {
            result = self.transport.connect_any(&self.login(account), &mut endpoints).await;
        }
        *self.endpoints.lock() = endpoints;
        result
    }

    /// Pins every host that has no key yet, so that shims can fail over without us. Tells whether it pinned any.
    pub(crate) async fn pin_new_hosts(&self, account: &SshLogin) -> bool {
        if self.logins.given_known_hosts().is_some() {
            return false;
        }
        let login = self.login(account);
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
