//! Samples the active sessions each second, on a thread that no slow write can hold up.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use yagpcc_model::{LoadSource, Moment, Timestamp};

const SECOND_NANOS: u64 = 1_000_000_000;
/// A moment stands for no more than this. After a longer pause the rest of the time was not watched.
const MAX_MOMENT: Duration = Duration::from_secs(2);
/// While history is stuck, the oldest moments are dropped to stay within this. A moment counts as a sample too.
const MAX_WAITING_SAMPLES: usize = 200_000;
const MAX_SAMPLES_PER_WRITE: usize = 20_000;
/// Moments in which nothing was active wait for one in which something is, or until there are this many.
const MAX_IDLE_MOMENTS: usize = 15;

const fn size_of_moment(moment: &Moment) -> usize {
    1 + moment.samples.len() + moment.outsiders.len()
}

/// The moments that history has yet to store, the oldest first.
#[derive(Default)]
pub struct PendingMoments {
    waiting: VecDeque<Moment>,
    samples: usize,
}

impl PendingMoments {
    fn push(&mut self, moment: Moment) {
        self.samples += size_of_moment(&moment);
        self.waiting.push_back(moment);
        while self.samples > MAX_WAITING_SAMPLES
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.samples -= size_of_moment(&oldest);
        }
    }

    pub fn is_worth_a_write(&self) -> bool {
        self.samples > self.waiting.len() || self.waiting.len() >= MAX_IDLE_MOMENTS
    }

    /// Removes and returns the oldest moments, as many as one transaction stores.
    pub fn take(&mut self) -> Vec<Moment> {
        let mut taken = Vec::new();
        let mut samples = 0;
        while samples < MAX_SAMPLES_PER_WRITE
            && let Some(moment) = self.waiting.pop_front()
        {
            samples += size_of_moment(&moment);
            taken.push(moment);
        }
        self.samples -= samples;
        taken
    }

    /// Takes back moments that could not be stored.
    pub fn put_back(&mut self, moments: Vec<Moment>) {
        for moment in moments.into_iter().rev() {
            self.samples += size_of_moment(&moment);
            self.waiting.push_front(moment);
        }
    }
}

/// Starts the thread, which ends when nobody else has `pending`.
pub fn start(source: Box<dyn LoadSource>, pending: &Arc<Mutex<PendingMoments>>) -> io::Result<()> {
    let pending = Arc::downgrade(pending);
    thread::Builder::new().name("load-sampler".into()).spawn(move || run(source, &pending)).map(drop)
}

fn run(mut source: Box<dyn LoadSource>, pending: &Weak<Mutex<PendingMoments>>) {
    let mut previous = Instant::now();
    loop {
        // Moments are taken as the clock's seconds end, so that each of those has one.
        let into_second = Timestamp::now().nanos_since(Timestamp(0)) % SECOND_NANOS;
        thread::sleep(Duration::from_nanos(SECOND_NANOS - into_second));
        let Some(pending) = pending.upgrade() else { return };
        let length = std::mem::replace(&mut previous, Instant::now()).elapsed().min(MAX_MOMENT);
        let millis = (length + Duration::from_micros(500)).as_millis().try_into().unwrap_or(u32::MAX);
        if let Some(moment) = source.sample(Timestamp::now(), millis) {
            pending.lock().push(moment);
        }
    }
}
