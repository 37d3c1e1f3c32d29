//! The list of those who are told of finished statements.

use std::{num::NonZeroU64, time::Duration};

use yagpcc_model::{FinishedQuery, QuerySerial, StoreSubscriber};

pub struct Subscribers {
    all: Vec<Box<dyn StoreSubscriber>>,
    /// The shortest elapsed time from which any of them needs statements one by one.
    precise_from: Duration,
    next_serial: NonZeroU64,
}

impl Default for Subscribers {
    fn default() -> Self {
        Self { all: Vec::new(), precise_from: Duration::MAX, next_serial: NonZeroU64::MIN }
    }
}

impl Subscribers {
    pub fn add(&mut self, subscriber: Box<dyn StoreSubscriber>) {
        self.precise_from = self.precise_from.min(subscriber.precise_from());
        self.all.push(subscriber);
    }

    pub const fn precise_from(&self) -> Duration {
        self.precise_from
    }

    /// Makes the same call on every subscriber.
    #[inline]
    pub fn notify(&mut self, call: impl Fn(&mut dyn StoreSubscriber)) {
        for subscriber in &mut self.all {
            call(&mut **subscriber);
        }
    }

    /// Publishes a statement that has just ended, and returns the serial number that it was given.
    #[inline]
    pub fn publish(&mut self, query: FinishedQuery) -> QuerySerial {
        let serial = QuerySerial(self.next_serial);
        self.next_serial = self.next_serial.saturating_add(1);
        self.notify(|subscriber| subscriber.on_finished(query, serial));
        serial
    }
}
