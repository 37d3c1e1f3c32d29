//! What a round trip did, read from the last bytes of its reply and of its request.

use super::messages::{
    BIND, BIND_COMPLETE, CLOSING_TYPES, COMMAND_COMPLETE, DATA_ROW, DESCRIBE, EMPTY_QUERY, EXECUTE,
    HEADER_BYTES, INCIDENTAL_TYPES, PARSE, PARSE_COMPLETE, PORTAL_SUSPENDED, QUERY, READY_FOR_QUERY,
    REQUEST_TYPES, SYNC, backwards, forwards, rows_in_tag,
};

const SYNC_MESSAGE: [u8; HEADER_BYTES] = [SYNC, 0, 0, 0, 4];

/// How the last execution in a round trip ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExecutionEnd {
    /// The bytes do not say.
    #[default]
    Unknown,
    /// Nothing ran: a bare Parse or Bind, or an empty query.
    NotExecuted,
    /// It stopped at its row limit, and may be fetched from again.
    Suspended,
    Completed,
}

/// What the messages of one round trip say of the statements in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct RoundTripSummary {
    pub ending: ExecutionEnd,
    /// `None` if the bytes do not say.
    pub rows: Option<u64>,
    /// `rows` leaves out some of a batch.
    pub rows_partial: bool,
    /// At least this many statements ran.
    pub executions: u32,
    /// It made a new portal, and so continues no earlier one.
    pub binds: bool,
    /// It has used the extended protocol.
    pub is_extended: bool,
    /// It prepared a statement.
    pub parses: bool,
}

/// What the tail of a request shows.
#[derive(Default)]
struct RequestTail {
    executions: u32,
    /// The row limit of the last execution.
    row_limit: Option<u32>,
    binds: bool,
    parses: bool,
}

impl RequestTail {
    fn read(request: &[u8]) -> Self {
        let mut tail = Self::default();
        // The request ends with its Sync or Query. An earlier one ends the round trip before.
        for (index, (kind, body)) in backwards(request, REQUEST_TYPES).enumerate() {
            match kind {
                SYNC | QUERY if index > 0 => break,
                EXECUTE | QUERY => {
                    tail.executions += 1;
                    tail.row_limit
                        .get_or_insert(body.last_chunk().map_or(0, |limit| u32::from_be_bytes(*limit)));
                }
                _ => {}
            }
            tail.binds |= matches!(kind, BIND | QUERY);
            tail.parses |= kind == PARSE;
        }
        tail
    }
}

/// A reply without its `ReadyForQuery`. A uprobe fires before that is written, and a full buffer can split
/// it.
fn before_ready(reply: &[u8]) -> &[u8] {
    let ends_with_part = |&len: &usize| {
        reply.len() >= len
            && reply[reply.len() - len..].starts_with(&READY_FOR_QUERY[..len.min(HEADER_BYTES)])
    };
    let ready_len = (1..=HEADER_BYTES + 1).rev().find(ends_with_part).unwrap_or(0);
    &reply[..reply.len() - ready_len]
}

impl RoundTripSummary {
    /// Reads a reply of which every byte is at hand.
    #[inline]
    pub fn from_whole_reply(reply: &[u8]) -> Self {
        let mut summary = Self { ending: ExecutionEnd::NotExecuted, ..Self::default() };
        let mut total = 0_u64;
        let mut data_rows = 0;
        for (kind, body) in forwards(reply) {
            let (ending, rows) = match kind {
                COMMAND_COMPLETE => (ExecutionEnd::Completed, rows_in_tag(body)),
                PORTAL_SUSPENDED => (ExecutionEnd::Suspended, data_rows),
                _ => {
                    data_rows += u64::from(kind == DATA_ROW);
                    summary.binds |= kind == BIND_COMPLETE;
                    summary.parses |= kind == PARSE_COMPLETE;
                    continue;
                }
            };
            summary.ending = ending;
            summary.executions += 1;
            total = total.saturating_add(rows);
            data_rows = 0;
        }
        Self { rows: Some(total), is_extended: summary.binds, ..summary }
    }

