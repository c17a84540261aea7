//! Limits how often costly work runs, however many callers ask for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinError;
use tokio::time::{Instant, sleep_until};

/// Between two looks at Slurm for one question, however many callers ask it.
pub const PAUSE: Duration = Duration::from_secs(2);

pub struct Throttled<T> {
    pause: Duration,
    last: Arc<Mutex<Option<Run<T>>>>,
}

struct Run<T> {
    began: Instant,
    next_at: Instant,
    result: Arc<T>,
}

impl<T: Send + Sync + 'static> Throttled<T> {
    pub fn new(pause: Duration) -> Self {
        Self {
            pause,
            last: Arc::default(),
        }
    }

    /// The result of a run that began after this call. Callers that wait together share one.
    pub async fn fresh(&self, work: impl Future<Output = T> + Send + 'static) -> Result<Arc<T>, JoinError> {
        let (asked, pause) = (Instant::now(), self.pause);
        let mut last = self.last.clone().lock_owned().await;
        match &*last {
            Some(run) if run.began > asked => return Ok(run.result.clone()),
            Some(run) => sleep_until(run.next_at).await,
            None => {}
        }
        // In a task, so that a caller who hangs up does not free the next one from the pause.
        let run = async move {
            let began = Instant::now();
            let result = Arc::new(work.await);
            // A controller that is slow to answer is asked less often.
            let next_at = Instant::now() + began.elapsed().clamp(pause, 5 * pause);
            *last = Some(Run {
                began,
                next_at,
                result: result.clone(),
            });
            result
        };
        tokio::spawn(run).await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    const PAUSE: Duration = Duration::from_millis(30);

    #[tokio::test]
    async fn a_crowd_shares_one_run_and_a_later_caller_gets_a_new_one() {
        let (paced, runs) = (Throttled::new(PAUSE), Arc::new(AtomicU32::new(0)));
        let ask = async || {
            let runs = runs.clone();
            *paced
                .fresh(async move { runs.fetch_add(1, Ordering::Relaxed) })
                .await
                .unwrap()
        };
        assert_eq!(ask().await, 0);
        assert_eq!(futures::future::join_all((0..100).map(|_| ask())).await, [1; 100]);
        assert_eq!(ask().await, 2);
    }

    #[tokio::test]
    async fn hanging_up_does_not_skip_the_pause() {
        let (paced, start) = (Throttled::new(PAUSE), Instant::now());
        let (began, has_begun) = tokio::sync::oneshot::channel();
        let slow = async move {
            began.send(()).unwrap();
            tokio::time::sleep(PAUSE).await;
            Instant::now()
        };
        tokio::select! {
            _ = paced.fresh(slow) => {}
            _ = has_begun => {}
        }
        assert!(*paced.fresh(async { Instant::now() }).await.unwrap() >= start + 2 * PAUSE);
    }
}
