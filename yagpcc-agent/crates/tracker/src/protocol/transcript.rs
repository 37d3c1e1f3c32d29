//! Gathers the bytes of a round trip, and says which statement its cost belongs to.
//!
//! | The round trip ran | Its cost goes to |
//! |---|---|
//! | One statement | That statement, under its whole text |
//! | One statement many times | That statement, with the calls and the rows of them all |
//! | Several statements | A shape of its own that lists them |
//!
//! Drivers send `BEGIN` along with a transaction's first statement. It costs next to nothing, so it is
//! counted by itself, and the statement keeps the shape that it has elsewhere.

use std::sync::Arc;

use yagpcc_common::limit;
use yagpcc_model::sql::SqlText;

use super::{
    buffers::SocketBuffers,
    messages::{EXECUTE, HEADER_BYTES, REQUEST_TYPES, first_message, forwards},
    pace::{Pace, Progress},
    pipeline::Pipeline,
    prepared::{PreparedTextReader, PreparedTexts},
    requests::Requests,
    stream::MessageStream,
    summary::{ExecutionEnd, RoundTripSummary},
    tags::TagCounts,
    traced::TracedStart,
};
use crate::{event::EncodedText, texts::TextReader};

/// How much of a reply the probes have seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReplyExtent {
    /// The record holds all of it.
    Whole,
    /// Each earlier flush that can hold a command tag has been reported.
    Followed,
    /// Only its end is known.
    #[default]
    End,
}

/// What a backend's socket buffers hold when its round trip ends.
#[derive(Clone, Copy, Debug, Default)]
pub struct TripBytes<'a> {
    /// Unless it is whole, it opens with [`limit::REPLY_OVERLAP`] bytes of the flush before.
    pub reply: &'a [u8],
    pub extent: ReplyExtent,
    /// The receive buffer, as far as the backend has read it. It is empty for a lone statement that has its whole
    /// text and its whole reply, and has not failed.
    pub request: &'a [u8],
}

/// What a receive buffer has held before its round trip's end.
#[derive(Clone, Copy, Debug)]
pub enum RequestPart<'a> {
    /// All of one receive, which may go on into the next round trip.
    Plain(&'a [u8]),
    /// The buffer opens with the text of a TLS record of that length. It is empty if the text did not fit.
    Decrypted { buffer: &'a [u8], record_len: usize },
}

/// How much longer a record is than its text: in TLS 1.3, and in TLS 1.2 with AES-GCM and with `ChaCha20`.
const RECORD_OVERHEADS: [usize; 3] = [17, 24, 16];

/// The executions of one shape in a mixed pipeline.
#[derive(Clone, Debug)]
pub struct Member {
    pub sql: SqlText,
    pub calls: u64,
    pub rows: Option<u64>,
}

/// Statements that have succeeded in a round trip whose cost goes to another record.
#[derive(Clone, Debug)]
pub struct Companion {
    pub sql: SqlText,
    pub calls: u64,
    pub rows: u64,
}

/// What a round trip has run.
#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct TripContent {
    /// The statement that its cost belongs to, or the listing of a pipeline.
    pub sql: SqlText,
    pub calls: u64,
    /// It has run more than one statement, apart from a leading `BEGIN`.
    pub is_several: bool,
    /// `sql` stands for statements of several shapes, or may do so.
    pub is_batch: bool,
    /// It has only fetched more from an earlier execution.
    pub is_fetch: bool,
    /// Its reply shows an error.
    pub has_error: bool,
    /// It has begun before the probes followed it, so `calls` can leave some out.
    pub lacks_start: bool,
    pub summary: RoundTripSummary,
    pub companions: Vec<Companion>,
    /// The known statements of a mixed pipeline.
    pub members: Vec<Member>,
}

impl TripContent {
    /// The rows, if the round trip has run one statement to its end and nothing else.
    #[inline]
    pub fn rows_of_lone_statement(&self) -> Option<u64> {
        let is_lone = self.calls == 1
            && !(self.is_several || self.is_batch || self.sql.several)
            && self.companions.is_empty();
        let is_complete = self.summary.ending == ExecutionEnd::Completed && !self.summary.rows_partial;
        self.summary.rows.filter(|_| is_lone && is_complete)
    }
}

/// What a round trip has sent and received before its end.
#[derive(Debug, Default)]
struct Parts {
    stream: MessageStream,
    requests: Requests,
    tags: TagCounts,
    has_request: bool,
    /// No probe has seen the first part of the reply.
    lacks_start: bool,
    /// The monotonic time of the first part.
    began: Option<u64>,
    pace: Option<Pace>,
}

