//! The Secret in which replicas share what they made: certificates and pinned host keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::runtime::watcher;
use kube::{Api, Client};
use parking_lot::Mutex;

use super::Mirror;

const NAME: &str = "k8s-slurm-injector-state";

/// A Secret's data.
pub type Entries = BTreeMap<String, String>;

pub fn entries(secret: &Secret) -> Entries {
    let data = secret.data.iter().flatten();
    data.map(|(name, bytes)| (name.clone(), String::from_utf8_lossy(&bytes.0).into_owned()))
        .collect()
}

pub struct State {
    api: Api<Secret>,
    pub mirror: Mirror<Entries>,
    /// Running pods trust only the authority that they were made with, so the entries outlive a deleted Secret.
    last: Mutex<Arc<Entries>>,
}

impl State {
    pub fn new(client: Client) -> Self {
        Self {
            api: Api::default_namespaced(client),
            mirror: Mirror::default(),
            last: Mutex::default(),
        }
    }

    pub(crate) fn namespace(&self) -> &str {
        self.api.namespace().unwrap_or_default()
    }

    pub async fn follow(&self) {
        let config = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        self.mirror
            .follow(self.api.clone(), config, |secret| Some(entries(&secret)))
            .await;
    }

    pub(crate) fn stored(&self) -> Option<Arc<Entries>> {
        self.mirror.now()?.values().next().cloned()
    }

    pub fn now(&self) -> Arc<Entries> {
        let mut last = self.last.lock();
        if let Some(stored) = self.stored() {
            *last = stored;
        }
        last.clone()
    }

    /// Edits the stored entries. If another replica writes first, the edit runs again on what that one wrote.
    pub(crate) async fn update(&self, edit: impl Fn(&mut Entries) -> anyhow::Result<()>) -> anyhow::Result<()> {
        loop {
            let stored = self
                .api
                .get_opt(NAME)
                .await
                .with_context(|| format!("cannot read the Secret {NAME}"))?;
            let mut secret = stored.clone().unwrap_or_default();
            let mut edited = stored.as_ref().map_or_else(|| Entries::clone(&self.now()), entries);
            edit(&mut edited)?;
            secret.metadata.name = Some(NAME.to_owned());
            secret.data = Some(
                edited
                    .into_iter()
                    .map(|(name, text)| (name, ByteString(text.into())))
                    .collect(),
            );
            let written = match stored {
                Some(stored) if stored == secret => Ok(stored),
                Some(_) => self.api.replace(NAME, &PostParams::default(), &secret).await,
                None => self.api.create(&PostParams::default(), &secret).await,
            };
            match written {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                written => {
                    self.mirror
                        .catch_up_with(&written.with_context(|| format!("cannot write the Secret {NAME}"))?)
                        .await;
                    return Ok(());
                }
            }
        }
    }
}
