use bytemuck::{Pod, Zeroable, bytes_of_mut};

use crate::{Memory, ProbeGeneration, Server, Window};

/// Where a server keeps a session's [`Labels`]. An address or an offset is 0 if it could not be found.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct LabelLayout {
    /// The address of `OuterUserId`, which `SET ROLE` changes and a `SECURITY DEFINER` function does not.
    pub role: u64,
    /// The address of `role_string`, which points to the value of the setting `role`.
    pub role_setting: u64,
    /// The address of `MyQueueId`, if Greenplum's resource queues are on.
    pub queue: u64,
    /// The offsets of `st_userid` and `st_clientaddr` in the status entry.
    pub user: u32,
    pub client: u32,
    /// The offset of `st_rsgid`, if Greenplum's resource groups are on. They never are along with its queues.
    pub group: u32,
    pub padding: u32,
}

/// What a backend's memory says of whom its next statement is for. An OID is 0 if it could not be read.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Labels {
    /// The `application_name`, as a C string. It is held in words so that a probe can hash it quickly.
    pub application: [u64; 8],
    /// The name that `SET ROLE` was given, or `none`.
    pub role_setting: [u8; 64],
    /// The start of the client's `sockaddr`, which holds any IP address.
    pub client: [u8; 24],
    /// The OID of the role in effect.
    pub role: u32,
    /// The OID of the role that has logged in.
    pub user: u32,
    /// The OID of the resource group that the open transaction is in, or of the session's resource queue. It is 0
    /// between transactions, or until a statement under the present role has asked for a queue.
    pub resource: u32,
    /// Non-zero if `application` could be read.
    pub has_application: u32,
}

impl Labels {
    /// Reads all the labels of the backend whose status entry is at `entry`.
    pub fn read(memory: &impl Memory, server: &Server, entry: u64) -> Self {
        let mut labels = Self::zeroed();
        labels.read_changing(memory, server, entry, Self::application_address(memory, server, entry));
        labels.read_rest(memory, server, entry);
        labels
    }

    /// Where the status entry at `entry` has its application's name. That never moves.
    #[inline]
    pub fn application_address(memory: &impl Memory, server: &Server, entry: u64) -> u64 {
        memory.pointer(entry.wrapping_add(server.status.application.into()))
    }

    /// Reads the labels that show whether anything has changed. On PostgreSQL that takes two reads.
    ///
    /// A read that fails leaves zeros. Its outcome is not tested, since each branch here costs the verifier much time.
    #[inline]
    pub fn read_changing(&mut self, memory: &impl Memory, server: &Server, entry: u64, application: u64) {
        let layout = &server.labels;
        self.has_application = memory.fill(application, bytes_of_mut(&mut self.application)).into();
        memory.fill(layout.role, bytes_of_mut(&mut self.role));
        self.resource = 0;
        let resource = layout.queue | field_of(entry, layout.group);
        if resource != 0 {
            memory.fill(resource, bytes_of_mut(&mut self.resource));
        }
    }

    /// Reads the labels that never change, or only along with the others.
    #[inline]
    pub fn read_rest(&mut self, memory: &impl Memory, server: &Server, entry: u64) {
        let layout = &server.labels;
        memory.fill(field_of(entry, layout.user), bytes_of_mut(&mut self.user));
        memory.fill(field_of(entry, layout.client), &mut self.client);
        let mut name = 0_u64;
        memory.fill(layout.role_setting, bytes_of_mut(&mut name));
        memory.text(name, &mut self.role_setting);
    }

    /// A hash of the application and the resource group or queue, which is never 0.
    #[inline]
    pub fn digest(&self) -> u64 {
        const ODD_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut digest = u64::from(self.has_application) << 32 | u64::from(self.resource);
        for word in self.application {
            digest = digest.wrapping_mul(ODD_MULTIPLIER).rotate_left(32) ^ word;
        }
        digest.wrapping_mul(ODD_MULTIPLIER) | 1
    }
}

/// The address of a field of the status entry at `entry`, or 0 if its offset is not known.
#[inline]
fn field_of(entry: u64, offset: u32) -> u64 {
    // This is 1 for any offset but 0, and needs no branch.
    let is_known = (u64::from(offset) + u64::from(u32::MAX)) >> 32;
    entry.wrapping_add(offset.into()).wrapping_mul(is_known)
}

/// What the probes have last told the agent of a backend's [`Labels`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ReportedLabels {
    /// [`Labels::application_address`], or 0 until it has been read.
    pub application_address: u64,
    /// [`Labels::digest`], or 0 if the agent may not know the labels.
    pub digest: u64,
    /// The role is compared whole, so that no choice of an application's name can hide a change of it.
    pub role: u32,
    /// The probes and the window under which the labels were last looked at.
    pub generation: ProbeGeneration,
    pub window: Window,
    pub padding: u32,
}
