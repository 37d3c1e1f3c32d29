//! Page tokens.
//!
//! No position can say where a walk stands when rows are sorted by a figure that moves. So a token
//! lists the sessions already returned, at about two bytes each. The agent keeps nothing, and so
//! no client's walk can crowd out another's.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use prost::Message;
use ring::{hmac, rand::SystemRandom};
use tonic::Status;
use yagpcc_model::{SessionKey, Timestamp};

const LIFETIME: Duration = Duration::from_mins(10);
const SIGNATURE_BYTES: usize = 32;

/// How far a client has come in its walk through the pages of a listing.
#[derive(Debug, PartialEq, Eq)]
pub struct Walk {
    /// When its first page was made. Sessions that began later are not part of it, or it might never end.
    pub began: Timestamp,
    /// The sessions returned so far, in order. For a walk in the order of keys, only the last.
    pub returned: Vec<SessionKey>,
}

#[derive(Message)]
struct TokenContents {
    #[prost(int64, tag = 1)]
    began: i64,
    #[prost(int64, tag = 2)]
    issued: i64,
    /// The differences from one key's id and epoch to the next's.
    #[prost(sint32, repeated, tag = 3)]
    steps: Vec<i32>,
}

/// Signs tokens. Each run of the agent has its own.
pub struct PageKey(hmac::Key);

impl PageKey {
    pub fn generate() -> std::io::Result<Self> {
        hmac::Key::generate(hmac::HMAC_SHA256, &SystemRandom::new())
            .map(Self)
            .map_err(|_| std::io::Error::other("no random numbers"))
    }

    /// Makes the token of the next page. `request` is what must stay the same from page to page.
    pub fn issue(&self, walk: &Walk, request: &[u8], now: Timestamp) -> String {
        let mut steps = Vec::with_capacity(2 * walk.returned.len());
        let mut last = SessionKey { id: 0, epoch: 0 };
        for &key in &walk.returned {
            steps.extend([key.id.wrapping_sub(last.id), key.epoch.wrapping_sub(last.epoch)]);
            last = key;
        }
        let contents = TokenContents { began: walk.began.0, issued: now.0, steps }.encode_to_vec();
        let signature = hmac::sign(&self.0, &signed_part(request, &contents));
        BASE64_URL_SAFE_NO_PAD.encode([signature.as_ref(), &contents].concat())
    }

    /// Returns what a token holds, if this key has signed it for this request.
    fn verify(&self, token: &str, request: &[u8]) -> Option<TokenContents> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
        let (signature, contents) = bytes.split_at_checked(SIGNATURE_BYTES)?;
        hmac::verify(&self.0, &signed_part(request, contents), signature).ok()?;
        TokenContents::decode(contents).ok()
    }

    pub fn redeem(&self, token: &str, request: &[u8], now: Timestamp) -> Result<Walk, Status> {
        let Some(contents) = self.verify(token, request) else {
            return Err(Status::invalid_argument(
                "page_token is not from this run of the agent, or not for this request; start again without it",
            ));
        };
        if now.since(Timestamp(contents.issued)) > LIFETIME {
            return Err(Status::invalid_argument(
                "page_token expired after 10 minutes; start again without it",
            ));
        }
        let mut returned = Vec::with_capacity(contents.steps.len() / 2);
        let mut key = SessionKey { id: 0, epoch: 0 };
        for step in contents.steps.chunks_exact(2) {
            key.id = key.id.wrapping_add(step[0]);
            key.epoch = key.epoch.wrapping_add(step[1]);
            returned.push(key);
        }
        Ok(Walk { began: Timestamp(contents.began), returned })
    }
}

fn signed_part(request: &[u8], contents: &[u8]) -> Vec<u8> {
    [&request.len().to_le_bytes(), request, contents].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_good_only_unchanged_for_its_request_and_in_time() {
        let key = PageKey::generate().unwrap();
        let returned =
            [(i32::MIN, 5), (7, 5), (7, i32::MAX)].map(|(id, epoch)| SessionKey { id, epoch }).into();
        let walk = Walk { began: Timestamp(1), returned };
        let issued = Timestamp::at_minute(100);
        let token = key.issue(&walk, b"request", issued);
        assert_eq!(key.redeem(&token, b"request", Timestamp::at_minute(110)).unwrap(), walk);

        assert!(
            key.redeem(&token, b"request", Timestamp::at_minute(111))
                .unwrap_err()
                .message()
                .contains("expired")
        );
        assert!(key.redeem(&token, b"other", issued).is_err());
        assert!(PageKey::generate().unwrap().redeem(&token, b"request", issued).is_err());
        for index in 0..token.len() {
            let forged = format!(
                "{}{}{}",
                &token[..index],
                if &token[index..=index] == "A" { "Q" } else { "A" },
                &token[index + 1..]
            );
            assert!(
                key.redeem(&forged, b"request", issued).is_err()
                    && key.redeem(&token[..index], b"request", issued).is_err()
            );
        }
    }
}
