//! Maps a pod's user to a Slurm user. What only the login host knows of that user is checked before the submission.

use std::collections::BTreeMap;

use common::text::one_line;
use common::units::is_login_name;

use super::who::{User, decode, encode};
use crate::settings::Settings;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RunAs {
    pub suffix: Option<String>,
    pub names: BTreeMap<String, String>,
}

/// Why no pod may run under this login name, in words that follow it.
pub(crate) fn objection(login: &str, settings: &Settings) -> Option<&'static str> {
    let is = |other: Option<&str>| other.is_some_and(|other| other.eq_ignore_ascii_case(login));
    let objections = [
        (!is_login_name(login), "is no login name"),
        (is(Some("root")), "is a system account"),
        (is(settings.logins.site_user.as_deref()), "is the site's account"),
        (
            is(settings.logins.accounting_user.as_deref()),
            "is a Slurm operator or administrator",
        ),
    ];
    objections.into_iter().find(|(holds, _)| *holds).map(|(_, why)| why)
}

impl RunAs {
    /// No rule of `all` may list the same name for someone else, and none of the namespace's may strip another suffix.
    pub(crate) fn map<'a>(
        &self,
        user: User<'_>,
        mut all: impl Iterator<Item = (&'a str, &'a Self)>,
        mut of_namespace: impl Iterator<Item = (&'a str, &'a Self)>,
        settings: &Settings,
    ) -> Result<String, String> {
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
            let suffix = self
                .suffix
                .iter()
                .map(|suffix| format!(", and lacks the suffix {suffix:?}"));
            return refuse(format!(
                "whom slurm.runAs does not map to a Slurm user: it is not in names{}. Create the pod under your own \
                 name, or have an administrator list you",
                String::from_iter(suffix)
            ));
        };
        if let Some(why) = objection(login, settings) {
            return refuse(format!("and no pod runs as {:?}, which {why}", one_line(login)));
        }
        let listed = |(rule, other): (&str, &Self)| {
            let mut names = other.names.iter();
            let (someone, _) =
                names.find(|(someone, theirs)| theirs.eq_ignore_ascii_case(login) && **someone != name)?;
            Some(format!("and PodRule {rule} gives {login} to {someone:?}"))
        };
        let stripped = |(rule, other): (&str, &Self)| {
            let rival = other.rival_suffix(suffix)?;
            Some(format!(
                "and PodRule {rule} would give {login} to \"{login}{rival}\" too"
            ))
        };
        match all.find_map(listed).or_else(|| of_namespace.find_map(stripped)) {
            Some(clash) => refuse(format!(
                "{clash}: have an administrator list the user in slurm.runAs.names"
            )),
            None => Ok(login.to_owned()),
        }
    }

    /// Its suffix, if that is another domain than this one. Names with no suffix are taken for the same people.
    pub(crate) fn rival_suffix(&self, suffix: &str) -> Option<&str> {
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
