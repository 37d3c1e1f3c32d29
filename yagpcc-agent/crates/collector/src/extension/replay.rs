//! The bytes of a connection, through the code that reads a live one.

use std::{io, sync::Arc};

use nix::sys::eventfd::EventFd;
use yagpcc_model::{CollectorStatus, Level, Report, Sink, sql::Analyzer};
use yagpcc_tracker::{ledger::Ledger, output::Output};

use super::{
    Extension, Inbox,
    frames::{self, Frame},
};

/// Sends the sink the reports that the frames make, up to the first that is malformed.
pub fn replay(mut bytes: &[u8], sink: Sink) -> io::Result<()> {
    let mut extension = Extension::new(Arc::new(Inbox::new(Arc::new(EventFd::new()?))));
    let mut out = Output::new(Analyzer::new(false), Ledger::default(), sink);
    out.send(Report::Collector(Box::new(CollectorStatus {
        level: Level::Extension,
        ..CollectorStatus::default()
    })));
    while let Ok(Some((frame, size))) = frames::first(bytes, bytes.len()) {
        bytes = &bytes[size..];
        if let Frame::Event(event) = frame {
            // One that is refused is counted, as a live one is.
            let _ = extension.inbox.offer(*event, 1, None);
        }
    }
    extension.inbox.take().events.into_iter().for_each(|event| extension.follow(event, &[], &mut out));
    extension.review(&[], &mut out);
    extension.close(&mut out);
    out.flush();
    Ok(())
}
