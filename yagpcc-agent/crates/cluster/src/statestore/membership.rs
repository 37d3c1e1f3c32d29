//! Works out who is in the cluster from the `membership` topic, as every agent does.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use prost::Message;
use yagpcc_proto::cluster::v1::Member;

use super::blacklist::{Blacklist, Standing};

/// How long agents have to find a new master before they count as gone.
const RECOVERY_GRACE: Duration = Duration::from_secs(10);

/// The members at one moment. A snapshot never changes, so whoever holds one needs no lock.
#[derive(Debug, Default)]
pub struct MembershipSnapshot {
    /// Grows by one with each snapshot that differs from the one before.
    pub version: u64,
    /// The members, by host name.
    pub members: BTreeMap<String, Member>,
    /// The hosts that are blacklisted or on probation.
    pub standings: BTreeMap<String, Standing>,
    /// For each group, its hosts that are neither quiescing nor blacklisted.
    pub groups: BTreeMap<String, Vec<String>>,
}

impl MembershipSnapshot {
    fn new(version: u64, members: BTreeMap<String, Member>, standings: BTreeMap<String, Standing>) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (host, member) in &members {
            let available = groups.entry(member.group.clone()).or_default();
            if !member.quiescing && standings.get(host) != Some(&Standing::Blacklisted) {
                available.push(host.clone());
            }
        }
        Self { version, members, standings, groups }
    }
}

/// One agent's view of the cluster's members.
#[derive(Debug, Default)]
pub struct Membership {
    last_snapshot: Arc<MembershipSnapshot>,
    /// The members that the topic lists now.
    listed: BTreeMap<String, Member>,
    recovering_until: Option<Instant>,
    pub blacklist: Blacklist,
}

impl Membership {
    /// Replaces the listed members with the topic's entries, leaving out any that cannot be decoded.
    pub fn apply<'a>(&mut self, entries: impl Iterator<Item = (&'a String, &'a Vec<u8>)>) {
        self.listed = entries
            .filter_map(|(host, value)| Some((host.clone(), Member::decode(&value[..]).ok()?)))
            .collect();
    }

    /// Keeps the present members for a while, because a new master's topic fills only as they find it.
    pub fn begin_recovery(&mut self, now: Instant) {
        self.recovering_until = Some(now + RECOVERY_GRACE);
    }

    pub fn is_recovering(&self, now: Instant) -> bool {
        self.recovering_until.is_some_and(|until| now < until)
    }

    /// Returns the members as of `now`, in a new snapshot only if something has changed.
    pub fn snapshot(&mut self, now: Instant) -> Arc<MembershipSnapshot> {
        let last = &self.last_snapshot;
        let mut members = if self.is_recovering(now) { last.members.clone() } else { BTreeMap::new() };
        members.extend(self.listed.clone());
        let standings = self.blacklist.standings(now);
        if members != last.members || standings != last.standings {
            self.last_snapshot = Arc::new(MembershipSnapshot::new(last.version + 1, members, standings));
        }
        Arc::clone(&self.last_snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::statestore::topic::Entries;

    fn list(membership: &mut Membership, hosts: &[(&str, bool)]) {
        let encode = |quiescing| Member { group: "g".into(), quiescing, ..Member::default() }.encode_to_vec();
        let entries: Entries =
            hosts.iter().map(|&(host, quiescing)| (host.into(), encode(quiescing))).collect();
        membership.apply(entries.iter());
    }

    #[test]
    fn a_group_has_neither_quiescing_nor_blacklisted_hosts_and_old_snapshots_stand() {
        let mut membership = Membership::default();
        let now = Instant::now();
        list(&mut membership, &[("a", false), ("b", true), ("c", false)]);
        let before = membership.snapshot(now);
        membership.blacklist.add("c", now);
        let after = membership.snapshot(now);
        assert!(before.groups["g"] == ["a", "c"] && after.groups["g"] == ["a"] && after.members.len() == 3);
        assert_eq!([before.version, after.version, membership.snapshot(now).version], [1, 2, 2]);
    }

    #[test]
    fn nobody_leaves_while_a_new_master_is_being_found() {
        let mut membership = Membership::default();
        let now = Instant::now();
        list(&mut membership, &[("a", false), ("b", false)]);
        membership.snapshot(now);
        membership.begin_recovery(now);
        list(&mut membership, &[("a", false)]);
        assert_eq!(membership.snapshot(now + RECOVERY_GRACE / 2).version, 1);
        assert_eq!(membership.snapshot(now + RECOVERY_GRACE).groups["g"], ["a"]);
    }
}
