//! Whatever a user types stays text, and no object makes admission panic.

use std::process::Command;

use common::api::keys::Key;
use common::slurm::sbatch::{Nodes, Submission};
use common::slurm::script::{Script, Site as SlurmSite};
use common::slurm::{Job, JobName};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::site::*;

const HOSTILE: &str = r#"(\$\(touch x\)|`touch x`|; touch x|--uid=0|\n#SBATCH |[ '"\\|&*!$%\n\x00é-]|[a-z0-9:,]){1,6}"#;

/// The arguments that `sbatch` gets when the submission goes through a real shell.
fn through_the_shell(submission: &Submission) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    let site = SlurmSite {
        bin_dir: Some(dir.path().display().to_string()),
        lease_seconds: 60,
        linger: true,
    };
    let fakes = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/admission/record-arguments.sh");
    for program in ["squeue", "sbatch"] {
        std::os::unix::fs::symlink(&fakes, dir.path().join(program)).unwrap();
    }
    let command = Script::new(&site).submit_in_order(&site, 60, [submission]).as_command();
    assert!(
        Command::new("sh")
            .args(["-c", &command])
            .output()
            .unwrap()
            .status
            .success()
    );
    let recorded = std::fs::read_to_string(dir.path().join("sbatch.arguments")).unwrap();
    let mut arguments = Vec::from_iter(recorded.split_terminator('\0').map(str::to_owned));
    assert!(arguments.pop().unwrap().ends_with(&format!("/{}", submission.name)));
    arguments
}

/// Replaces the value at the `at`-th place of the tree.
fn spoil(value: &mut Value, at: &mut usize, with: &Value) {
    *at = at.wrapping_sub(1);
    match value {
        _ if *at == usize::MAX => *value = with.clone(),
        Value::Array(items) => items.iter_mut().for_each(|item| spoil(item, at, with)),
        Value::Object(map) => map.values_mut().for_each(|item| spoil(item, at, with)),
        _ => {}
    }
}

proptest! {
    #[test]
    fn a_value_is_refused_or_reaches_sbatch_as_one_argument(key in prop::sample::select(Key::ALL), value in HOSTILE) {
        let mut site = Site::new(&[]);
        site.cluster = None;
        let Ok(admitted) = site.create(&pod(&[(key.name(), &value)])) else { return Ok(()) };
        prop_assume!(!admitted.patch.is_empty());
        prop_assert!(!admitted.object["spec"]["initContainers"].to_string().contains("$("));
        let request = admitted.request();
        let name = JobName::new(request.name.as_deref().unwrap_or("pod"), "site", "uid");
        let row = format!("nonce\n7nonce|RUNNING|k8s|1|2|N/A|node1|{name}|None|");
        prop_assert_eq!(Job::parse_list(&row).into_iter().map(|job| job.name).collect::<Vec<_>>(), [name.clone()]);
        let comment = value.replace('\0', " ");
        let submission = Submission { name, pods: vec![], comment, request, nodes: Nodes::AnyBut(vec![]) };
        let arguments = through_the_shell(&submission);
        prop_assert!(arguments.iter().all(|argument| argument.starts_with("--") && !argument.starts_with("--uid")));
        prop_assert_eq!(arguments, submission.arguments());
    }

    #[test]
    fn a_spoilt_object_gets_an_answer(
        kind in "Pod|Job|CronJob|Deployment",
        spoils in prop::collection::vec((0..400usize, 0..7usize), 1..4),
    ) {
        let pod: Value = serde_saphyr::from_str(include_str!("golden/furnished.yaml")).unwrap();
        let pod = create(&pod).unwrap().object;
        let job = json!({ "metadata": pod["metadata"], "spec": { "template": pod } });
        let mut object = match kind.as_str() {
            "Pod" => pod,
            "CronJob" => json!({ "metadata": job["metadata"], "spec": { "jobTemplate": job } }),
            _ => job,
        };
        object["kind"] = kind.into();
        let odd = [Value::Null, json!([]), json!({}), json!(""), json!(u64::MAX), json!([[1]]), json!("9".repeat(30))];
        for (mut at, with) in spoils {
            spoil(&mut object, &mut at, &odd[with]);
        }
        // The answer is a refusal or a patch, and `create` fails if the patch does not apply.
        create(&object).ok();
    }
}
