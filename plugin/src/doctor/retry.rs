//! Gives a new installation time to settle.

use std::time::{Duration, Instant};

/// Long enough for a new leader to take over the lease of an earlier installation.
const SETTLING_TIME: Duration = Duration::from_secs(20);

/// For what follows a moment after `helm --wait` returns: the `caBundle`, and the Service's route to the webhook.
pub async fn retry_while<T, F: Future<Output = T>>(is_early: impl Fn(&T) -> bool, attempt: impl Fn() -> F) -> T {
    let deadline = Instant::now() + SETTLING_TIME;
    loop {
        let result = attempt().await;
        if !is_early(&result) || Instant::now() >= deadline {
            return result;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
