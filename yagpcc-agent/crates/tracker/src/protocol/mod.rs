//! What an untraced round trip has run, read from the bytes that its backend received and sent.
//!
//! [`Transcript`] is the way in. It has `stream` cut the received bytes into messages, `requests` list the
//! statements that those execute, and `tags` count the reply's command tags. `summary` is all that a plain
//! round trip needs.

mod buffers;
mod messages;
mod pace;
mod pipeline;
mod places;
mod prepared;
mod requests;
mod stream;
mod summary;
mod tags;
mod traced;
mod transcript;

pub use buffers::SocketBuffers;
pub use messages::rows_in_tag;
pub use prepared::{PreparedSource, PreparedTextReader};
pub use summary::{ExecutionEnd, RoundTripSummary};
pub use transcript::{
    Companion, Member, ReplyExtent, RequestPart, Transcript, TripBytes, TripContent, TripFacts,
};
