//! The API that shims call. A caller proves which pod it is; all else comes from the pod and from Slurm.

mod caller;
mod credentials;
mod outcome;
mod reports;
mod routes;

use hyper::StatusCode;
use runtime::http::Rejection;

pub use routes::Shims;

/// For what may work on the next try.
fn unavailable(cause: impl std::fmt::Display) -> Rejection {
    Rejection(StatusCode::SERVICE_UNAVAILABLE, format!("{cause:#}"))
}