    /// Reads the last bytes of a reply and of its request, which tell the rows of the last execution only.
    pub fn from_tails(reply: &[u8], request: &[u8]) -> Self {
        let RequestTail { executions, row_limit, binds, parses } = RequestTail::read(request);
        let is_extended = request.ends_with(&SYNC_MESSAGE);
        let last =
            backwards(before_ready(reply), CLOSING_TYPES).find(|(kind, _)| !INCIDENTAL_TYPES.contains(kind));
        let (ending, rows) = match last {
            Some((COMMAND_COMPLETE, tag)) => (ExecutionEnd::Completed, Some(rows_in_tag(tag))),
            Some((PORTAL_SUSPENDED, _)) => (ExecutionEnd::Suspended, row_limit.map(u64::from)),
            Some((EMPTY_QUERY, _)) => (ExecutionEnd::NotExecuted, Some(0)),
            Some(_) if executions == 0 => (ExecutionEnd::NotExecuted, Some(0)),
            // A wide row description hides its own start, but the request shows a Describe alone.
            None if executions == 0 && (parses || describes(request)) => (ExecutionEnd::NotExecuted, Some(0)),
            _ => (ExecutionEnd::Unknown, None),
        };
        Self { ending, rows, rows_partial: executions > 1, executions, binds, is_extended, parses }
    }
}

/// Whether the message before the final Sync is a Describe.
fn describes(request: &[u8]) -> bool {
    request.ends_with(b"\0S\0\0\0\x04")
        && backwards(request, &[SYNC, DESCRIBE]).nth(1).is_some_and(|(kind, _)| kind == DESCRIBE)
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
        let expected = RoundTripSummary {
            ending: ExecutionEnd::Suspended,
            rows: Some(7),
            rows_partial: false,
            executions: 2,
            binds: true,
            is_extended: true,
            parses: false,
        };
        assert_eq!(RoundTripSummary::from_whole_reply(&reply), expected);
        assert_eq!(
            RoundTripSummary::from_whole_reply(&wire(&[(b'1', b""), READY])).ending,
            ExecutionEnd::NotExecuted
        );
    }

    #[test]
    fn the_tag_is_found_wherever_the_tail_starts_and_ends() {
        let reply = wire(&[(b'D', &[b'C'; 40]), (b'C', b"SELECT 90\0"), (b'S', b"TimeZone\0UTC\0"), READY]);
        for (start, short) in (0..45).flat_map(|start| (0..=6).map(move |short| (start, short))) {
            let summary = RoundTripSummary::from_tails(&reply[start..reply.len() - short], &[]);
            assert_eq!(
                (summary.ending, summary.rows),
                (ExecutionEnd::Completed, Some(90)),
                "{start} {short}"
            );
        }
    }

    #[test]
    fn the_request_shows_batches_fetches_and_bare_parses() {
        let suspended = wire(&[(b's', b""), READY]);
        let fetch = RoundTripSummary::from_tails(&suspended, &wire(&[BIND, EXECUTE, SYNC, EXECUTE, SYNC]));
        assert_eq!(
            (fetch.ending, fetch.rows, fetch.executions, fetch.binds),
            (ExecutionEnd::Suspended, Some(7), 1, false)
        );

        let batch =
            RoundTripSummary::from_tails(&suspended, &wire(&[BIND, EXECUTE, BIND, EXECUTE, SYNC])[3..]);
        assert_eq!((batch.executions, batch.rows_partial, batch.binds), (2, true, true));

        let wide = wire(&[(b'T', &[1; 400]), READY]);
        let long_parse = wire(&[(b'P', &[b' '; 2000]), (b'D', b"Ss1\0"), SYNC]);
        assert_eq!(
            RoundTripSummary::from_tails(&wide[200..], &long_parse[1500..]).ending,
            ExecutionEnd::NotExecuted
        );
        assert_eq!(RoundTripSummary::from_tails(&wide[200..], &[]).ending, ExecutionEnd::Unknown);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn arbitrary_bytes_claim_no_more_statements_than_fit(
            bytes in prop::collection::vec(prop::sample::select(&b"\0\0\0\x04\x05\x06CEZSs9\xff"[..]), 0..80),
        ) {
            for summary in [RoundTripSummary::from_whole_reply(&bytes), RoundTripSummary::from_tails(&bytes, &bytes)] {
                prop_assert!(summary.executions as usize <= bytes.len() / HEADER_BYTES);
            }
        }
    }
}
