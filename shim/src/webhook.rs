//! The shim's calls to the webhook.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use async_trait::async_trait;
use bytes::Bytes;
use common::api::Outcome;
use common::api::protocol::{
    CREDENTIALS_PATH, CredentialsRequest, CredentialsResponse, OUTCOME_PATH, REPORT_PATH, Report, STOPPING_PATH,
};
use common::backoff::Backoff;
use common::text::one_line;
use http_body_util::{BodyExt, Full, Limited};
use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::user_log::UserLog;

const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// The way to the webhook, which a simulation replaces.
#[async_trait]
pub trait Webhook: Send + Sync {
    /// Posts with the pod's token.
    async fn post(&self, path: &str, body: Vec<u8>) -> anyhow::Result<(StatusCode, Bytes)>;
}

impl dyn Webhook {
    /// Nothing while the shim needs no session.
    pub(crate) async fn credentials(&self, public_key: String) -> anyhow::Result<Option<CredentialsResponse>> {
        let request = serde_json::to_vec(&CredentialsRequest { public_key })?;
        match self.post(CREDENTIALS_PATH, request).await? {
            (StatusCode::CONFLICT, _) => Ok(None),
            answer => serde_json::from_slice(&success(answer)?).context("cannot read the webhook's answer"),
        }
    }

    /// Nothing if the pod did not end by itself, or the webhook cannot tell.
    pub(crate) async fn outcome(&self) -> Option<Outcome> {
        serde_json::from_slice(&self.post(OUTCOME_PATH, Vec::new()).await.and_then(success).ok()?).ok()?
    }

    pub(crate) async fn is_stopping(&self) -> bool {
        let answer = self.post(STOPPING_PATH, Vec::new()).await.and_then(success);
        answer.is_ok_and(|body| serde_json::from_slice(&body).unwrap_or(false))
    }

    pub(crate) async fn report_until_heard(&self, report: &Report, longest_pause: Duration) {
        let (mut backoff, mut log) = (Backoff::up_to(longest_pause), UserLog::default());
        while let Err(error) = self.report(report).await {
            log.warn_once(&format!("{error:#}"));
            backoff.wait().await;
        }
    }

    /// A report that Slurm does not bear out has been heard too, and is not worth repeating.
    pub(crate) async fn report(&self, report: &Report) -> anyhow::Result<()> {
        match self.post(REPORT_PATH, serde_json::to_vec(report)?).await? {
            (StatusCode::CONFLICT, _) => Ok(()),
            answer => success(answer).map(drop),
        }
    }
}

fn success((status, body): (StatusCode, Bytes)) -> anyhow::Result<Bytes> {
    if !status.is_success() {
        bail!("the webhook says: {}", one_line(&String::from_utf8_lossy(&body)));
    }
    Ok(body)
}

pub struct Https {
    address: String,
    ip: Option<SocketAddr>,
    name: ServerName<'static>,
    tls: TlsConnector,
}

#[async_trait]
impl Webhook for Https {
    async fn post(&self, path: &str, body: Vec<u8>) -> anyhow::Result<(StatusCode, Bytes)> {
        let request = hyper::Request::post(path)
            .header(HOST, &self.address)
            .header(AUTHORIZATION, format!("Bearer {}", crate::pod::token()?.trim()))
            .body(Full::new(Bytes::from(body)))?;
        let exchange = timeout(CALL_TIMEOUT, self.exchange(request))
            .await
            .context("no answer")
            .flatten();
        exchange.with_context(|| {
            format!(
                "cannot reach the webhook at {} (is it up, and does a NetworkPolicy allow it?)",
                self.address
            )
        })
    }
}

impl Https {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but kube and russh use it already"
    )]
    pub fn new(address: String, ip: Option<SocketAddr>, authority: &str) -> anyhow::Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority.as_bytes()).flatten());
        let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let config = config
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let host = address.rsplit_once(':').map_or(address.as_str(), |(host, _)| host);
        let name = ServerName::try_from(host.to_owned()).context("the webhook's address has no valid host name")?;
        Ok(Self {
            address,
            ip,
            name,
            tls: Arc::new(config).into(),
        })
    }

    /// The name still finds a Service that was made anew under another address.
    async fn dial(&self) -> anyhow::Result<TcpStream> {
        if let Some(ip) = self.ip
            && let Ok(Ok(stream)) = timeout(DIAL_TIMEOUT, TcpStream::connect(ip)).await
        {
            return Ok(stream);
        }
        Ok(timeout(DIAL_TIMEOUT, TcpStream::connect(&self.address))
            .await
            .context("no answer")??)
    }

    async fn exchange(&self, request: hyper::Request<Full<Bytes>>) -> anyhow::Result<(StatusCode, Bytes)> {
        let stream = self.dial().await?;
        stream.set_nodelay(true)?;
        let stream = self.tls.connect(self.name.clone(), stream).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, 4 << 20)
            .collect()
            .await
            .map_err(anyhow::Error::from_boxed)?;
        Ok((head.status, body.to_bytes()))
    }
}
