//! Values that a newer version may have stored. Versions share a database during an upgrade.

use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IntoDeserializer, value},
};

/// A variant of the enum `T`, or the name of a variant that this version does not have.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum MaybeNewer<T> {
    Known(T),
    Newer(String),
}

impl<T: Copy> MaybeNewer<T> {
    pub fn known(&self) -> Option<T> {
        match self {
            Self::Known(value) => Some(*value),
            Self::Newer(_) => None,
        }
    }
}

impl<T: DeserializeOwned> From<&str> for MaybeNewer<T> {
    fn from(name: &str) -> Self {
        let known: Result<T, value::Error> = T::deserialize(name.into_deserializer());
        known.map_or_else(|_| Self::Newer(name.to_owned()), Self::Known)
    }
}
