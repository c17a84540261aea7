//! Asks each agent whether it can hold pods. Its readiness does not tell, since no node may keep a rollout waiting.

use std::collections::BTreeMap;
use std::time::Duration;

use common::api::agent::{PORT, STATUS_PATH, Status};
use common::api::inspection::can_hold_pods;
use common::k8s::Items;
use futures::future::join_all;
use kube::Client;
use runtime::k8s::Mirror;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::agents::AgentPod;

/// The pause doubles from the first to the second while an agent's answer stays the same.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// At most so many agents are asked together, and then none for `ROUND_PAUSE`.
const AT_ONCE: usize = 16;
const ROUND_PAUSE: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(3);

/// By the name of each agent's pod that is Ready and has been asked: whether it can hold pods.
pub type Verdicts = BTreeMap<String, bool>;

#[derive(Debug, Clone, Copy)]
struct Heard {
    works: bool,
    pause: Duration,
    at: Instant,
}

impl Heard {
    /// No answer changes nothing, and an agent that has never answered counts as working.
    fn after(before: Option<Self>, answer: Option<&Status>, at: Instant) -> Self {
        let works = answer.map_or(before.is_none_or(|before| before.works), can_hold_pods);
        let unchanged = before.filter(|before| before.works == works);
        let pause = unchanged.map_or(SHORTEST_PAUSE, |before| (2 * before.pause).min(LONGEST_PAUSE));
        Self { works, pause, at }
    }
}

/// The agents to ask now: the new ones, and then those that have been due the longest.
fn due<'a>(ready: &[&'a str], heard: &BTreeMap<String, Heard>, now: Instant) -> Vec<&'a str> {
    let times = ready
        .iter()
        .map(|name| (heard.get(*name).map(|it| it.at + it.pause), *name));
    let mut due = Vec::from_iter(times.filter(|(time, _)| time.is_none_or(|time| time <= now)));
    due.sort_unstable();
    due.into_iter().take(AT_ONCE).map(|(_, name)| name).collect()
}

fn ready(agents: &Items<AgentPod>) -> Vec<&str> {
    let ready = agents.values().filter(|agent| agent.is_ready);
    // The mirror is in the order of the names.
    ready.map(|agent| agent.name.as_str()).collect()
}

/// Never returns.
pub async fn follow(client: &Client, agents: &Mirror<AgentPod>, verdicts: &watch::Sender<Verdicts>) {
    let mut heard = BTreeMap::<String, Heard>::new();
    loop {
        let agents = agents.filled().await;
        let ready = ready(&agents);
        heard.retain(|name, _| ready.binary_search(&name.as_str()).is_ok());
        let names = due(&ready, &heard, Instant::now());
        let answers = join_all(names.iter().map(|name| ask(client, name))).await;
        for (name, answer) in names.into_iter().zip(answers) {
            let before = heard.get(name).copied();
            heard.insert(name.to_owned(), Heard::after(before, answer.as_ref(), Instant::now()));
        }
        let latest = Verdicts::from_iter(heard.iter().map(|(name, heard)| (name.clone(), heard.works)));
        if *verdicts.borrow() != latest {
            verdicts.send_replace(latest);
        }
        sleep(ROUND_PAUSE).await;
    }
}

async fn ask(client: &Client, pod: &str) -> Option<Status> {
    let namespace = client.default_namespace();
    let url = format!("/api/v1/namespaces/{namespace}/pods/{pod}:{PORT}/proxy{STATUS_PATH}");
    let call = async {
        let request = hyper::Request::get(url).body(Vec::new())?;
        anyhow::Ok(timeout(TIMEOUT, client.request(request)).await??)
    };
    let failed = |error: &anyhow::Error| tracing::debug!("Cannot ask the agent {pod}: {error:#}");
    call.await.inspect_err(failed).ok()
}

#[cfg(test)]
mod tests {
    use common::api::agent::ProblemReport;

    use super::*;

    fn with_problem(is_fatal: bool) -> Status {
        let problem = ProblemReport {
            is_fatal,
            ..ProblemReport::default()
        };
        Status {
            runtime: None,
            has_cdi: false,
            problems: vec![problem],
        }
    }

    #[test]
    fn only_a_fatal_problem_counts_and_no_answer_changes_nothing() {
        let (fatal, slight) = (with_problem(true), with_problem(false));
        let mut heard = None;
        let seen = [None, Some(&fatal), None, Some(&slight), None, None, None, None, None].map(|answer| {
            let now = *heard.insert(Heard::after(heard, answer, Instant::now()));
            (now.works, now.pause.as_secs())
        });
        assert_eq!(seen[..4], [(true, 2), (false, 2), (false, 4), (true, 2)]);
        assert_eq!(seen[7..], [(true, 32), (true, 60)]);
    }

    #[test]
    fn a_round_asks_few_agents_and_a_new_one_first() {
        let (start, names) = (Instant::now(), Vec::from_iter((0..100).map(|n| n.to_string())));
        let ready = Vec::from_iter(names.iter().map(String::as_str));
        let asked = names[..99]
            .iter()
            .map(|name| (name.clone(), Heard::after(None, None, start)));
        let heard = asked.collect();
        assert_eq!(due(&ready, &heard, start), ["99"]);
        let later = due(&ready, &heard, start + LONGEST_PAUSE);
        assert_eq!((later.len(), later[0]), (AT_ONCE, "99"));
    }
}
