//! `secret_env`: the file names environment variables, and never holds a secret itself.

use super::{Mistake, require};
use crate::model::signature::Secret;

/// Commands that sign and verify nothing should not need the secrets in their environment.
#[derive(Clone, Copy, PartialEq)]
pub enum Secrets {
    Read,
    Skip,
}

impl Secrets {
    pub(super) fn read(
        self,
        names: &[String],
        parse: fn(&str) -> Result<Secret, &'static str>,
    ) -> Result<Vec<Secret>, Mistake> {
        require(!names.is_empty(), "secret_env", "must name an environment variable")?;
        names
            .iter()
            .filter(|_| self == Self::Read)
            .map(|name| variable("secret_env", name, parse))
            .collect()
    }
}

/// Reads the environment variable that a setting names.
pub(super) fn variable<T>(
    setting: &str,
    name: &str,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<T, Mistake> {
    // Anything else may be the secret itself, pasted in by mistake, and is not repeated.
    let looks_like_a_name =
        name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    let variable = if looks_like_a_name { name } else { "that it names" };
    let value = match std::env::var(name) {
        Err(std::env::VarError::NotUnicode(_)) => Err("is not UTF-8"),
        Ok(value) if !value.trim().is_empty() => parse(value.trim().trim_start_matches('\u{feff}')),
        _ => Err("is not set"),
    };
    value.map_err(|reason| {
        Mistake::new(setting, format!("the environment variable {variable} {reason}"))
    })
}
