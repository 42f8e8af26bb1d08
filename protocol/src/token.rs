use serde::{Deserialize, Serialize};
use std::fmt;
use subtle::ConstantTimeEq;

/// A random secret. It compares in constant time, and `Debug` hides it.
///
/// A master with a certificate appends a dot and the pin of its key, with which the token's holder authenticates the
/// master.
#[derive(Serialize, Deserialize, Clone)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Token(String);

impl Token {
    /// Generates a token of 122 random bits.
    pub fn random() -> Self {
        Self(uuid::Uuid::new_v4().simple().to_string())
    }

    /// Reads the token in `file`. Returns `None` if the file is unreadable or empty.
    pub fn from_file(file: &std::path::Path) -> Option<Self> {
        std::fs::read_to_string(file).ok().filter(|text| !text.trim().is_empty()).map(Self::from)
    }

    fn split_pin(&self) -> (&str, Option<&str>) {
        let is_pin =
            |pin: &str| pin.len() == crate::tls::PIN_DIGITS && pin.bytes().all(|byte| byte.is_ascii_hexdigit());
        self.0
            .rsplit_once('.')
            .filter(|(_, pin)| is_pin(pin))
            .map_or((&self.0, None), |(secret, pin)| (secret, Some(pin)))
    }

    /// Returns a token with the same secret, and with its pin replaced by `pin`.
    pub fn with_pin(&self, pin: Option<&str>) -> Self {
        Self(Vec::from_iter([self.split_pin().0].into_iter().chain(pin)).join("."))
    }

    pub(crate) fn get_pin(&self) -> Option<&str> {
        self.split_pin().1
    }

    /// Returns the SHA-256 of the secret without the pin. The master stores this hash instead of the token.
    pub fn compute_fingerprint(&self) -> String {
        crate::program::encode_hex(
            aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, self.split_pin().0.as_bytes()).as_ref(),
        )
    }

    /// Returns the token's text, including the secret.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl From<String> for Token {
    fn from(text: String) -> Self {
        Self(text.trim().into())
    }
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_bytes().ct_eq(other.0.as_bytes()).into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Token(hidden)")
    }
}
