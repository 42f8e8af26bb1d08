//! Generates ids, tokens and UUIDs from the seed that the caller supplies.

use firesteel_protocol::Token;
use firesteel_protocol::mesos::{Blob, TaskStatus};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// A cryptographically secure generator, so that the ids that every tenant sees do not reveal the tokens.
pub struct RandomSource(StdRng);

impl RandomSource {
    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self(StdRng::from_seed(seed))
    }

    /// Returns `prefix`, a dash and ten random hex digits.
    pub fn generate_id(&mut self, prefix: &str) -> String {
        format!("{prefix}-{:010x}", self.0.random::<u64>() >> 24)
    }

    /// Returns a token with `pin`, the pin of the master's public key.
    pub fn generate_token(&mut self, pin: Option<&str>) -> Token {
        Token::from(format!("{:032x}", self.0.random::<u128>())).with_pin(pin)
    }

    /// Returns `status` with a UUID, so that it is resent until it is acknowledged.
    pub fn add_uuid(&mut self, status: TaskStatus) -> TaskStatus {
        let uuid = uuid::Builder::from_random_bytes(self.0.random()).into_uuid();
        TaskStatus { uuid: Some(Blob(uuid.as_bytes().into())), ..status }
    }
}
