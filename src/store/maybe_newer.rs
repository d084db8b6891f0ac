//! Reads a text column as a [`MaybeNewer`].

use serde::de::DeserializeOwned;
use sqlx::{
    Decode, Postgres, Type,
    error::BoxDynError,
    postgres::{PgHasArrayType, PgTypeInfo, PgValueRef},
};

use crate::model::MaybeNewer;

impl<T> Type<Postgres> for MaybeNewer<T> {
    fn type_info() -> PgTypeInfo {
        <str as Type<Postgres>>::type_info()
    }
}

impl<T> PgHasArrayType for MaybeNewer<T> {
    fn array_type_info() -> PgTypeInfo {
        String::array_type_info()
    }
}

impl<'r, T: DeserializeOwned> Decode<'r, Postgres> for MaybeNewer<T> {
    fn decode(value: PgValueRef<'r>) -> Result<Self, BoxDynError> {
        Ok(value.as_str()?.into())
    }
}
