//! The port on which shims call, and the plugin asks.

use std::net::IpAddr;
use std::sync::Arc;

use jobs::calls::Shims;
use runtime::http::{Handler, RateLimiter, Request, Response, Server};
use runtime::metrics::METRICS;
use tokio::time::Instant;

use super::inspection::Inspection;
use crate::context::Context;

struct Port {
    /// Generous, since all pods of a node may come from its address.
    by_address: RateLimiter<IpAddr>,
    shims: Shims,
    inspection: Inspection,
}

impl Handler for Port {
    /// So that the limit on connections is one on requests too.
    const KEEP_ALIVE: bool = false;

    fn admits(&self, peer: IpAddr) -> bool {
        let admitted = self.by_address.allows(peer, Instant::now());
        METRICS.shim_calls.of("dropped").inc_by((!admitted).into());
        admitted
    }

    async fn handle(&self, request: Request) -> Response {
        if let Some(answer) = self.inspection.route(&request).await {
            return answer.unwrap_or_else(Response::from);
        }
        let response = self.shims.answer(request).await.unwrap_or_else(Response::from);
        METRICS.shim_calls.of(response.status().as_str()).inc();
        response
    }
}

pub async fn serve(server: Server, context: Arc<Context>) -> anyhow::Result<()> {
    let tls = context.serving.shims.acceptor()?;
    let port = Port {
        by_address: RateLimiter::new(10.0, 100.0),
        shims: Shims::new(context.jobs.clone()),
        inspection: Inspection::new(context),
    };
    server.serve(Some(tls), port).await;
    Ok(())
}