/// The bytes of one backend's present round trip, and the statements that it has prepared.
#[derive(Debug, Default)]
pub struct Transcript {
    prepared: PreparedTexts,
    /// The last receive that was reported. It is read only once it is known where the round trip ends in it.
    receive: Vec<u8>,
    /// How much of `receive` belongs to earlier round trips.
    consumed: usize,
    parts: Option<Box<Parts>>,
    /// `None` unless uprobes have seen a message of the present round trip.
    traced: Option<TracedStart>,
    /// The place in [`RECORD_OVERHEADS`] of the one that has fitted the session's records.
    cipher: usize,
}

impl Transcript {
    pub fn new(reader: Option<Arc<dyn PreparedTextReader>>) -> Self {
        Self { prepared: PreparedTexts::new(reader), ..Self::default() }
    }

    /// Starts over after messages that were not seen.
    pub fn on_gap(&mut self) {
        self.prepared.forget_unnamed();
        self.on_idle();
    }

    /// Ends a round trip that has held no statement.
    pub fn on_idle(&mut self) {
        self.receive = Vec::new();
        self.consumed = 0;
        self.parts = None;
        self.traced = None;
    }

    /// Starts over at a message that a uprobe has seen begin, while the send buffer held `unsent` bytes.
    pub fn on_traced_message(&mut self, sql: &SqlText, unsent: usize) {
        let traced = TracedStart::after(self.traced.as_ref(), sql, unsent);
        self.on_gap();
        self.traced = Some(traced);
    }

    /// Notes a command tag that a uprobe has seen, while the send buffer held `unsent` bytes.
    pub const fn on_traced_tag(&mut self, unsent: usize) {
        if let Some(traced) = &mut self.traced {
            traced.on_tag(unsent);
        }
    }

    /// Notes that the present round trip is a batch of that statement, though its request was not followed.
    pub fn on_known_batch(&mut self, sql: SqlText) {
        self.traced = Some(TracedStart::of_batch(sql));
    }

    /// Notes that some of the reply has left while no socket hook followed it.
    pub fn on_unseen_flush(&mut self) {
        match &mut self.traced {
            Some(traced) => traced.on_unseen_flush(),
            None => self.parts.get_or_insert_default().lacks_start = true,
        }
    }

    /// Notes the monotonic time of a part of the request or of the reply.
    pub fn date_part(&mut self, at: u64) {
        self.parts.get_or_insert_default().began.get_or_insert(at);
    }

    /// The monotonic time of the present round trip's first part.
    pub fn began(&self) -> Option<u64> {
        self.parts.as_ref()?.began
    }

    /// What the present round trip has done between its flushes, if those have shown several executions that no
    /// uprobe has reported.
    pub fn counted_progress(&self) -> Option<Progress> {
        Some(self.parts.as_ref().filter(|parts| parts.tags.tags > 1)?.pace?.between_flushes())
    }

    /// Notes that a part of the present round trip may have been lost.
    pub fn on_loss(&mut self) {
        self.parts.get_or_insert_default().stream.mark_broken();
    }

    pub fn on_request_part(&mut self, part: RequestPart, texts: &mut TextReader) {
        self.read_rest_of_receive(texts);
        self.parts.get_or_insert_default().has_request = true;
        match part {
            RequestPart::Plain(bytes) => self.receive = bytes.to_vec(),
            RequestPart::Decrypted { buffer, record_len } => {
                let text = |cipher: usize| buffer.get(..record_len.checked_sub(RECORD_OVERHEADS[cipher])?);
                let mut ciphers = [self.cipher].into_iter().chain(0..RECORD_OVERHEADS.len());
                self.cipher = ciphers
                    .find(|&cipher| text(cipher).is_some_and(is_whole_messages))
                    .unwrap_or(self.cipher);
                match text(self.cipher) {
                    Some(text) => self.feed(text, texts),
                    None => self.on_loss(),
                }
            }
        }
    }

    /// Applies a flush at the monotonic time `at`, when the status entry had the change count `changes`.
    pub fn on_reply_part(&mut self, bytes: &[u8], at: u64, changes: u32) {
        let reported = self.traced.as_mut().and_then(|traced| traced.reply.take());
        let Parts { tags, pace, .. } = &mut **self.parts.get_or_insert_default();
        tags.skips_next |= reported.is_some_and(|reported| reported.with_next_tag);
        tags.add_flush(bytes.get(reported.map_or(0, |reported| reported.len)..).unwrap_or_default());
        *pace = Some(Pace::after(*pace, tags, at, changes));
    }

