//! The two ways to install a version that `run.sh` has built.

use serde_json::json;
use slurm_injector_tests::*;

const DESTINATION: &str = "k8s@login.lab.example";

#[derive(Clone, Copy, PartialEq)]
pub struct Version(&'static str);

pub const RELEASED: Version = Version("77a9da5");
pub const NEXT: Version = Version("next");

impl Version {
    pub fn directory(self) -> String {
        format!("target/upgrade/{}", self.0)
    }

    fn registry(self) -> String {
        format!("lab.local/{}", self.0)
    }

    /// The release is installed with its default, which is no agent.
    fn has_agent(self) -> bool {
        self != RELEASED
    }

    pub fn apply_crds(self) {
        run(&format!(
            "set -e; kubectl apply --server-side --force-conflicts -f {}/deploy/crds.yaml
            kubectl wait crds --all --for condition=Established",
            self.directory()
        ));
    }

    /// The namespace and the site's Secret must exist. The settings are the first version's.
    pub fn install_by_manifests(self) {
        self.apply_crds();
        let (registry, node) = (self.registry(), agent::NODE);
        run(&format!(
            r#"set -eo pipefail; cd {}
            fill() {{
              sed -e 's/<SSH Destination>/{DESTINATION}/' -e 's/<SSH Port>/22/' \
                -e 's|{NAME}\(/[a-z]*\):[0-9][0-9.]*$|{registry}\1:0|' "$1"
            }}
            kubectl -n {NAME} get configmap {NAME}-settings ||
              kubectl -n {NAME} create configmap {NAME}-settings --from-env-file settings.env
            fill deploy/app.yaml | kubectl apply -f deploy/flux-operator-api -f -
            kubectl -n {NAME} rollout status deployment/{NAME} --timeout 120s
            kubectl apply -f deploy/webhooks.yaml
            {} || exit 0
            fill deploy/agent.yaml | kubectl create --dry-run=client -o json -f - |
              jq '(select(.kind == "DaemonSet") | .spec.template.spec.nodeSelector) = {{"kubernetes.io/hostname": "{node}"}}' |
              kubectl apply -f -"#,
            self.directory(),
            self.has_agent()
        ));
    }

    pub fn install_by_helm(self) {
        self.apply_crds();
        let values = json!({
            "image": { "registry": self.registry(), "tag": "0" },
            "ssh": { "destination": DESTINATION, "enroll": true },
            "agent": { "nodeSelector": { "kubernetes.io/hostname": agent::NODE } },
            "settings": {
                "lease": "10s",
                "accounting": true, "accounting-ssh-user": "k8sadmin", "accounting-namespaces": "accounting-*",
            },
        });
        let command = format!(
            "helm upgrade --install {NAME} {}/deploy/chart -n {NAME} --create-namespace --wait --timeout 120s \
                --reset-then-reuse-values --set-file ssh.privateKey=/lab/id_rsa --values -",
            self.directory()
        );
        with_input("head", &command, &values.to_string()).unwrap();
    }

    /// Waits until the replicas, any agent and new pods' shims are all of this version.
    pub fn await_service(self, lab: &Lab) {
        webhook::settle();
        let image = || lab.dry_run(&pod("probe")).json()["spec"]["initContainers"][0]["image"].take();
        until("pods get that version's shim", image, |image| {
            *image == format!("{}/shim:0", self.registry())
        });
        let images = || {
            run(&format!(
                "kubectl -n {NAME} get pods -o 'jsonpath={{..spec.containers[*].image}}'"
            ))
        };
        until("two replicas and any agent are left", images, |images| {
            images.split(' ').count() == 2 + usize::from(self.has_agent())
                && images.split(' ').all(|image| image.starts_with(&self.registry()))
        });
        if !self.has_agent() {
            return;
        }
        run(&format!(
            "kubectl -n {NAME} rollout status daemonset/{NAME}-agent --timeout 120s"
        ));
        until("the agent's node is labelled", agent::is_labelled, |is| *is);
    }
}
