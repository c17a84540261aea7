//! Maps a pod's user to a Slurm user. What only the login host knows of that user is checked before the submission.

use std::collections::BTreeMap;

use common::text::one_line;
use common::units::is_login_name;

use super::Rule;
use super::who::{User, decode, encode};
use crate::config::Settings;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RunAs {
    pub suffix: Option<String>,
    pub names: BTreeMap<String, String>,
}

/// Why no pod may run under this login name, in words that follow it.
pub fn objection(login: &str, settings: &Settings) -> Option<&'static str> {
    let is = |other: Option<&str>| other.is_some_and(|other| other.eq_ignore_ascii_case(login));
    let objections = [
        (!is_login_name(login), "is no login name"),
        (is(Some("root")), "is a system account"),
        (
            is(settings.webhook_ssh_destination.as_ref().map(|it| it.user.as_str())),
            "is the site's account",
        ),
        (
            is(settings.accounting.ssh_user.as_deref()),
            "is a Slurm operator or administrator",
        ),
    ];
    objections.into_iter().find(|(holds, _)| *holds).map(|(_, why)| why)
}

impl RunAs {
    /// `others` is all the rules of the pod's namespace, which must not give the same name to someone else.
    pub fn map(&self, user: User<'_>, others: &[&Rule], settings: &Settings) -> Result<String, String> {
        let name = self.plain_name(user);
        let refuse = |why: String| Err(format!("the pod's user is {:?}, {why}", one_line(&name)));
        if let Some(login) = self.names.get(&name) {
            return Ok(login.clone());
        }
        let Some((suffix, login)) = self
            .suffix
            .as_ref()
            .and_then(|it| Some((it, name.strip_suffix(it.as_str())?)))
        else {
            return refuse("whom slurm.runAs does not map to a Slurm user: create it under your own name".into());
        };
        if let Some(why) = objection(login, settings) {
            return refuse(format!("and no pod runs as {:?}, which {why}", one_line(login)));
        }
        let clash = |rule: &&Rule| {
            let (other, rule) = (rule.run_as.as_ref()?, &rule.name);
            let mut names = other.names.iter();
            match names.find(|(someone, theirs)| theirs.eq_ignore_ascii_case(login) && **someone != name) {
                Some((someone, _)) => Some(format!("and PodRule {rule} gives {login} to {someone:?}")),
                None => other
                    .rival_suffix(suffix)
                    .map(|it| format!("and PodRule {rule} would give {login} to \"{login}{it}\" too")),
            }
        };
        match others.iter().find_map(clash) {
            Some(clash) => refuse(format!(
                "{clash}: have an administrator list the user in slurm.runAs.names"
            )),
            None => Ok(login.to_owned()),
        }
    }

    /// Its suffix, if that is another domain than this one. Names with no suffix are taken for the same people.
    pub fn rival_suffix(&self, suffix: &str) -> Option<&str> {
        self.suffix
            .as_deref()
            .filter(|own| !own.is_empty() && !suffix.is_empty() && *own != suffix)
    }

    fn plain_name(&self, user: User<'_>) -> String {
        match user {
            User::Authenticated(creator) => creator.username.clone(),
            User::Annotated(name) => name.to_owned(),
            User::Labelled(label) => {
                let listed = self.names.keys().find(|name| *name == label || encode(name) == label);
                listed
                    .cloned()
                    .or_else(|| decode(label))
                    .unwrap_or_else(|| label.to_owned())
            }
        }
    }
}
