//! Imports point down only. `docs/architecture.md` explains the layers.
#![cfg(test)]

use std::fs;
use std::path::Path;

use regex::Regex;

/// The top layer first. A module may import those of later layers, and none of its own.
type Layers = &'static [&'static [&'static str]];

const WEBHOOK: Layers = &[
    &["app", "cli"],
    &["api"],
    &[
        "controllers::jobs",
        "controllers::accounting",
        "controllers::minicluster",
        "controllers::node_labels",
        "controllers::registration",
        "controllers::renewal",
        "controllers::taint",
    ],
    &["context"],
    &["admission"],
    &["rules"],
    &["podspec"],
    &["slurm", "tls", "http"],
    &["k8s", "config", "metrics", "readiness"],
];
const COMMON: Layers = &[
    &["k8s"],
    &["slurm"],
    &["api"],
    &["ssh", "gpus"],
    &["units"],
    &["backoff", "callers", "clock", "text"],
];
/// Files that only gather other modules.
const UNLAYERED: [&str; 2] = ["main", "controllers"];
/// What `common` exports at its root, from `clock`.
const AT_THE_ROOT: [&str; 2] = ["Epoch", "now"];

/// The layer and the name of the module that a path is in.
fn place(layers: Layers, path: &str) -> Option<(usize, &'static str)> {
    let holds = |module: &&str| format!("{path}::").starts_with(&format!("{module}::"));
    layers
        .iter()
        .enumerate()
        .find_map(|(layer, modules)| Some((layer, modules.iter().copied().find(holds)?)))
}

/// Every path in the source that starts at `crate` or `super`, from the crate's root.
fn imports(module: &str, source: &str) -> Vec<String> {
    let path = Regex::new(r"\b(crate::|(?:super::)+)((?:\w+::)*)(\w+|\{[^;]*\})").unwrap();
    let (code, tests) = source.split_once("\nmod tests {").unwrap_or((source, ""));
    let mut found = Vec::new();
    for (module, text) in [(module.to_owned(), code), (format!("{module}::tests"), tests)] {
        // The old names are the one exception, and are marked as such.
        for (_, [start, middle, last]) in path.captures_iter(text).map(|it| it.extract()) {
            let parents = if start == "crate::" {
                usize::MAX
            } else {
                start.matches("super").count()
            };
            let mut base: Vec<_> = module.split_terminator("::").map(|name| format!("{name}::")).collect();
            base.truncate(base.len().saturating_sub(parents));
            let names = last
                .trim_matches(['{', '}'])
                .split(',')
                .map(str::trim)
                .filter(|name| !name.is_empty());
            found.extend(names.map(|name| format!("{}{middle}{name}", base.concat())));
        }
    }
    found
}

fn wrong_imports(layers: Layers, module: &str, source: &str) -> Vec<String> {
    let Some((layer, name)) = place(layers, module) else {
        return Vec::from_iter((!UNLAYERED.contains(&module)).then(|| format!("{module} is in no layer")));
    };
    let is_allowed = |import: &String| match place(layers, import) {
        Some((other_layer, other)) => other_layer > layer || other == name,
        None => AT_THE_ROOT.contains(&import.as_str()),
    };
    imports(module, source)
        .into_iter()
        .filter(|import| !is_allowed(import))
        .map(|import| format!("{module} imports {import}"))
        .collect()
}

fn check(layers: Layers, root: &Path, path: &Path) -> Vec<String> {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| check(layers, root, &entry.unwrap().path()))
            .collect();
    }
    let file = path.strip_prefix(root).unwrap().to_str().unwrap();
    let Some(stem) = file.strip_suffix(".rs").filter(|stem| *stem != "lib") else {
        return Vec::new();
    };
    wrong_imports(
        layers,
        &stem.trim_end_matches("/mod").replace('/', "::"),
        &fs::read_to_string(path).unwrap(),
    )
}

#[test]
fn imports_point_down_only() {
    for (layers, source) in [(WEBHOOK, "src"), (COMMON, "../common/src")] {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
        assert_eq!(check(layers, &root, &root), [""; 0]);
    }
}

#[test]
fn an_import_that_points_up_or_sideways_is_found_however_it_is_written() {
    for (module, source) in [
        ("rules::set", "use crate::context::Context;"),
        ("rules::set", "use crate::{\n    config,\n    admission::Denial,\n};"),
        ("rules::set", "fn f() { super::super::admission::decide() }"),
        ("slurm", "use crate::tls;"),
        ("controllers::jobs", "use super::accounting::run;"),
        ("controllers::jobs::plan", "use crate::controllers::{accounting, jobs};"),
        ("k8s", "use crate::cluster::Pod;"),
        ("newcomer", ""),
    ] {
        assert_eq!(wrong_imports(WEBHOOK, module, source).len(), 1, "{module}: {source}");
    }
}

#[test]
fn the_plugin_does_not_link_the_webhook() {
    assert!(!include_str!("../../plugin/Cargo.toml").contains("webhook"));
}
