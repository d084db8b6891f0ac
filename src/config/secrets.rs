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
        let read = |name: &String| {
            // Anything else may be the secret itself, pasted in by mistake, and is not repeated.
            let looks_like_a_name =
                name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
            let variable = if looks_like_a_name { name } else { "that it names" };
            let value = std::env::var(name).unwrap_or_default();
            let secret =
                if value.trim().is_empty() { Err("is not set") } else { parse(value.trim()) };
            secret.map_err(|reason| {
                Mistake::new("secret_env", format!("the environment variable {variable} {reason}"))
            })
        };
        names.iter().filter(|_| self == Self::Read).map(read).collect()
    }
}