    fn read_rest_of_receive(&mut self, texts: &mut TextReader) {
        let receive = std::mem::take(&mut self.receive);
        let consumed = std::mem::take(&mut self.consumed);
        self.feed(receive.get(consumed..).unwrap_or_default(), texts);
    }

    fn feed(&mut self, bytes: &[u8], texts: &mut TextReader) {
        let Parts { stream, requests, .. } = &mut **self.parts.get_or_insert_default();
        stream.feed(bytes, |kind, body| requests.on_message(kind, body, &mut self.prepared, texts));
    }

    /// Ends a round trip. `shown` is the text in the status entry, which is that of its last message.
    #[inline]
    pub fn finish(
        &mut self,
        bytes: &TripBytes,
        shown: EncodedText,
        facts: TripFacts,
        texts: &mut TextReader,
    ) -> TripContent {
        let is_whole = bytes.extent == ReplyExtent::Whole && !bytes.reply.is_empty();
        let summary = if is_whole {
            RoundTripSummary::from_whole_reply(bytes.reply)
        } else {
            RoundTripSummary::from_tails(bytes.reply, bytes.request)
        };
        let mut content = TripContent {
            sql: texts.read(shown),
            calls: 1,
            is_several: false,
            is_batch: false,
            is_fetch: bytes.request.first() == Some(&EXECUTE) && !summary.binds && summary.executions <= 1,
            has_error: self.parts.as_ref().is_some_and(|parts| parts.tags.has_error),
            lacks_start: self.parts.as_ref().is_some_and(|parts| parts.lacks_start),
            summary,
            companions: Vec::new(),
            members: Vec::new(),
        };
        let is_plain =
            is_whole && summary.executions <= 1 && !summary.parses && !shown.cut && !facts.has_failed;
        if !is_plain || self.parts.is_some() || !self.receive.is_empty() || self.traced.is_some() {
            self.read_closely(bytes, facts, &mut content, texts);
        }
        content
    }

    /// Ends the reading of a round trip whose rest no probe will see, and returns what it has run so far. `shown` is
    /// the statement that was last seen in it.
    pub fn cut_short(
        &mut self,
        buffers: SocketBuffers,
        shown: SqlText,
        texts: &mut TextReader,
    ) -> TripContent {
        let Parts { mut requests, mut tags, .. } = *self.parts.take().unwrap_or_default();
        if requests.shapes.is_empty() {
            requests = Requests::of_buffer(buffers.request, None, &mut self.prepared, texts);
        }
        tags.add_flush(buffers.reply);
        let ended = tags.tags;
        if let Some(traced) = self.traced.take() {
            traced.fit(&mut requests, ended, false);
        }
        self.on_gap();
        requests.executions = requests.executions.min(ended);
        let mut content = TripContent {
            sql: shown,
            calls: 1,
            is_several: true,
            is_batch: false,
            is_fetch: false,
            has_error: false,
            lacks_start: false,
            summary: RoundTripSummary {
                ending: ExecutionEnd::Completed,
                rows: Some(tags.rows),
                executions: ended.try_into().unwrap_or(u32::MAX),
                ..RoundTripSummary::default()
            },
            companions: Vec::new(),
            members: Vec::new(),
        };
        Pipeline { requests, tags, ended, has_failed: false, extent: ReplyExtent::End }
            .describe(&mut content, texts);
        content
    }

