//! Starts and stops the collector's thread.

use std::{sync::Arc, thread};

use tokio::sync::watch;
use yagpcc_model::Sink;

use crate::{
    commands::{CollectorCommand, CommandQueue},
    ebpf::Kernel,
    event_loop::{EventLoop, StartError},
    handle::CollectorHandle,
    settings::{Bounds, CollectorSettings},
    source::PushSource,
};

/// Closes the queue of commands however the collector's thread ends, so that nobody waits for it in vain.
struct CloseOnDrop(Arc<CommandQueue>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Collects until it is dropped.
pub struct Collector {
    pub handle: CollectorHandle,
    /// What is known of the kernel, or `None` if no eBPF was loaded at the start.
    pub kernel: Option<Kernel>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Collector {
    /// Starts collecting, and returns once the running servers are being watched.
    ///
    /// `extension` is the source for the messages of a server's extension, if any are to be received.
    pub fn start(
        bounds: Bounds,
        settings: CollectorSettings,
        mut extension: Option<Box<dyn PushSource>>,
        sink: Sink,
    ) -> Result<Self, StartError> {
        let commands = Arc::new(CommandQueue::new()?);
        if let Some(extension) = &mut extension {
            let commands = Arc::clone(&commands);
            extension.set_waker(Box::new(move || commands.wake()));
        }
        let (announce, servers) = watch::channel(Vec::new());
        let event_loop = EventLoop::start(bounds, settings, sink, &commands, announce, extension)?;
        let kernel = event_loop.kernel();
        let poll_pacer = event_loop.poll_pacer();
        let queue = CloseOnDrop(Arc::clone(&commands));
        let thread =
            thread::Builder::new().name("collector".into()).spawn(move || event_loop.run(&queue.0))?;
        Ok(Self { handle: CollectorHandle { commands, servers, poll_pacer }, kernel, thread: Some(thread) })
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.handle.commands.push(CollectorCommand::Stop);
        // A panic there has already been printed.
        let _ = self.thread.take().map(thread::JoinHandle::join);
    }
}
