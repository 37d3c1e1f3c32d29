//! Turns the labels that a backend's memory holds into the owner of its statements.

use std::{net::IpAddr, sync::Arc};

use yagpcc_common::Labels;
use yagpcc_model::{
    Owner, ResourceManager, RoleDirectory, UNKNOWN_LABEL,
    sql::{Encoding, TextEnding, mask_label},
};

/// The values of `sa_family` on Linux.
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// A buffer up to its first NUL, or all of it.
fn until_nul(buffer: &[u8]) -> &[u8] {
    buffer.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// The IP address in a `sockaddr`, if it has one.
fn ip_address(socket_address: &[u8; 24]) -> Option<IpAddr> {
    match u16::from_ne_bytes(*socket_address.first_chunk()?) {
        AF_INET => Some(IpAddr::from(*socket_address[4..].first_chunk::<4>()?)),
        AF_INET6 => Some(IpAddr::from(*socket_address.last_chunk::<16>()?)),
        _ => None,
    }
}

/// The name that `SET ROLE` was given, unless no role is set.
fn role_setting(labels: &Labels) -> Option<&[u8]> {
    Some(until_nul(&labels.role_setting)).filter(|name| !name.is_empty() && *name != b"none")
}

/// Follows one session's owner.
#[derive(Debug)]
pub struct SessionOwner {
    encoding: Encoding,
    directory: Arc<RoleDirectory>,
    /// Whether the server's resource manager governs the session. It does not in Greenplum's utility mode.
    is_governed: bool,
    /// The labels that were reported last. `None` while they are not known.
    labels: Option<Box<Labels>>,
    /// The OID of the role for which `SET ROLE` was last seen to be given a name, and that name. It stands in while
    /// the directory lacks the role.
    set_role: Option<(u32, Vec<u8>)>,
    current: Arc<Owner>,
}

impl SessionOwner {
    /// The owner of a session that has logged in as `login`, whose labels are not known yet.
    pub fn new(
        login: &Arc<Owner>,
        encoding: Encoding,
        directory: Arc<RoleDirectory>,
        is_governed: bool,
    ) -> Self {
        let current = Arc::clone(login);
        let mut owner = Self { encoding, directory, is_governed, labels: None, set_role: None, current };
        owner.update();
        owner
    }

    /// The owner of a statement that begins now.
    pub const fn current(&self) -> &Arc<Owner> {
        &self.current
    }

    pub fn on_labels(&mut self, labels: &Labels) {
        let earlier_setting = self.labels.as_deref().and_then(role_setting);
        // `SET SESSION AUTHORIZATION` changes the role too, and some versions then leave the setting as it was.
        if let Some(name) = role_setting(labels).filter(|&name| Some(name) != earlier_setting) {
            self.set_role = Some((labels.role, name.to_vec()));
            if self.directory.roles.get(&labels.role).is_none_or(|role| role.name != name) {
                self.directory.mark_outdated();
            }
        }
        **self.labels.get_or_insert_with(|| Box::new(*labels)) = *labels;
        self.update();
    }

    /// Notes that the labels may have changed unseen.
    pub fn forget_labels(&mut self) {
        self.labels = None;
        self.update();
    }

    /// Takes names from this directory from now on, the user's too.
    pub fn on_directory(&mut self, directory: &Arc<RoleDirectory>) {
        self.directory = Arc::clone(directory);
        if let Some(user) = self.labels.as_ref().and_then(|labels| directory.roles.get(&labels.user))
            && let name = self.decode(&user.name)
            && name != self.current.user
        {
            Arc::make_mut(&mut self.current).user = name;
        }
        self.update();
    }

    /// The owner by labels that have been read from outside. They say nothing of the session's later statements.
    pub fn by_reading(&self, labels: &Labels) -> Arc<Owner> {
        let owner = self.describe(Some(labels));
        if owner == *self.current { Arc::clone(&self.current) } else { Arc::new(owner) }
    }

    fn update(&mut self) {
        let owner = self.describe(self.labels.as_deref());
        if owner != *self.current {
            self.current = Arc::new(owner);
        }
    }

    fn decode(&self, name: &[u8]) -> String {
        self.encoding.decode(name, TextEnding::Whole).into_owned()
    }

    fn describe(&self, labels: Option<&Labels>) -> Owner {
        let or_unknown = |label: Option<String>| label.unwrap_or_else(|| UNKNOWN_LABEL.into());
        let resource = |manager| {
            let applies = self.is_governed && self.directory.manager == manager;
            if applies { or_unknown(labels.and_then(|labels| self.resource(labels))) } else { String::new() }
        };
        // With `log_hostname` on, the login has told only the client's name.
        let client = labels.and_then(|labels| ip_address(&labels.client));
        Owner {
            resource_group: resource(ResourceManager::Groups),
            resource_queue: resource(ResourceManager::Queues),
            role: or_unknown(labels.and_then(|labels| self.role(labels))),
            application: or_unknown(labels.and_then(|labels| self.application(labels))),
            client_address: client.map_or_else(|| self.current.client_address.clone(), |ip| ip.to_string()),
            ..self.current.account()
        }
    }

    fn application(&self, labels: &Labels) -> Option<String> {
        let name = until_nul(bytemuck::bytes_of(&labels.application));
        (labels.has_application != 0).then(|| mask_label(self.decode(name)))
    }

    /// The name of the role in effect, which is empty if that is the user.
    fn role(&self, labels: &Labels) -> Option<String> {
        if labels.role == 0 || labels.user == 0 {
            return None;
        }
        if labels.role == labels.user {
            return Some(String::new());
        }
        if let Some(role) = self.directory.roles.get(&labels.role) {
            return Some(self.decode(&role.name));
        }
        self.directory.mark_outdated();
        self.set_role.as_ref().filter(|(oid, _)| *oid == labels.role).map(|(_, name)| self.decode(name))
    }

    /// The name of the resource group or queue. It is that of the role in effect until the server has settled on one.
    fn resource(&self, labels: &Labels) -> Option<String> {
        let directory = &*self.directory;
        let role = directory.roles.get(&labels.role);
        // No queue holds up a superuser.
        if directory.manager == ResourceManager::Queues && role.is_some_and(|role| role.is_superuser) {
            return Some(String::new());
        }
        let settled = Some(labels.resource).filter(|&oid| oid != 0);
        let name = settled.or(role.map(|role| role.resource)).and_then(|oid| directory.resources.get(&oid));
        if name.is_none() {
            directory.mark_outdated();
        }
        name.map(|name| self.decode(name))
    }
}
