//! The servers that the programs follow. Records and the kernel's table name each by a slot of one byte.

use yagpcc_target::{Postmaster, Target};

use super::{firings::RecordCounts, format::RecordFormat};

/// A server that the programs follow.
pub struct ProbedServer {
    pub postmaster: Postmaster,
    pub target: Target,
    pub format: RecordFormat,
    pub records: RecordCounts,
    /// It has stopped, and only its last backends are awaited.
    pub has_stopped: bool,
}

/// The probed servers by their slots, which are their indexes in the programs' `SERVERS` map.
#[derive(Default)]
pub struct ServerSlots(Vec<Option<ProbedServer>>);

impl ServerSlots {
    #[inline]
    pub fn get(&self, slot: u8) -> Option<&ProbedServer> {
        self.0.get(usize::from(slot))?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, slot: u8) -> Option<&mut ProbedServer> {
        self.0.get_mut(usize::from(slot))?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u8, &ProbedServer)> {
        (0..=u8::MAX).zip(&self.0).filter_map(|(slot, server)| Some((slot, server.as_ref()?)))
    }

    /// The running server whose postmaster has this pid, with its slot.
    pub fn find(&self, postmaster: i32) -> Option<(u8, &ProbedServer)> {
        self.iter().find(|(_, server)| server.postmaster.pid == postmaster && !server.has_stopped)
    }

    pub fn free_slot(&self) -> Option<u8> {
        (0..=u8::MAX).find(|&slot| self.get(slot).is_none())
    }

    pub fn insert(&mut self, slot: u8, server: ProbedServer) {
        let index = usize::from(slot);
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index] = Some(server);
    }

    pub fn take(&mut self, slot: u8) -> Option<ProbedServer> {
        self.0.get_mut(usize::from(slot))?.take()
    }

    pub fn mark_stopped(&mut self, postmaster: i32) {
        for server in self.0.iter_mut().flatten().filter(|server| server.postmaster.pid == postmaster) {
            server.has_stopped = true;
        }
    }

    /// Frees the slots of stopped servers that no process uses any more, and returns those servers.
    pub fn free_stopped(&mut self, is_in_use: impl Fn(u8) -> bool) -> Vec<ProbedServer> {
        let mut freed = Vec::new();
        for (slot, server) in (0..=u8::MAX).zip(&mut self.0) {
            freed.extend(server.take_if(|server| server.has_stopped && !is_in_use(slot)));
        }
        freed
    }
}
