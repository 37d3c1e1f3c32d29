//! The two forms of frame on the extension's socket.
//!
//! Both begin with the payload's length in 32 bits, little-endian. If its highest bit is set, 16 bits of
//! type and 16 of zeros follow.

use prost::Message;
use yagpcc_proto::{SetQueryPlanReq, SetQueryReq};

const EXTENDED: u32 = 1 << 31;
const PLAN_TYPE: u16 = 2;
/// The server's `EXPLAIN_FORMAT_TEXT`.
const TEXT_FORMAT: i32 = 0;

#[derive(Debug, PartialEq)]
pub enum Frame {
    Message(Box<SetQueryReq>),
    /// A frame whose type, or whose plan's format, has no use here.
    Skipped,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("it has {0} bytes, which is over --max-message-size")]
    TooLarge(usize),
    #[error("it is malformed, or has text that is not UTF-8: {0}")]
    Malformed(#[from] prost::DecodeError),
}

/// Reads a plan on its own, as a message with no status and no segment.
fn plan(payload: &[u8]) -> Result<Frame, FrameError> {
    let SetQueryPlanReq { datetime, query_key, plan_doc, format } = Message::decode(payload)?;
    if format != TEXT_FORMAT {
        return Ok(Frame::Skipped);
    }
    let query_info = Some(yagpcc_proto::QueryInfo { plan_text: plan_doc, ..Default::default() });
    Ok(Frame::Message(Box::new(SetQueryReq { datetime, query_key, query_info, ..SetQueryReq::default() })))
}

/// The first frame and its size, or `None` while it is not all there.
pub fn first(bytes: &[u8], max_size: usize) -> Result<Option<(Frame, usize)>, FrameError> {
    let Some(word) = bytes.first_chunk().copied().map(u32::from_le_bytes) else { return Ok(None) };
    let header = if word & EXTENDED == 0 { 4 } else { 8 };
    let length = (word & !EXTENDED) as usize;
    if length > max_size {
        return Err(FrameError::TooLarge(length));
    }
    let Some(payload) = bytes.get(header..header + length) else { return Ok(None) };
    let frame = match bytes[4..header] {
        [] => Frame::Message(Box::new(Message::decode(payload)?)),
        [low, high, ..] if u16::from_le_bytes([low, high]) == PLAN_TYPE => plan(payload)?,
        _ => Frame::Skipped,
    };
    Ok(Some((frame, header + length)))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_frame_counts_only_once_it_is_whole() {
        let message = Frame::Message(Box::new(SetQueryReq { query_status: 3, ..SetQueryReq::default() }));
        for (bytes, frame) in
            [(&[2, 0, 0, 0, 8, 3][..], message), (&[1, 0, 0, 128, 9, 0, 0, 0, 255], Frame::Skipped)]
        {
            assert!((0..bytes.len()).all(|cut| first(&bytes[..cut], 2) == Ok(None)));
            assert_eq!(first(&[bytes, b"next"].concat(), 2), Ok(Some((frame, bytes.len()))));
        }
        assert_eq!(first(&[3, 0, 0, 128], 2), Err(FrameError::TooLarge(3)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_payload_is_taken_whole_or_refused(payload in vec(prop_oneof![0..90_u8, any::<u8>()], 0..60), kind in proptest::option::of(0..4_u8)) {
            let mut bytes = vec![u8::try_from(payload.len()).unwrap(), 0, 0];
            bytes.extend(kind.map_or(vec![0], |kind| vec![128, kind, 0, 0, 0]).into_iter().chain(payload));
            if let Ok(read) = first(&bytes, 100) {
                prop_assert_eq!(read.map(|(_, size)| size), Some(bytes.len()));
            }
        }
    }
}
