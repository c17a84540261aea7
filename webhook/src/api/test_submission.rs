//! Has Slurm judge a notebook's job before its pod is made. JupyterHub sees a pod that is refused, and not one that fails.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use common::Epoch;
use common::api::request::Request;
use common::slurm::reply::Answers;
use common::slurm::sbatch::{self, Nodes, Submission};
use common::slurm::script::Script;
use common::slurm::{ClusterInfo, JobName};
use parking_lot::Mutex;
use runtime::slurm::owners::OwnerError;
use tokio::sync::Semaphore;

use crate::context::Context;

/// Well within the API server's patience.
const TIMEOUT: Duration = Duration::from_secs(4);
/// A class asks for the same at once, and the API server can call us twice for a pod.
const REMEMBER_SECONDS: Epoch = 15;
const AT_ONCE: usize = 2;
/// For how long a user's check and login serve. A test starts no work.
const LOGIN_AGE: Duration = Duration::from_secs(60);

pub struct TestSubmissions {
    /// By namespace and request, when Slurm was asked and why it refused.
    recent: Mutex<HashMap<String, (Epoch, Option<String>)>>,
    turns: Arc<Semaphore>,
}

impl TestSubmissions {
    pub fn new() -> Self {
        Self {
            recent: Mutex::default(),
            turns: Arc::new(Semaphore::new(AT_ONCE)),
        }
    }

    /// Nothing if in doubt, as when Slurm is slow. The real submission then decides.
    pub async fn refusal(&self, context: &Arc<Context>, namespace: &str, request: Request) -> Option<String> {
        let key = format!("{namespace} {request:?}");
        if let Some(known) = self.recall(&key) {
            return known;
        }
        let asking = async {
            let turn = self.turns.clone().acquire_owned().await.ok()?;
            if let Some(known) = self.recall(&key) {
                return known;
            }
            let (context, namespace) = (context.clone(), namespace.to_owned());
            // A task of its own, so that a login is never dropped halfway, and a slow one keeps its turn.
            let task = tokio::spawn(async move { (ask(&context, &namespace, &request).await, turn) });
            let (refusal, _turn) = task.await.ok()?;
            self.recent.lock().insert(key.clone(), (common::now(), refusal.clone()));
            refusal
        };
        let answer = tokio::time::timeout(TIMEOUT, asking).await;
        // The API server's next call for this pod must not wait as long again.
        self.recent.lock().entry(key).or_insert((common::now(), None));
        answer.ok().flatten()
    }

    fn recall(&self, key: &str) -> Option<Option<String>> {
        let (mut recent, now) = (self.recent.lock(), common::now());
        recent.retain(|_, (at, _)| now < *at + REMEMBER_SECONDS);
        recent.get(key).map(|(_, refusal)| refusal.clone())
    }
}

/// Slurm's words for the first partition, if it refuses the job in all that the leader would try.
async fn ask(context: &Context, namespace: &str, request: &Request) -> Option<String> {
    let mut first = None;
    for partition in partitions(request, &context.slurm.cache.current()?.info) {
        let submission = Submission {
            name: JobName::new("test", "test", "only"),
            pods: Vec::new(),
            comment: namespace.to_owned(),
            request: Request {
                partition,
                ..request.clone()
            },
            nodes: Nodes::AnyBut(Vec::new()),
        };
        let fixed = ["feed_sbatch", "", "", "--test-only"].map(str::to_owned);
        let line = fixed.into_iter().chain(submission.arguments());
        let answers = match run(context, namespace, request, context.slurm.script().ask("test", line)).await {
            Err(error @ OwnerError::Forbidden(..)) => return Some(error.to_string()),
            answers => answers.ok()?,
        };
        // A test also fails where a job would only wait, as for nodes that are down.
        let words = sbatch::refusal(answers.find("test")?).filter(|it| it.to_ascii_lowercase().contains("invalid"))?;
        first.get_or_insert(format!("Slurm does not take the pod's job ({request}): {words}"));
    }
    first
}

fn partitions(request: &Request, info: &ClusterInfo) -> Vec<Option<String>> {
    let able = Vec::from_iter(info.nodes.values().filter(|node| node.could_serve(request)));
    let ours = info.fallback_partitions(request, &able);
    match request.partition.is_some() || ours.is_empty() {
        true => vec![request.partition.clone()],
        false => ours.iter().map(|it| Some(it.name.clone())).collect(),
    }
}

async fn run(context: &Context, namespace: &str, request: &Request, script: Script) -> Result<Answers, OwnerError> {
    let slurm = &context.slurm;
    let Some(user) = &request.user else {
        return Ok(slurm.pool(&slurm.logins.of(namespace)?).run(script).await?);
    };
    slurm.verify_owner(namespace, user, LOGIN_AGE).await?;
    slurm.owners.run(user, script, LOGIN_AGE).await
}
