//! What a round trip did, read from the last bytes of its reply and of its request.

/// How the last execution in a round trip ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// The bytes do not say.
    #[default]
    Unknown,
    /// Nothing ran: a bare Parse or Bind, or an empty query.
    NotExecuted,
    /// It stopped at its row limit, and may be fetched from again.
    Suspended,
    Completed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Exchange {
    pub ending: Ending,
    pub rows: Option<u64>,
    /// `rows` leaves out some of a batch.
    pub rows_partial: bool,
    /// At least this many statements ran.
    pub executions: u32,
    /// It made a new portal, and so continues no earlier one.
    pub binds: bool,
}

/// A type byte, then a length that counts itself.
const HEADER: usize = 5;
const READY_FOR_QUERY: &[u8] = b"Z\0\0\0\x05";

/// Its type and its body.
type Message<'a> = (u8, &'a [u8]);

fn first_message(bytes: &[u8]) -> Option<(Message<'_>, &[u8])> {
    let (&[kind, length @ ..], rest) = bytes.split_first_chunk::<HEADER>()?;
    let (body, rest) = rest.split_at_checked((u32::from_be_bytes(length) as usize).checked_sub(4)?)?;
    Some(((kind, body), rest))
}

fn forwards(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (message, rest) = first_message(bytes)?;
        bytes = rest;
        Some(message)
    })
}

/// A tail starts in the middle of some message, but it ends where one ends: the message before a
/// known boundary is the nearest one of a known type whose length reaches exactly there.
fn backwards<'a>(mut bytes: &'a [u8], kinds: &'static [u8]) -> impl Iterator<Item = (u8, &'a [u8])> {
    std::iter::from_fn(move || {
        let (start, message) = (0..bytes.len()).rev().find_map(|start| {
            let (message, rest) = first_message(&bytes[start..])?;
            (rest.is_empty() && kinds.contains(&message.0)).then_some((start, message))
        })?;
        bytes = &bytes[..start];
        Some(message)
    })
}

/// The count that ends a command tag such as `INSERT 0 5`; 0 for one such as `BEGIN`.
pub fn rows_in_tag(tag: &[u8]) -> u64 {
    let tag = tag.strip_suffix(b"\0").unwrap_or(tag);
    let digits = tag.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    tag[tag.len() - digits..]
        .iter()
        .fold(0_u64, |rows, digit| rows.saturating_mul(10).saturating_add((digit - b'0').into()))
}

impl Exchange {
    #[inline]
    pub fn from_whole_reply(reply: &[u8]) -> Self {
        let mut exchange = Self { ending: Ending::NotExecuted, ..Self::default() };
        let (mut total, mut sent) = (0_u64, 0);
        for (kind, body) in forwards(reply) {
            let (ending, rows) = match kind {
                b'C' => (Ending::Completed, rows_in_tag(body)),
                b's' => (Ending::Suspended, sent),
                _ => {
                    sent += u64::from(kind == b'D');
                    exchange.binds |= kind == b'2';
                    continue;
                }
            };
            (exchange.ending, total, sent) = (ending, total.saturating_add(rows), 0);
            exchange.executions += 1;
        }
        Self { rows: Some(total), ..exchange }
    }

    pub fn from_tails(reply: &[u8], request: &[u8]) -> Self {
        let mut exchange = Self::default();
        let (mut row_limit, mut parses) = (None, false);
        // The request ends with its Sync or Query. An earlier one ends the round trip before.
        for (index, (kind, body)) in backwards(request, b"SQPBDECH").enumerate() {
            match kind {
                b'S' | b'Q' if index > 0 => break,
                b'E' | b'Q' => {
                    exchange.executions += 1;
                    row_limit.get_or_insert(body.last_chunk().map_or(0, |limit| u32::from_be_bytes(*limit)));
                }
                _ => {}
            }
            exchange.binds |= matches!(kind, b'B' | b'Q');
            parses |= kind == b'P';
        }

        // A uprobe fires before ReadyForQuery is written, and a full buffer can split it.
        let ready = (1..=HEADER + 1).rev().find(|&len| {
            reply.len() >= len && reply[reply.len() - len..].starts_with(&READY_FOR_QUERY[..len.min(HEADER)])
        });
        let before_ready = &reply[..reply.len() - ready.unwrap_or(0)];
        let is_aside = |kind: u8| matches!(kind, b'S' | b'A' | b'N' | b'3');
        (exchange.ending, exchange.rows) =
            match backwards(before_ready, b"CsISAN312Ttn").find(|m| !is_aside(m.0)) {
                Some((b'C', tag)) => (Ending::Completed, Some(rows_in_tag(tag))),
                Some((b's', _)) => (Ending::Suspended, row_limit.map(u64::from)),
                Some((b'I', _)) => (Ending::NotExecuted, Some(0)),
                Some(_) if exchange.executions == 0 => (Ending::NotExecuted, Some(0)),
                // A wide row description hides its own start, but the request shows a Describe alone.
                None if exchange.executions == 0
                    && (parses || request.ends_with(b"\0S\0\0\0\x04") && describes(request)) =>
                {
                    (Ending::NotExecuted, Some(0))
                }
                _ => (Ending::Unknown, None),
            };
        Self { rows_partial: exchange.executions > 1, ..exchange }
    }
}

