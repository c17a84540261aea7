//! The SSH identities: the site's, and those that namespaces bring.

use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use common::slurm::is_name;
use common::ssh::{self, PrivateKey};
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::watcher;
use kube::{Api, Client};

use crate::cluster::{Entries, Mirror, entries};
use crate::settings::Settings;

/// The Secret by which a namespace brings its own user and key.
pub const OWN_SECRET: &str = "k8s-slurm-injector-ssh";

#[derive(Debug, Clone, PartialEq)]
pub struct Account {
    pub user: String,
    pub key: Arc<PrivateKey>,
}

/// What an SSH Secret holds.
#[derive(Debug, PartialEq)]
pub struct Keyring {
    user: Option<String>,
    key: Result<Arc<PrivateKey>, String>,
    known_hosts: Option<String>,
}

impl Keyring {
    fn read(mut entries: Entries) -> Self {
        let named = ["id_rsa", "id_ed25519", "id_ecdsa", "ssh-privatekey"].iter().find_map(|name| entries.get(*name));
        let key = match named.or_else(|| entries.values().find(|text| text.contains("PRIVATE KEY"))) {
            Some(text) => ssh::parse_private_key(text).map(Arc::new).map_err(|error| error.to_string()),
            None => Err("it holds no private key. Add one as id_rsa, id_ecdsa or id_ed25519".to_owned()),
        };
        let user = entries.get("user").map(|user| user.trim_start_matches('\u{feff}').trim().to_owned());
        Self { user, key, known_hosts: entries.remove("known_hosts") }
    }

    fn own_account(&self) -> anyhow::Result<Account> {
        let user =
            self.user.clone().filter(|user| is_name(user)).context("its entry `user` must hold a user's name")?;
        Ok(Account { user, key: self.key.clone().map_err(anyhow::Error::msg)? })
    }
}

/// The private key in an SSH Secret.
pub fn key_in(secret: &Secret) -> anyhow::Result<Arc<PrivateKey>> {
    Keyring::read(entries(secret)).key.map_err(anyhow::Error::msg)
}

pub struct Accounts {
    site_user: String,
    site_secret: String,
    /// Whether pods may run under the site's account, which takes certificates.
    site_is_shared: bool,
    pub site_keyring: Mirror<Keyring>,
    own: Mirror<Keyring>,
}

impl Accounts {
    pub fn new(site_user: String, settings: &Settings) -> Self {
        let (site_secret, site_is_shared) = (settings.ssh_secret.clone(), settings.ssh_certificates);
        Self { site_user, site_secret, site_is_shared, site_keyring: Mirror::default(), own: Mirror::default() }
    }

    pub async fn follow(&self, client: &Client) {
        let named = |name: &str| watcher::Config::default().fields(&format!("metadata.name={name}"));
        let keep = |secret: Secret| Some(Keyring::read(entries(&secret)));
        tokio::join!(
            self.site_keyring.follow(Api::default_namespaced(client.clone()), named(&self.site_secret), keep),
            self.own.follow(Api::all(client.clone()), named(OWN_SECRET), keep),
        );
    }

    pub async fn filled(&self) {
        tokio::join!(self.site_keyring.filled(), self.own.filled());
    }

    fn site_keyring(&self) -> Option<Arc<Keyring>> {
        self.site_keyring.now()?.values().next().cloned()
    }

    pub fn site_user(&self) -> &str {
        &self.site_user
    }

    pub fn site(&self) -> anyhow::Result<Account> {
        let name = &self.site_secret;
        let keyring =
            self.site_keyring().with_context(|| format!("the Secret {name} with the site's key is missing"))?;
        let key = keyring.key.clone().map_err(|why| anyhow!("cannot use the Secret {name}: {why}"))?;
        Ok(Account { user: self.site_user.clone(), key })
    }

    /// The site's account, for the pods of a namespace that brings none.
    pub fn shared(&self) -> anyhow::Result<Account> {
        ensure!(
            self.site_is_shared,
            "at this site a namespace needs its own Secret {OWN_SECRET}, with a user and a key"
        );
        self.site()
    }

    pub fn given_known_hosts(&self) -> Option<String> {
        self.site_keyring()?.known_hosts.clone()
    }

    /// The namespace's own account, if it brings one. A broken Secret is an error, never the site's account.
    pub fn own(&self, namespace: &str) -> anyhow::Result<Option<Account>> {
        let all = self.own.now().context("the namespaces' own keys have not been listed yet")?;
        let keyring = all.get(format!("{namespace}/{OWN_SECRET}").as_str());
        let account = keyring.map(|keyring| keyring.own_account()).transpose();
        account.with_context(|| format!("cannot use the Secret {OWN_SECRET} of namespace {namespace}"))
    }

    /// The account that submits for a namespace.
    pub fn of(&self, namespace: &str) -> anyhow::Result<Account> {
        self.own(namespace)?.map_or_else(|| self.shared(), Ok)
    }

    pub fn all_own(&self) -> Vec<Account> {
        self.own.now().iter().flat_map(|all| all.values()).filter_map(|keyring| keyring.own_account().ok()).collect()
    }
}
