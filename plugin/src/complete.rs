//! Completions, in the protocol by which kubectl asks a plugin: one candidate a line, then a directive.

use std::time::Duration;

use clap::{Arg, CommandFactory};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::ListParams;
use kube::{Api, Resource, ResourceExt};

use crate::cli::Cli;
use crate::cluster::{self, Cluster, Target};
use crate::output;

const WITH_FILES: &str = ":0\n";
const NO_FILES: &str = ":4\n";

#[derive(Debug, PartialEq, Eq)]
enum Wanted {
    /// Each may be followed by a tab and its description.
    Words(Vec<String>),
    Files,
    Pods,
    Nodes,
    Namespaces,
    Contexts,
}

/// The last of the words is the one being typed.
pub async fn run(typed: &[String]) -> anyhow::Result<()> {
    let (current, before) = typed
        .split_last()
        .map_or(("", &[][..]), |(last, before)| (last.as_str(), before));
    // A shell completes the value of `--flag=VALUE` by itself.
    let flag_and_value = current.split_once('=').filter(|_| current.starts_with('-'));
    let (flag, current) = flag_and_value.map_or((None, current), |(flag, value)| (Some(flag), value));
    let before: Vec<_> = before.iter().map(String::as_str).chain(flag).collect();
    let (wanted, target) = understand(&before, current);
    let candidates = match wanted {
        Wanted::Files => return output::print(WITH_FILES),
        Wanted::Words(words) => words,
        Wanted::Contexts => cluster::kubeconfig(&target)
            .into_iter()
            .flat_map(|file| file.contexts)
            .map(|context| context.name)
            .collect(),
        Wanted::Pods => names(&target, Cluster::namespaced::<Pod>).await,
        Wanted::Nodes => names(&target, Cluster::all::<Node>).await,
        Wanted::Namespaces => names(&target, Cluster::all::<Namespace>).await,
    };
    let lines = candidates
        .iter()
        .filter(|word| word.starts_with(current))
        .flat_map(|word| [word, "\n"]);
    output::print(&lines.chain([NO_FILES]).collect::<String>())
}

/// None, if the cluster is slow or says no: a completion has nowhere to complain.
async fn names<K>(target: &Target, api: fn(&Cluster) -> Api<K>) -> Vec<String>
where
    K: Resource + Clone + std::fmt::Debug + serde::de::DeserializeOwned,
{
    let list = async {
        let api = api(&Cluster::connect(target).await.ok()?);
        api.list_metadata(&ListParams::default()).await.ok()
    };
    let list = tokio::time::timeout(Duration::from_secs(3), list).await.ok().flatten();
    list.iter().flatten().map(ResourceExt::name_any).collect()
}

fn understand(before: &[&str], current: &str) -> (Wanted, Target) {
    let mut root = Cli::command();
    root.build();
    let mut target = Target {
        injector_namespace: common::api::NAME.into(),
        ..Target::default()
    };
    let (mut command, mut open, mut has_operand) = (&root, None::<&Arg>, false);
    for word in before {
        let (name, attached) = word.split_once('=').unzip();
        let name = name.unwrap_or(word);
        let is_named = |flag: &&Arg| spellings(flag).any(|spelling| spelling == name);
        let (flag, value) = match open.take() {
            Some(flag) => (Some(flag), Some(*word)),
            None => (command.get_arguments().find(is_named), attached),
        };
        match (flag.filter(|flag| flag.get_action().takes_values()), value) {
            (Some(flag), Some(value)) => remember(&mut target, flag, value),
            (Some(flag), None) => open = Some(flag),
            _ if word.starts_with('-') => {}
            _ => match command.find_subcommand(word) {
                Some(inner) => command = inner,
                None => has_operand = true,
            },
        }
    }
    let described = |word: String, about: Option<&clap::builder::StyledStr>| {
        about.map_or_else(|| word.clone(), |about| format!("{word}\t{about}"))
    };
    let wanted = match (open.map(|flag| (flag.get_id().as_str(), flag)), command.get_name()) {
        (Some(("namespace" | "injector_namespace", _)), _) => Wanted::Namespaces,
        (Some(("context", _)), _) => Wanted::Contexts,
        (Some(("filename" | "kubeconfig", _)), _) => Wanted::Files,
        (Some(("node", _)), _) => Wanted::Nodes,
        (Some((_, flag)), _) => Wanted::Words(
            flag.get_possible_values()
                .iter()
                .map(|value| value.get_name().to_owned())
                .collect(),
        ),
        _ if current.starts_with('-') => {
            let each = |flag: &Arg| {
                spellings(flag)
                    .map(|word| described(word, flag.get_help()))
                    .collect::<Vec<_>>()
            };
            Wanted::Words(command.get_arguments().flat_map(each).collect())
        }
        (_, "why") if !has_operand => Wanted::Pods,
        (_, "nodes") => Wanted::Nodes,
        _ => Wanted::Words(
            command
                .get_subcommands()
                .map(|inner| described(inner.get_name().into(), inner.get_about()))
                .collect(),
        ),
    };
    (wanted, target)
}

fn spellings(flag: &Arg) -> impl Iterator<Item = String> + use<> {
    flag.get_long()
        .map(|long| format!("--{long}"))
        .into_iter()
        .chain(flag.get_short().map(|short| format!("-{short}")))
}

/// Keeps the flags that say where to look names up.
fn remember(target: &mut Target, flag: &Arg, value: &str) {
    match flag.get_id().as_str() {
        "namespace" => target.namespace = Some(value.into()),
        "kubeconfig" => target.kubeconfig = Some(value.into()),
        "context" => target.context = Some(value.into()),
        "cluster" => target.cluster = Some(value.into()),
        "user" => target.user = Some(value.into()),
        "as_user" => target.as_user = Some(value.into()),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(before: &[&str], current: &str) -> Vec<String> {
        let Wanted::Words(words) = understand(before, current).0 else {
            panic!("not words after {before:?}")
        };
        words
            .iter()
            .map(|word| word.split('\t').next().unwrap().to_owned())
            .collect()
    }

    #[test]
    fn commands_flags_and_formats_come_from_the_definition() {
        assert_eq!(
            words(&[], "")[..7],
            ["queue", "nodes", "why", "history", "enroll", "render", "doctor"]
        );
        assert_eq!(words(&["queue", "-A", "-o"], ""), ["wide", "json", "yaml"]);
        assert!(
            ["--watch", "-n"]
                .iter()
                .all(|flag| words(&["queue"], "-").contains(&(*flag).to_owned()))
        );
        assert_eq!(understand(&["render", "-f"], "").0, Wanted::Files);
    }

    #[test]
    fn one_pod_is_looked_up_in_the_namespace_that_was_typed() {
        for before in [&["why", "-n", "queue"][..], &["--namespace=queue", "why"]] {
            let (wanted, target) = understand(before, "");
            assert_eq!((wanted, target.namespace.as_deref()), (Wanted::Pods, Some("queue")));
        }
        assert!(words(&["why", "train"], "").is_empty());
    }
}
