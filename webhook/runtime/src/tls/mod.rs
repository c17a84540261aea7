//! The certificates that we serve. Shims always get our own; the API server gets the given one, if there is one.

pub mod issue;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use common::api::agent::GrantSigner;
use parking_lot::RwLock;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use self::issue::{AUTHORITY, CERTIFICATE, KEY};
use crate::flags::TlsFlags;
use crate::k8s::State;
use crate::readiness::Readiness;

pub const READINESS: &str = "certificate";

#[derive(Debug, Default)]
pub struct Serving {
    pub admission: Arc<Slot>,
    pub shims: Arc<Slot>,
    /// What vouches for the admission certificate, where we know it.
    pub ca_bundle: watch::Sender<Option<String>>,
}

/// A certificate that can be swapped under a running server.
#[derive(Debug, Default)]
pub struct Slot(RwLock<Option<Arc<CertifiedKey>>>);

impl Slot {
    pub(crate) fn load(&self, certificate: &str, key: &str) -> anyhow::Result<()> {
        let chain = CertificateDer::pem_slice_iter(certificate.as_bytes()).collect::<Result<_, _>>();
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).context("the TLS key is not an unencrypted PEM key")?;
        let certified = CertifiedKey::from_der(chain.context("the TLS certificate is not PEM")?, key, &provider());
        *self.0.write() = Some(
            certified
                .context("the TLS certificate and key do not belong together")?
                .into(),
        );
        Ok(())
    }

    pub fn acceptor(self: &Arc<Self>) -> Result<TlsAcceptor, rustls::Error> {
        let config = rustls::ServerConfig::builder_with_provider(provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
        Ok(Arc::new(config.with_cert_resolver(self.clone())).into())
    }

    fn is_loaded(&self) -> bool {
        self.0.read().is_some()
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but kube and russh use it already"
)]
fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

impl ResolvesServerCert for Slot {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

/// Loads the certificates, and renews our own. Never returns.
pub async fn run(serving: &Serving, state: &State, flags: &TlsFlags, readiness: &Readiness) {
    let mut changes = state.mirror.changes();
    state.mirror.filled().await;
    let mut last_error = None;
    loop {
        let result = refresh(serving, state, flags)
            .await
            .map_err(|error| format!("{error:#}"));
        let Serving { admission, shims, .. } = serving;
        // The certificate in hand is good for weeks, so a failure to get the next one is no reason to stop.
        if result.is_ok() || !admission.is_loaded() || !shims.is_loaded() {
            readiness.set(READINESS, result.clone());
        } else if let Some(error) = result
            .as_ref()
            .err()
            .filter(|error| Some(*error) != last_error.as_ref())
        {
            tracing::warn!("Cannot refresh the certificate: {error}");
        }
        let soon = result.is_err() || flags.tls_cert_file_path.is_some();
        last_error = result.err();
        tokio::time::timeout(Duration::from_secs(if soon { 2 } else { 3600 }), changes.changed())
            .await
            .ok();
    }
}

async fn refresh(serving: &Serving, state: &State, flags: &TlsFlags) -> anyhow::Result<()> {
    if !state
        .stored()
        .is_some_and(|stored| issue::is_current(&stored, common::now()))
    {
        state
            .update(|entries| issue::renew(entries, state.namespace(), common::now()))
            .await?;
    }
    let own = state.now();
    let entry = |name: &str| own.get(name).with_context(|| format!("{name} has not been stored yet"));
    serving.shims.load(entry(CERTIFICATE)?, entry(KEY)?)?;
    let bundle = match (&flags.tls_cert_file_path, &flags.tls_key_file_path) {
        (Some(certificate), Some(key)) => {
            serving.admission.load(&read(certificate)?, &read(key)?)?;
            read(&certificate.with_file_name(AUTHORITY)).ok()
        }
        _ => {
            serving.admission.load(entry(CERTIFICATE)?, entry(KEY)?)?;
            Some(entry(AUTHORITY)?.clone())
        }
    };
    serving
        .ca_bundle
        .send_if_modified(|old| std::mem::replace(old, bundle.clone()) != bundle);
    Ok(())
}

fn read(path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Its key follows from the authority's, and so lasts as long as the pods that trust that.
pub fn grant_signer(state: &State) -> Option<GrantSigner> {
    GrantSigner::derive(state.now().get(issue::AUTHORITY_KEY)?)
}