    fn read_closely(
        &mut self,
        bytes: &TripBytes,
        facts: TripFacts,
        content: &mut TripContent,
        texts: &mut TextReader,
    ) {
        let last_bound = Some(&content.sql).filter(|shown| !shown.cut && !facts.has_failed);
        let (mut requests, mut tags) = self.take_parts(bytes.request, last_bound, facts.was_received, texts);
        if !facts.has_failed {
            requests.name_last(&content.sql, &mut self.prepared);
        }
        let is_whole = bytes.extent == ReplyExtent::Whole;
        let extent = if content.lacks_start { ReplyExtent::End } else { bytes.extent };
        content.lacks_start = extent == ReplyExtent::End;
        let overlap = if is_whole { 0 } else { limit::REPLY_OVERLAP };
        match self.traced.as_ref().and_then(|traced| traced.reply) {
            Some(reported) => {
                tags.skips_next = reported.with_next_tag;
                tags.add(bytes.reply.get(overlap.saturating_add(reported.len)..).unwrap_or_default(), 0);
            }
            None => tags.add(bytes.reply, overlap),
        }
        let is_suspended = content.summary.ending == ExecutionEnd::Suspended;
        let ended =
            if is_whole { content.summary.executions.into() } else { tags.tags + u64::from(is_suspended) };
        if extent == ReplyExtent::Followed
            && content.summary.ending == ExecutionEnd::Unknown
            && !facts.has_failed
        {
            // The last messages have only prepared or described a statement.
            content.summary.ending =
                if ended == 0 { ExecutionEnd::NotExecuted } else { ExecutionEnd::Completed };
            content.summary.rows = Some(tags.rows);
        }
        let is_script = self.traced.as_ref().is_some_and(TracedStart::is_script);
        requests.is_simple |= is_script;
        if let Some(traced) = self.traced.take() {
            content.summary.executions = ended.try_into().unwrap_or(u32::MAX);
            if !requests.is_simple {
                if facts.has_failed || extent == ReplyExtent::End {
                    traced.fit(&mut requests, ended, facts.has_failed);
                } else {
                    traced.fit_to_end(&mut requests, ended);
                }
                content.summary.rows_partial = false;
            }
        }
        let shown = content.sql.clone();
        if let Some(named) = &requests.last_named {
            if shown.matches(named) {
                content.sql = named.clone();
            } else if !facts.has_failed && requests.executions <= 1 && !content.summary.parses {
                // The name has been given to another statement while no probe looked.
                self.prepared.forget_named();
                return;
            }
        }

        let is_simple = requests.is_simple || (requests.executions == 0 && shown.several);
        let may_hide_one = requests.is_partial && facts.has_failed && ended == 1;
        let is_one = requests.executions <= 1 && ((ended <= 1 && !may_hide_one) || is_simple);
        if !is_whole && (!is_one || content.sql.several || is_script) {
            let summary = &mut content.summary;
            let suspended_rows = if is_suspended { summary.rows.unwrap_or(0) } else { 0 };
            summary.rows = Some(tags.rows.saturating_add(suspended_rows));
            summary.rows_partial = extent == ReplyExtent::End || ended < requests.executions;
            summary.executions = ended.try_into().unwrap_or(u32::MAX);
        }
        if !is_one {
            let pipeline = Pipeline { requests, tags, ended, has_failed: facts.has_failed, extent };
            pipeline.describe(content, texts);
        } else if ended == 1
            && let Some(executed) = requests.shapes.into_iter().next()
        {
            // The status entry may show a statement that was only prepared after this one.
            content.sql = executed.sql;
        }
    }

    /// Reads the rest of the request, and returns all that is known of the round trip's earlier parts.
    fn take_parts(
        &mut self,
        request: &[u8],
        last_bound: Option<&SqlText>,
        was_received: bool,
        texts: &mut TextReader,
    ) -> (Requests, TagCounts) {
        let has_request = self.parts.as_ref().is_some_and(|parts| parts.has_request);
        let is_streamed = has_request || !self.receive.is_empty();
        if is_streamed {
            if was_received && !has_request {
                // The request began in the last receive of the round trip before, and has ended in a new one.
                self.read_rest_of_receive(texts);
            }
            self.feed(request.get(self.consumed..).unwrap_or_default(), texts);
            self.consumed = request.len();
            if self.consumed >= self.receive.len() {
                self.receive = Vec::new();
                self.consumed = 0;
            }
        }
        let parts = self.parts.take().unwrap_or_default();
        if is_streamed && parts.stream.is_at_boundary() {
            return (parts.requests, parts.tags);
        }
        let is_partial = !parts.stream.is_at_boundary() || !starts_with_message(request);
        if is_partial {
            // A Parse may have passed unseen.
            self.prepared.forget_unnamed();
        }
        let mut requests = Requests::of_buffer(request, last_bound, &mut self.prepared, texts);
        requests.is_partial |= is_partial;
        (requests, parts.tags)
    }
}

fn is_whole_messages(bytes: &[u8]) -> bool {
    forwards(bytes).map(|(_, body)| HEADER_BYTES + body.len()).sum::<usize>() == bytes.len()
}

fn starts_with_message(request: &[u8]) -> bool {
    first_message(request).is_some_and(|((kind, _), _)| REQUEST_TYPES.contains(&kind))
}

/// What other records have told of a round trip.
#[derive(Clone, Copy, Debug)]
pub struct TripFacts {
    pub has_failed: bool,
    /// A socket hook has seen a receive since the round trip before.
    pub was_received: bool,
}
