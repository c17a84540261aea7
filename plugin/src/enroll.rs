//! `enroll`: the line by which a user lets the cluster's pods run as them.

use anyhow::{Context, ensure};
use common::api::NAME;
use common::api::inspection::ENROLL_PATH;
use common::ssh::PublicKey;
use common::units::is_login_name;

use crate::cluster::Cluster;
use crate::output;
use crate::webhook::{self, Replica};

#[derive(Debug, clap::Args)]
pub struct EnrollArgs {
    /// The user's name on the login host.
    #[arg(id = "login", value_name = "USER")]
    user: String,
}

pub async fn run(cluster: &Cluster, EnrollArgs { user }: &EnrollArgs) -> anyhow::Result<()> {
    ensure!(
        is_login_name(user),
        "{user:?} is no login name: give the user's name on the login host"
    );
    ensure!(user != "root", "no pod runs as root: name an ordinary user");
    let text: String = webhook::get(cluster, Replica::Any, &format!("{ENROLL_PATH}?user={user}"), "").await?;
    // Written anew, so that nothing but a key can reach the user's file.
    let mut key = PublicKey::from_openssh(&text).context("the webhook's answer is no public key")?;
    key.set_comment(NAME);
    if user.contains('@') {
        output::note("USER is the name on the login host, which is often not the one in Kubernetes.");
    }
    output::note(&format!(
        "Add this line to ~{user}/.ssh/authorized_keys on the login host. Whoever administers this Kubernetes cluster \
         can then run commands as {user}. Remove it to withdraw."
    ));
    // With no `principals` option, sshd takes only a certificate that names the account itself.
    output::print(&format!("cert-authority,restrict {}\n", key.to_openssh()?))
}
