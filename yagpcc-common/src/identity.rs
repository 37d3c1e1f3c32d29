use bytemuck::{Pod, Zeroable};

use crate::{Memory, Server};

/// Who a backend serves. The probes send it at login, because a short connection is gone before
/// the agent could look; for older backends the agent reads it itself.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Identity {
    /// Microseconds since 2000.
    pub backend_start: i64,
    /// As the server sees it, which inside a container is not the host's.
    pub pid: i64,
    pub user: [u8; 64],
    pub database: [u8; 64],
    pub application: [u8; 64],
    pub client_host: [u8; 64],
    pub client_port: [u8; 8],
    /// The database's encoding, by name.
    pub encoding: [u8; 24],
    /// On Greenplum, when the coordinator's postmaster started, in microseconds since 2000.
    pub cluster_start: i64,
    /// On Greenplum 6, when this server's shared memory was made, in Unix seconds. Later versions do not keep
    /// that, and there it is when the server began to take connections.
    pub epoch: i32,
    /// On Greenplum, `gp_session_id`.
    pub session: i32,
}

impl Identity {
    /// Fills in place, since the struct is too large for an eBPF stack.
    #[inline]
    pub fn read(&mut self, memory: &impl Memory, server: &Server) {
        let port = memory.pointer(server.my_port);
        let entry = memory.pointer(server.my_status_entry);
        let field = |base: u64, offset: u32| base.wrapping_add(offset.into());
        let follow = |base: u64, offset: u32| memory.pointer(field(base, offset));

        self.backend_start = memory.value(field(entry, server.status.backend_start)).unwrap_or(0);
        self.pid = memory.value::<i32>(field(entry, server.status.pid)).unwrap_or(0).into();
        memory.text(follow(port, server.port_user), &mut self.user);
        memory.text(follow(port, server.port_database), &mut self.database);
        memory.text(follow(entry, server.status.application), &mut self.application);
        memory.text(follow(port, server.port_remote_host), &mut self.client_host);
        memory.text(follow(port, server.port_remote_port), &mut self.client_port);
        memory.text(follow(memory.pointer(server.database_encoding), 0), &mut self.encoding);
        self.cluster_start = memory.value(server.greenplum.start_time).unwrap_or(0);
        let greenplum = &server.greenplum;
        let epoch =
            if greenplum.epoch == 0 { greenplum.accepting_since } else { memory.pointer(greenplum.epoch) };
        self.epoch = memory.value(epoch).unwrap_or(0);
        self.session = memory.value(server.greenplum.session_id).unwrap_or(0);
    }
}
