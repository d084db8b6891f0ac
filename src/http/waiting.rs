//! `?wait=…&timeout=…`

use std::time::Duration;

use serde::Deserialize;
use utoipa::IntoParams;

use super::{Api, Problem, connection, extract::seconds};
use crate::{
    model::{Invalid, lenient, limits},
    observe::waiting::{Goal, Waiter},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Answer once the message gets there or ends, or at the timeout with the status it has.
    #[param(inline)]
    #[serde(default, deserialize_with = "lenient::optional_word")]
    pub wait: Option<Goal>,
    /// In seconds; 30 if absent.
    #[param(minimum = 0, maximum = 120)]
    pub timeout: Option<f64>,
}

impl Wait {
    /// Called before anything is stored, so that a refusal leaves nothing in doubt.
    pub fn join<'a>(&self, api: &'a Api) -> Result<Option<Waiter<'a>>, Problem> {
        match (self.wait, seconds("timeout", self.timeout, limits::WAIT)?) {
            (None, None) => Ok(None),
            (None, Some(_)) => Err(Invalid::field("timeout", "applies only with `wait`").into()),
            (Some(goal), timeout) => {
                match api
                    .waiters
                    .join(goal, connection::shorten_wait(timeout.unwrap_or(DEFAULT_TIMEOUT)))
                {
                    None => Err(Problem::unavailable(
                        "overloaded",
                        "too many requests are waiting; try again, or without `wait`",
                    )),
                    waiter => Ok(waiter),
                }
            }
        }
    }
}
