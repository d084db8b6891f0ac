//! The JSON in which an AMQP consumer reports its outcome.

use serde::Deserialize;
use uuid::Uuid;

use crate::model::{Invalid, json, lenient, lifecycle::DeliveryChange, limits};

/// Unknown fields are passed over: nobody is there to be told, and the outcome matters more.
#[derive(Deserialize)]
struct Receipt {
    message_id: Uuid,
    #[serde(deserialize_with = "lenient::word")]
    outcome: ReceiptOutcome,
    #[serde(default, deserialize_with = "lenient::whole")]
    attempt: Option<i32>,
    error: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ReceiptOutcome {
    Consumed,
    Dead,
}

pub fn read(body: &[u8]) -> Result<(Uuid, DeliveryChange), Invalid> {
    let receipt: Receipt = json::object(json::text(body)?)?;
    let attempt = receipt.attempt.filter(|attempt| (1..=limits::ATTEMPT).contains(attempt));
    let error = receipt.error.unwrap_or_else(|| "the consumer gave up".to_owned());
    let change = match receipt.outcome {
        ReceiptOutcome::Consumed => DeliveryChange::Consumed { attempt },
        ReceiptOutcome::Dead => DeliveryChange::Rejected { attempt, error, retry: false },
    };
    Ok((receipt.message_id, change))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_receipt_never_has_an_attempt_that_could_overflow() {
        let sample = br#"{"message_id": "019b5a3e-7c40-7d52-9f0e-6a1c2b3d4e5f", "outcome": "dead", "attempt": 2, "error": "x"}"#;
        crate::model::fuzz::mutations_of(&[sample], |input| match read(input) {
            Ok((
                _,
                DeliveryChange::Consumed { attempt } | DeliveryChange::Rejected { attempt, .. },
            )) => {
                assert!(attempt.is_none_or(|attempt| (1..=limits::ATTEMPT).contains(&attempt)));
            }
            other => assert!(other.is_err() && input != sample),
        });
    }
}
