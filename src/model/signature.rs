//! HMAC-SHA256 signatures, made for push and checked for webhooks.

use base64::{
    alphabet::STANDARD,
    engine::general_purpose::{GeneralPurpose, NO_PAD},
    prelude::{BASE64_STANDARD, Engine},
};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// A key. It has no way to be printed.
#[derive(Clone, PartialEq)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// As Standard Webhooks has it: base64, usually after `whsec_`.
    pub fn standard(text: &str) -> Result<Self, &'static str> {
        // Generators wrap long lines, drop the padding, and use either alphabet.
        let mut digits = text.trim_start_matches("whsec_").replace('-', "+").replace('_', "/");
        digits.retain(|digit| !digit.is_ascii_whitespace() && digit != '=');
        let key = GeneralPurpose::new(&STANDARD, NO_PAD.with_decode_allow_trailing_bits(true))
            .decode(digits);
        Self::new(
            &key.map_err(
                |_| "must hold whsec_ and then base64, with no quotes; for a secret that is plain text, put `printf %s SECRET | base64` after whsec_",
            )?,
        )
    }

    /// The text itself is the key, even where it starts with `whsec_`, as Stripe's do.
    pub fn plain(text: &str) -> Result<Self, &'static str> {
        Self::new(text.as_bytes())
    }

    fn new(key: &[u8]) -> Result<Self, &'static str> {
        (!key.is_empty()).then(|| Self(key.to_vec())).ok_or("holds an empty key")
    }

    pub fn mac(&self, prefix: &str, body: &[u8]) -> Hmac<Sha256> {
        Hmac::new_from_slice(&self.0)
            .expect("HMAC takes any key")
            .chain_update(prefix)
            .chain_update(body)
    }
}

/// The `webhook-signature` header: one signature for each secret.
pub fn sign_standard(secrets: &[Secret], id: &str, timestamp: &str, body: &[u8]) -> String {
    let prefix = format!("{id}.{timestamp}.");
    let sign = |secret: &Secret| {
        format!("v1,{}", BASE64_STANDARD.encode(secret.mac(&prefix, body).finalize().into_bytes()))
    };
    secrets.iter().map(sign).collect::<Vec<_>>().join(" ")
}

/// Whether any secret gives any of the signatures. Each comparison takes constant time.
pub fn verify(secrets: &[Secret], prefix: &str, body: &[u8], signatures: &[Vec<u8>]) -> bool {
    let mut macs = secrets.iter().map(|secret| secret.mac(prefix, body));
    macs.any(|mac| signatures.iter().any(|signature| mac.clone().verify_slice(signature).is_ok()))
}
