//! The client of the API server, and what its errors mean.

/// Whether the object has changed or gone since we read it.
pub fn is_outdated(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if [404, 409].contains(&status.code))
}
