//! A versioned map on the master, and its copy on a subscriber.

use std::collections::BTreeMap;

use yagpcc_proto::cluster::v1::{Delta, Entry};

pub type Entries = BTreeMap<String, Vec<u8>>;

#[derive(Debug)]
struct VersionedValue {
    /// The topic's version when this entry last changed.
    version: u64,
    /// The value, or `None` for a deletion that some subscriber has yet to hear of.
    value: Option<Vec<u8>>,
}

/// A map whose every change has a version, so that a subscriber can be sent only what it lacks.
#[derive(Debug)]
pub struct Topic {
    entries: BTreeMap<String, VersionedValue>,
    /// The key of each entry, by the version at which it last changed.
    log: BTreeMap<u64, String>,
    pub version: u64,
    /// Deletions up to this version are forgotten, so no delta can start before it.
    compacted_through: u64,
}

impl Default for Topic {
    fn default() -> Self {
        // A subscriber that has nothing is at version 0, and even an empty topic is news to it.
        Self { entries: BTreeMap::new(), log: BTreeMap::new(), version: 1, compacted_through: 1 }
    }
}

impl Topic {
    /// Sets an entry, or with `None` deletes it. Returns the version that the entry has now.
    pub fn put(&mut self, key: &str, value: Option<Vec<u8>>) -> u64 {
        match self.entries.get(key) {
            Some(known) if known.value == value => return known.version,
            Some(known) => {
                self.log.remove(&known.version);
            }
            None if value.is_none() => return self.version,
            None => {}
        }
        self.version += 1;
        self.log.insert(self.version, key.into());
        self.entries.insert(key.into(), VersionedValue { version: self.version, value });
        self.version
    }

    /// Deletes an entry, unless it has been written since `version`.
    pub fn delete_if_at(&mut self, key: &str, version: u64) {
        if self.entries.get(key).is_some_and(|entry| entry.version == version) {
            self.put(key, None);
        }
    }

    /// Makes the topic hold exactly `entries`. Those that stay the same keep their versions.
    pub fn replace(&mut self, entries: &Entries) {
        let gone: Vec<_> = self.entries.keys().filter(|key| !entries.contains_key(*key)).cloned().collect();
        for key in &gone {
            self.put(key, None);
        }
        for (key, value) in entries {
            self.put(key, Some(value.clone()));
        }
    }

    /// Lists the entries that are not deleted.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Vec<u8>)> {
        self.entries.iter().filter_map(|(key, entry)| Some((key, entry.value.as_ref()?)))
    }

    /// Returns what a subscriber at `from_version` lacks, or `None` if it is up to date.
    ///
    /// If the changes since that version are not known, the delta is the whole topic, from version 0.
    pub fn delta(&self, from_version: u64) -> Option<Delta> {
        if from_version == self.version {
            return None;
        }
        let entry = |key: &String| Entry { key: key.clone(), value: self.entries[key].value.clone() };
        if (self.compacted_through..self.version).contains(&from_version) {
            let entries = self.log.range(from_version + 1..).map(|(_, key)| entry(key)).collect();
            return Some(Delta { from_version, to_version: self.version, entries });
        }
        let entries = self.iter().map(|(key, _)| entry(key)).collect();
        Some(Delta { from_version: 0, to_version: self.version, entries })
    }

    /// Forgets the deletions up to `oldest_version`, which every subscriber has heard of.
    pub fn compact(&mut self, oldest_version: u64) {
        self.compacted_through = self.compacted_through.max(oldest_version.min(self.version));
        let deletions =
            self.entries.extract_if(.., |_, entry| entry.value.is_none() && entry.version <= oldest_version);
        for (_, deletion) in deletions {
            self.log.remove(&deletion.version);
        }
    }
}

/// A subscriber's copy of a topic.
#[derive(Clone, Debug, Default)]
pub struct Replica {
    pub version: u64,
    pub entries: Entries,
}

impl Replica {
    /// Returns this copy with `delta` applied, or `None` if the delta starts from another version.
    pub fn after(&self, delta: Delta) -> Option<Self> {
        let mut entries = match delta.from_version {
            0 => Entries::new(),
            version if version == self.version => self.entries.clone(),
            _ => return None,
        };
        for Entry { key, value } in delta.entries {
            match value {
                Some(value) => entries.insert(key, value),
                None => entries.remove(&key),
            };
        }
        Some(Self { version: delta.to_version, entries })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_delta_has_only_what_changed_and_a_late_deletion_spares_a_newer_entry() {
        let mut topic = Topic::default();
        let first = topic.put("a", Some(vec![1]));
        let heard = topic.put("b", Some(vec![1]));
        assert!(topic.put("b", Some(vec![1])) == heard && topic.delta(heard).is_none());
        topic.put("a", Some(vec![2]));
        topic.delete_if_at("a", first);
        assert_eq!(topic.delta(heard).unwrap().entries, [Entry { key: "a".into(), value: Some(vec![2]) }]);
        topic.delete_if_at("b", heard);
        topic.compact(topic.version);
        assert_eq!(
            (topic.entries.len(), topic.log.len(), topic.delta(heard).unwrap().from_version),
            (1, 1, 0)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_replica_catches_up_from_anywhere(steps in vec((0..5_u8, option::of(0..3_u8), 0..6_u8), 1..60)) {
            let mut topic = Topic::default();
            let mut replica = Replica::default();
            for (key, value, then) in steps {
                topic.put(&key.to_string(), value.map(|value| vec![value]));
                match (then, topic.delta(replica.version)) {
                    (0, _) => topic.compact(topic.version - u64::from(key % 2)),
                    (1 | 2, delta) => {
                        replica = delta.map_or(Some(replica.clone()), |delta| replica.after(delta)).unwrap();
                        prop_assert!(replica.entries.iter().eq(topic.iter()));
                    }
                    _ => {}
                }
            }
        }
    }
}
