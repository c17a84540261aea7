//! The authority that signs certificates for users' own accounts, and nothing else.

use anyhow::Context;
use common::ssh::{self, PrivateKey};

use crate::k8s::{Entries, State};

/// The entry of the state. Removing it makes a new authority.
const KEY: &str = "users-ca.key";

/// It is made when it is first needed. ECDSA, since hosts in FIPS mode take no Ed25519 signature.
pub(crate) async fn load(state: &State) -> anyhow::Result<PrivateKey> {
    state.mirror.filled().await;
    if !state.now().contains_key(KEY) {
        let new = ssh::generate_ecdsa_key()?.to_openssh(Default::default())?;
        let add = |entries: &mut Entries| {
            entries.entry(KEY.to_owned()).or_insert_with(|| new.to_string());
            Ok(())
        };
        state.update(add).await?;
    }
    let stored = state.now();
    ssh::parse_private_key(stored.get(KEY).context("the users' authority is not stored yet")?)
        .with_context(|| format!("cannot read {KEY} in the state's Secret: remove that entry"))
}
