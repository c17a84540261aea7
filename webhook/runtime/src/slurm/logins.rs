//! The SSH identities: the site's, and those that namespaces bring.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use common::ssh::{self, PrivateKey};
use common::units::is_name;
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::watcher;
use kube::{Api, Client};

use crate::flags::SlurmFlags;
use crate::k8s::{Entries, Mirror, entries};

/// The Secret by which a namespace brings its own user and key.
pub(crate) const OWN_SECRET: &str = "k8s-slurm-injector-ssh";

#[derive(Debug, Clone, PartialEq)]
pub struct SshLogin {
    pub user: String,
    pub key: Arc<PrivateKey>,
}

impl SshLogin {
    /// The key's kind and data, as `authorized_keys` has them.
    pub fn public_key(&self) -> String {
        let line = self.key.public_key().to_openssh().unwrap_or_default();
        line.split(' ').take(2).collect::<Vec<_>>().join(" ")
    }
}

/// What an SSH Secret holds.
#[derive(Debug, PartialEq)]
pub struct SshSecret {
    user: Option<String>,
    key: Result<Arc<PrivateKey>, String>,
    known_hosts: Option<String>,
}

impl SshSecret {
    fn read(mut entries: Entries) -> Self {
        let named = ["id_rsa", "id_ed25519", "id_ecdsa", "ssh-privatekey"]
            .iter()
            .find_map(|name| entries.get(*name));
        let key = match named.or_else(|| entries.values().find(|text| text.contains("PRIVATE KEY"))) {
            Some(text) => ssh::parse_private_key(text)
                .map(Arc::new)
                .map_err(|error| error.to_string()),
            None => Err("it holds no private key. Add one as id_rsa, id_ecdsa or id_ed25519".to_owned()),
        };
        let user = entries
            .get("user")
            .map(|user| user.trim_start_matches('\u{feff}').trim().to_owned());
        Self {
            user,
            key,
            known_hosts: entries.remove("known_hosts"),
        }
    }

    fn own_account(&self) -> anyhow::Result<SshLogin> {
        let user = self
            .user
            .clone()
            .filter(|user| is_name(user))
            .context("its entry `user` must hold a user's name")?;
        Ok(SshLogin {
            user,
            key: self.key.clone().map_err(anyhow::Error::msg)?,
        })
    }
}

/// The private key in an SSH Secret.
pub fn key_in(secret: &Secret) -> anyhow::Result<Arc<PrivateKey>> {
    SshSecret::read(entries(secret)).key.map_err(anyhow::Error::msg)
}

pub struct Logins {
    site_user: String,
    site_secret: String,
    /// Whether pods may run under the site's account, which takes certificates.
    site_is_shared: bool,
    pub site_secret_data: Mirror<SshSecret>,
    own: Mirror<SshSecret>,
}

impl Logins {
    pub(crate) fn new(site_user: String, flags: &SlurmFlags) -> Self {
        Self {
            site_user,
            site_secret: flags.ssh_secret.clone(),
            site_is_shared: flags.ssh_certificates,
            site_secret_data: Mirror::default(),
            own: Mirror::default(),
        }
    }

    pub(crate) async fn follow(&self, client: &Client) {
        let named = |name: &str| watcher::Config::default().fields(&format!("metadata.name={name}"));
        let keep = |secret: Secret| Some(SshSecret::read(entries(&secret)));
        tokio::join!(
            self.site_secret_data
                .follow(Api::default_namespaced(client.clone()), named(&self.site_secret), keep),
            self.own.follow(Api::all(client.clone()), named(OWN_SECRET), keep),
        );
    }

    pub async fn filled(&self) {
        tokio::join!(self.site_secret_data.filled(), self.own.filled());
    }

    fn site_secret_data(&self) -> Option<Arc<SshSecret>> {
        self.site_secret_data.now()?.values().next().cloned()
    }

    pub fn site_user(&self) -> &str {
        &self.site_user
    }

    pub fn site(&self) -> anyhow::Result<SshLogin> {
        let name = &self.site_secret;
        let secret = self
            .site_secret_data()
            .with_context(|| format!("the Secret {name} with the site's key is missing"))?;
        let key = secret
            .key
            .clone()
            .map_err(|why| anyhow!("cannot use the Secret {name}: {why}"))?;
        Ok(SshLogin {
            user: self.site_user.clone(),
            key,
        })
    }

    /// The site's account, for the pods of a namespace that brings none.
    pub fn shared(&self) -> anyhow::Result<SshLogin> {
        ensure!(
            self.site_is_shared,
            "at this site a namespace needs its own Secret {OWN_SECRET}, with a user and a key"
        );
        self.site()
    }

    pub fn given_known_hosts(&self) -> Option<String> {
        self.site_secret_data()?.known_hosts.clone()
    }

    /// The namespace's own account, if it brings one. A broken Secret is an error, never the site's account.
    pub fn own(&self, namespace: &str) -> anyhow::Result<Option<SshLogin>> {
        let all = self
            .own
            .now()
            .context("the namespaces' own keys have not been listed yet")?;
        let secret = all.get(format!("{namespace}/{OWN_SECRET}").as_str());
        let account = secret.map(|secret| secret.own_account()).transpose();
        account.with_context(|| format!("cannot use the Secret {OWN_SECRET} of namespace {namespace}"))
    }

    /// The account that submits for a namespace.
    pub fn of(&self, namespace: &str) -> anyhow::Result<SshLogin> {
        self.own(namespace)?.map_or_else(|| self.shared(), Ok)
    }

    pub fn all_own(&self) -> Vec<SshLogin> {
        self.own
            .now()
            .iter()
            .flat_map(|all| all.values())
            .filter_map(|secret| secret.own_account().ok())
            .collect()
    }
}
