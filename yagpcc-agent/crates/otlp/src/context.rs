//! The ids of spans and traces, and the application's span that a statement's tags name.

use opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId, TraceState};
use xxhash_rust::xxh3::xxh3_128;
use yagpcc_model::{QueryKey, Tags, sql::STARS};

/// A tag's value of this length may have been cut.
const CUT_VALUE_BYTES: usize = 128;

/// Makes a statement's ids from its key and its host's name.
///
/// So a nested statement can name its parent's span while that parent still runs, even across a restart of the agent.
pub struct Ids<'a> {
    pub hostname: &'a str,
}

impl Ids<'_> {
    pub fn span(&self, key: QueryKey) -> SpanId {
        let [id @ .., _, _, _, _, _, _, _, _] = self.hash("span", key);
        SpanId::from_bytes(id)
    }

    /// The id of a trace that begins with this statement.
    pub fn trace(&self, key: QueryKey) -> TraceId {
        TraceId::from_bytes(self.hash("trace", key))
    }

    fn hash(&self, purpose: &str, key: QueryKey) -> [u8; 16] {
        xxh3_128(format!("{purpose} {} {key}", self.hostname).as_bytes()).to_be_bytes()
    }
}

/// The span that a statement's `traceparent` tag names, if it has a valid one.
///
/// The SDK's propagator is not used, because it takes an id that has lost some digits for a smaller number.
pub fn application_span(tags: &Tags) -> Option<SpanContext> {
    let mut fields = tags.get("traceparent")?.trim().split('-');
    let version = hexadecimal(fields.next()?, 2)?;
    let trace_id = TraceId::from_hex(hexadecimal(fields.next()?, 32)?).ok()?;
    let span_id = SpanId::from_hex(hexadecimal(fields.next()?, 16)?).ok()?;
    let flags = u8::from_str_radix(hexadecimal(fields.next()?, 2)?, 16).ok()?;
    // Only a later version may have further fields.
    if version == "ff" || (version == "00" && fields.next().is_some()) {
        return None;
    }
    let span = SpanContext::new(trace_id, span_id, TraceFlags::new(flags), true, trace_state(tags));
    span.is_valid().then_some(span)
}

/// The field, if it is that many hexadecimal digits in lower case.
fn hexadecimal(field: &str, digits: usize) -> Option<&str> {
    let is_hexadecimal = field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    (field.len() == digits && is_hexadecimal).then_some(field)
}

/// The `tracestate` tag, unless it is malformed, masked or perhaps cut.
fn trace_state(tags: &Tags) -> TraceState {
    let whole =
        tags.get("tracestate").filter(|state| state.len() < CUT_VALUE_BYTES && !state.contains(STARS));
    whole.and_then(|state| state.parse().ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use yagpcc_model::sql::{Analyzer, TextEnding};

    use super::*;

    const TRACE: &str = "5e0c63257de34c92bf9efcd03927272e";
    const SPAN: &str = "7a2d1f09c4b8e365";

    fn read(traceparent: &str, tracestate: &str) -> Option<SpanContext> {
        let sql = format!("select 1 /*traceparent='{traceparent}',tracestate='{tracestate}'*/");
        application_span(&Analyzer::default().analyze(&sql, TextEnding::Whole).tags)
    }

    #[test]
    fn a_traceparent_is_read_by_the_grammar_of_its_version() {
        for (version, flags, is_sampled) in [("00", "01", true), ("00", "02", false), ("01", "09-more", true)]
        {
            let span = read(&format!("{version}-{TRACE}-{SPAN}-{flags}"), "").unwrap();
            assert_eq!([span.trace_id().to_string(), span.span_id().to_string()], [TRACE, SPAN]);
            assert_eq!(span.is_sampled(), is_sampled);
        }
        for invalid in [
            format!("ff-{TRACE}-{SPAN}-01"),
            format!("00-{TRACE}-{SPAN}-01-more"),
            format!("00-{TRACE}-{SPAN}"),
            format!("00-{}-{SPAN}-01", &TRACE[1..]),
            format!("00-{}-{SPAN}-01", TRACE.to_uppercase()),
            format!("00-{:032}-{SPAN}-01", 0),
            format!("00-{TRACE}-{:016}-01", 0),
            format!("00-{TRACE}-{SPAN}-+1"),
        ] {
            assert_eq!(read(&invalid, ""), None, "{invalid}");
        }
    }

    #[test]
    fn a_tracestate_is_passed_on_only_if_it_is_whole() {
        let state =
            |written: &str| read(&format!("00-{TRACE}-{SPAN}-01"), written).unwrap().trace_state().header();
        assert_eq!(state("a%3D1%2Cb%3D2"), "a=1,b=2");
        assert_eq!(state("malformed"), "");
        assert_eq!(state("password%3Dhunter2"), "");
        assert_eq!(state(&format!("a%3D{}", "x".repeat(200))), "");
    }
}
