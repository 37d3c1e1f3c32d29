//! What the event loop asks of every source of statements.

use std::time::Duration;

use yagpcc_model::{ActivitySnapshot, ServerInfo};
use yagpcc_tracker::Reporter;

use crate::settings::RequestedLevel;

/// What a source is given with each call.
pub struct SourceContext<'a> {
    /// The monotonic time, in nanoseconds.
    pub now: u64,
    /// The level that is in force. At `Extension`, no other source reports statements.
    pub level: RequestedLevel,
    /// The servers that the store has been told of.
    pub servers: &'a [ServerInfo],
    pub out: &'a mut Reporter,
}

/// Something that measures statements, describes them with a `StatementBuilder`, and sends them to the
/// `Reporter`.
///
/// Every method is called on the collector's thread, and none may wait for a server.
pub trait Source: Send {
    /// Reports what has arrived since the last call. It is called in every turn of the loop.
    fn tick(&mut self, context: &mut SourceContext);

    /// Does the work that is due once a second.
    fn housekeeping(&mut self, context: &mut SourceContext);

    /// Applies a poll of one server's `pg_stat_activity`.
    fn on_activity(&mut self, snapshot: &ActivitySnapshot, context: &mut SourceContext);

    /// Ends every session and statement that the source follows. It is called within a handover.
    fn close(&mut self, out: &mut Reporter);
}

/// Wakes the collector's thread from any other.
pub type Waker = Box<dyn Fn() + Send + Sync>;

/// A source to which the servers send messages of their own accord.
pub trait PushSource: Source {
    /// Gives the source the means to say that a message is waiting. It is called once, before anything else.
    fn set_waker(&mut self, waker: Waker);

    /// Fetches the waiting messages for the next `tick`, and says whether there are any. In between, the loop
    /// may change the level.
    fn receive(&mut self) -> bool;

    /// Tells the senders that wait for it that the store has their messages.
    fn acknowledge(&mut self);

    /// How soon the loop must call `receive` again without being woken, if it must.
    fn receive_within(&self) -> Option<Duration>;
}
