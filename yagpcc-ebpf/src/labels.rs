//! Changes of a session's application, role, and resource group or queue. They have no hook of their own.
//!
//! | Looked at | Which gives the labels of |
//! |---|---|
//! | After a login, and after each round trip | The next round trip |
//! | At `detail`, before each `BEGIN` and `COMPLETE` | The next statement of a pipeline or of a string |
//! | At `sampled`, before each `OBSERVED` | The statement that has been found |
//! | At the first receive after the probes or the window have changed | The round trip that it begins |
//!
//! A look costs two small reads, and yields `LABELS` only if it finds a change.

use yagpcc_common::{Labels, kind, role};

use crate::{
    backend::Backend,
    emit::{Draft, count_drop},
    maps::{generation, window},
    memory::User,
};

/// Whether the labels may have changed while no hook looked, or a record of them may have been lost.
#[inline(always)]
pub fn are_in_doubt(backend: &Backend) -> bool {
    let reported = &backend.process.labels;
    reported.digest == 0 || reported.generation != generation() || reported.window != window()
}

/// Reports the labels if they have changed. It overwrites the record and the payload in `draft`.
#[inline(always)]
pub fn report_if_changed(backend: &mut Backend, draft: &mut Draft) {
    if backend.process.role != role::CLIENT {
        return;
    }
    let server = backend.server;
    let entry = backend.process.status_entry;
    let reported = &mut backend.process.labels;
    reported.generation = generation();
    reported.window = window();
    if reported.application_address == 0 {
        reported.application_address = Labels::application_address(&User, server, entry);
    }
    let labels = draft.payload_as::<Labels>();
    labels.read_changing(&User, server, entry, reported.application_address);
    let digest = labels.digest();
    if digest == reported.digest && labels.role == reported.role {
        return;
    }
    let is_trusted = reported.digest != 0;
    reported.digest = 0;
    reported.role = labels.role;
    draft.begin_without_counters(backend, kind::LABELS);
    draft.payload_as::<Labels>().read_rest(&User, server, entry);
    if draft.try_send(backend) {
        backend.process.labels.digest = digest;
    } else if is_trusted {
        // A failure to send them again loses nothing more, so it is not counted.
        count_drop(backend, false);
    }
}
