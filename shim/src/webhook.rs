//! The shim's two calls to the webhook.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use common::protocol::{CREDENTIALS_PATH, CredentialsRequest, CredentialsResponse, REPORT_PATH, Report};
use common::text::one_line;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{AUTHORIZATION, HOST};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::Serialize;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

const DIAL: Duration = Duration::from_secs(3);
const CALL: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Webhook {
    address: String,
    ip: Option<SocketAddr>,
    name: ServerName<'static>,
    tls: TlsConnector,
}

impl Webhook {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but kube and russh use it already")]
    pub fn new(address: String, ip: Option<SocketAddr>, authority: &str) -> anyhow::Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority.as_bytes()).flatten());
        let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        let host = address.rsplit_once(':').map_or(address.as_str(), |(host, _)| host);
        let name = ServerName::try_from(host.to_owned()).context("the webhook's address has no valid host name")?;
        Ok(Self { address, ip, name, tls: Arc::new(config).into() })
    }

    pub async fn credentials(&self, public_key: String) -> anyhow::Result<CredentialsResponse> {
        let body = self.post(CREDENTIALS_PATH, &CredentialsRequest { public_key }).await?;
        serde_json::from_slice(&body).context("cannot read the webhook's answer")
    }

    pub async fn report(&self, report: &Report) -> anyhow::Result<()> {
        self.post(REPORT_PATH, report).await.map(drop)
    }

    async fn post(&self, path: &str, message: &impl Serialize) -> anyhow::Result<Bytes> {
        let request = hyper::Request::post(path)
            .header(HOST, &self.address)
            .header(AUTHORIZATION, format!("Bearer {}", crate::pod::token()?.trim()))
            .body(Full::new(Bytes::from(serde_json::to_vec(message)?)))?;
        let exchange = timeout(CALL, self.exchange(request)).await.context("no answer").flatten();
        let (status, body) = exchange.with_context(|| {
            format!("cannot reach the webhook at {} (is it up, and does a NetworkPolicy allow it?)", self.address)
        })?;
        if !status.is_success() {
            bail!("the webhook says: {}", one_line(&String::from_utf8_lossy(&body)));
        }
        Ok(body)
    }

    /// The name still finds a Service that was made anew under another address.
    async fn dial(&self) -> anyhow::Result<TcpStream> {
        if let Some(ip) = self.ip
            && let Ok(Ok(stream)) = timeout(DIAL, TcpStream::connect(ip)).await
        {
            return Ok(stream);
        }
        Ok(timeout(DIAL, TcpStream::connect(&self.address)).await.context("no answer")??)
    }

    async fn exchange(&self, request: hyper::Request<Full<Bytes>>) -> anyhow::Result<(hyper::StatusCode, Bytes)> {
        let stream = self.dial().await?;
        stream.set_nodelay(true)?;
        let stream = self.tls.connect(self.name.clone(), stream).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, 4 << 20).collect().await.map_err(anyhow::Error::from_boxed)?;
        Ok((head.status, body.to_bytes()))
    }
}
