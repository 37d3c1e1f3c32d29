//! Who is in the cluster, as every agent makes it out from the `membership` topic.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use prost::Message;
use yagpcc_proto::cluster::v1::Member;

use crate::blacklist::{Blacklist, Standing};

/// How long agents have to find a new master before they count as gone.
const GRACE: Duration = Duration::from_secs(10);

/// It never changes, so whoever holds one needs no lock.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub version: u64,
    pub members: BTreeMap<String, Member>,
    pub standings: BTreeMap<String, Standing>,
    /// The members that are neither quiescing nor blacklisted.
    pub groups: BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Default)]
pub struct Membership {
    current: Arc<Snapshot>,
    /// As the topic has them.
    latest: BTreeMap<String, Member>,
    recovering_until: Option<Instant>,
    pub blacklist: Blacklist,
}

impl Membership {
    pub fn take<'a>(&mut self, entries: impl Iterator<Item = (&'a String, &'a Vec<u8>)>) {
        self.latest = entries
            .filter_map(|(host, value)| Some((host.clone(), Member::decode(&value[..]).ok()?)))
            .collect();
    }

    /// Takes in that the master is a new one, whose topic fills only as the members find it.
    pub fn recover(&mut self, now: Instant) {
        self.recovering_until = Some(now + GRACE);
    }

    pub fn is_recovering(&self, now: Instant) -> bool {
        self.recovering_until.is_some_and(|until| now < until)
    }

    pub fn snapshot(&mut self, now: Instant) -> Arc<Snapshot> {
        let mut members =
            if self.is_recovering(now) { self.current.members.clone() } else { BTreeMap::new() };
        members.extend(self.latest.clone());
        let standings = self.blacklist.standings(now);
        if (&members, &standings) != (&self.current.members, &self.current.standings) {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for (host, member) in &members {
                let is_available = !member.quiescing && standings.get(host) != Some(&Standing::Blacklisted);
                groups.entry(member.group.clone()).or_default().extend(is_available.then(|| host.clone()));
            }
            self.current =
                Arc::new(Snapshot { version: self.current.version + 1, members, standings, groups });
        }
        Arc::clone(&self.current)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topic::Entries;

    fn take(membership: &mut Membership, hosts: &[(&str, bool)]) {
        let encode = |quiescing| Member { group: "g".into(), quiescing, ..Member::default() }.encode_to_vec();
        let entries: Entries =
            hosts.iter().map(|&(host, quiescing)| (host.into(), encode(quiescing))).collect();
        membership.take(entries.iter());
    }

    #[test]
    fn a_group_has_neither_quiescing_nor_blacklisted_hosts_and_old_snapshots_stand() {
        let (mut membership, now) = (Membership::default(), Instant::now());
        take(&mut membership, &[("a", false), ("b", true), ("c", false)]);
        let before = membership.snapshot(now);
        membership.blacklist.add("c", now);
        let after = membership.snapshot(now);
        assert!(before.groups["g"] == ["a", "c"] && after.groups["g"] == ["a"] && after.members.len() == 3);
        assert_eq!([before.version, after.version, membership.snapshot(now).version], [1, 2, 2]);
    }

    #[test]
    fn nobody_leaves_while_a_new_master_is_being_found() {
        let (mut membership, now) = (Membership::default(), Instant::now());
        take(&mut membership, &[("a", false), ("b", false)]);
        membership.snapshot(now);
        membership.recover(now);
        take(&mut membership, &[("a", false)]);
        assert_eq!(membership.snapshot(now + GRACE / 2).version, 1);
        assert_eq!(membership.snapshot(now + GRACE).groups["g"], ["a"]);
    }
}