/// Whether the message before the final Sync is a Describe.
fn describes(request: &[u8]) -> bool {
    backwards(request, b"SD").nth(1).is_some_and(|(kind, _)| kind == b'D')
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn wire(messages: &[(u8, &[u8])]) -> Vec<u8> {
        let framed = |(kind, body): &(u8, &[u8])| {
            [&[*kind][..], &u32::try_from(body.len() + 4).unwrap().to_be_bytes(), body].concat()
        };
        messages.iter().flat_map(framed).collect()
    }

    const READY: (u8, &[u8]) = (b'Z', b"I");
    const SYNC: (u8, &[u8]) = (b'S', b"");
    const BIND: (u8, &[u8]) = (b'B', b"\0s1\0\0\0\0\0\0\0");
    const EXECUTE: (u8, &[u8]) = (b'E', b"\0\0\0\0\x07");

    #[test]
    fn a_whole_reply_gives_every_count() {
        let reply =
            wire(&[(b'2', b""), (b'C', b"INSERT 0 5\0"), (b'D', b"x"), (b'D', b"x"), (b's', b""), READY]);
        let expected = Exchange {
            ending: Ending::Suspended,
            rows: Some(7),
            rows_partial: false,
            executions: 2,
            binds: true,
        };
        assert_eq!(Exchange::from_whole_reply(&reply), expected);
        assert_eq!(Exchange::from_whole_reply(&wire(&[(b'1', b""), READY])).ending, Ending::NotExecuted);
    }

    #[test]
    fn the_tag_is_found_wherever_the_tail_starts_and_ends() {
        let reply = wire(&[(b'D', &[b'C'; 40]), (b'C', b"SELECT 90\0"), (b'S', b"TimeZone\0UTC\0"), READY]);
        for (start, short) in (0..45).flat_map(|start| (0..=6).map(move |short| (start, short))) {
            let exchange = Exchange::from_tails(&reply[start..reply.len() - short], &[]);
            assert_eq!((exchange.ending, exchange.rows), (Ending::Completed, Some(90)), "{start} {short}");
        }
    }

    #[test]
    fn the_request_shows_batches_fetches_and_bare_parses() {
        let suspended = wire(&[(b's', b""), READY]);
        let fetch = Exchange::from_tails(&suspended, &wire(&[BIND, EXECUTE, SYNC, EXECUTE, SYNC]));
        assert_eq!(
            (fetch.ending, fetch.rows, fetch.executions, fetch.binds),
            (Ending::Suspended, Some(7), 1, false)
        );

        let batch = Exchange::from_tails(&suspended, &wire(&[BIND, EXECUTE, BIND, EXECUTE, SYNC])[3..]);
        assert_eq!((batch.executions, batch.rows_partial, batch.binds), (2, true, true));

        let wide = wire(&[(b'T', &[1; 400]), READY]);
        let long_parse = wire(&[(b'P', &[b' '; 2000]), (b'D', b"Ss1\0"), SYNC]);
        assert_eq!(Exchange::from_tails(&wide[200..], &long_parse[1500..]).ending, Ending::NotExecuted);
        assert_eq!(Exchange::from_tails(&wide[200..], &[]).ending, Ending::Unknown);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn arbitrary_bytes_claim_no_more_statements_than_fit(
            bytes in prop::collection::vec(prop::sample::select(&b"\0\0\0\x04\x05\x06CEZSs9\xff"[..]), 0..80),
        ) {
            for exchange in [Exchange::from_whole_reply(&bytes), Exchange::from_tails(&bytes, &bytes)] {
                prop_assert!(exchange.executions as usize <= bytes.len() / HEADER);
            }
        }
    }
}
