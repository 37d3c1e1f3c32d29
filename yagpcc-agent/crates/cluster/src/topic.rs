//! A versioned map on the master, and its copy on a subscriber.

use std::collections::BTreeMap;

use yagpcc_proto::cluster::v1::{Delta, Entry};

pub type Entries = BTreeMap<String, Vec<u8>>;

#[derive(Debug)]
pub struct Topic {
    /// Each with the version that last changed it. `None` is a deletion that someone has yet to hear of.
    entries: BTreeMap<String, (u64, Option<Vec<u8>>)>,
    /// Those keys by those versions.
    log: BTreeMap<u64, String>,
    pub version: u64,
    /// Deletions up to this version are forgotten.
    collected: u64,
}

impl Default for Topic {
    fn default() -> Self {
        // Version 0 is a subscriber's who has nothing, and even an empty topic is news to it.
        Self { entries: BTreeMap::new(), log: BTreeMap::new(), version: 1, collected: 1 }
    }
}

impl Topic {
    /// `None` deletes. Returns the version that the entry has now.
    pub fn put(&mut self, key: &str, value: Option<Vec<u8>>) -> u64 {
        match self.entries.get(key) {
            Some((version, known)) if *known == value => return *version,
            None if value.is_none() => return self.version,
            Some((version, _)) => _ = self.log.remove(version),
            None => {}
        }
        self.version += 1;
        self.log.insert(self.version, key.into());
        self.entries.insert(key.into(), (self.version, value));
        self.version
    }

    /// Leaves the entry if someone has written it since.
    pub fn delete_if_at(&mut self, key: &str, version: u64) {
        if self.entries.get(key).is_some_and(|(now, _)| *now == version) {
            self.put(key, None);
        }
    }

    pub fn replace(&mut self, entries: &Entries) {
        let gone: Vec<_> = self.entries.keys().filter(|key| !entries.contains_key(*key)).cloned().collect();
        for key in &gone {
            self.put(key, None);
        }
        for (key, value) in entries {
            self.put(key, Some(value.clone()));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Vec<u8>)> {
        self.entries.iter().filter_map(|(key, (_, value))| Some((key, value.as_ref()?)))
    }

    /// `None` if a subscriber who has that version lacks nothing.
    pub fn delta(&self, from_version: u64) -> Option<Delta> {
        let entry = |key: &String| Entry { key: key.clone(), value: self.entries[key].1.clone() };
        let (from_version, entries) = match from_version {
            _ if from_version == self.version => return None,
            _ if (self.collected..self.version).contains(&from_version) => {
                (from_version, self.log.range(from_version + 1..).map(|(_, key)| entry(key)).collect())
            }
            _ => (0, self.iter().map(|(key, _)| entry(key)).collect()),
        };
        Some(Delta { from_version, to_version: self.version, entries })
    }

    /// Forgets the deletions that every subscriber has heard of.
    pub fn collect(&mut self, heard: u64) {
        self.collected = self.collected.max(heard.min(self.version));
        let is_spent =
            |_: &String, (version, value): &mut (u64, Option<_>)| value.is_none() && *version <= heard;
        for (_, (version, _)) in self.entries.extract_if(.., is_spent) {
            self.log.remove(&version);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Replica {
    pub version: u64,
    pub entries: Entries,
}

impl Replica {
    /// `None` if the delta does not start from this version.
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
        let (first, heard) = (topic.put("a", Some(vec![1])), topic.put("b", Some(vec![1])));
        assert!(topic.put("b", Some(vec![1])) == heard && topic.delta(heard).is_none());
        topic.put("a", Some(vec![2]));
        topic.delete_if_at("a", first);
        assert_eq!(topic.delta(heard).unwrap().entries, [Entry { key: "a".into(), value: Some(vec![2]) }]);
        topic.delete_if_at("b", heard);
        topic.collect(topic.version);
        assert_eq!(
            (topic.entries.len(), topic.log.len(), topic.delta(heard).unwrap().from_version),
            (1, 1, 0)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_replica_catches_up_from_anywhere(steps in vec((0..5_u8, option::of(0..3_u8), 0..6_u8), 1..60)) {
            let (mut topic, mut replica) = (Topic::default(), Replica::default());
            for (key, value, then) in steps {
                topic.put(&key.to_string(), value.map(|value| vec![value]));
                match (then, topic.delta(replica.version)) {
                    (0, _) => topic.collect(topic.version - u64::from(key % 2)),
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
