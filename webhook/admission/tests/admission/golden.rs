//! From each pod in `golden/` to its patch. `make golden` refreshes the patches.

use serde_json::Value;

use crate::site::create;

#[test]
fn each_pod_gets_its_patch_and_a_second_admission_changes_nothing() {
    let dir = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/admission/golden");
    let files = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pods: Vec<_> = files
        .filter(|path| path.extension().is_some_and(|extension| extension == "yaml"))
        .collect();
    assert!(!pods.is_empty());
    for path in pods {
        let pod: Value = serde_saphyr::from_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
        let admitted = create(&pod).unwrap();
        let lines = admitted
            .warnings
            .iter()
            .cloned()
            .chain(admitted.patch.iter().map(Value::to_string));
        let text = Vec::from_iter(lines)
            .join("\n")
            .replace(concat!("shim:", env!("CARGO_PKG_VERSION")), "shim:VERSION");
        insta::with_settings!({ snapshot_path => &dir, prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(path.file_stem().unwrap().to_str().unwrap(), text);
        });
        assert_eq!(create(&admitted.object).unwrap().object, admitted.object, "{path:?}");
    }
}
