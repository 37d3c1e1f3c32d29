//! Which rules can apply to an owner. Thousands of sessions have few owners, so this is worked out once for each.

use std::hash::{BuildHasher, RandomState};

use foldhash::HashMap;

use super::LoadedRule;
use crate::definition::{Labels, Selection};

/// Past this many owners, all are forgotten. A client can give each of its statements another application's name.
const MAX_SCOPES: usize = 6000;

/// The rules that an owner's labels do not rule out.
pub struct Scope {
    /// Their places among all the rules.
    pub rules: Vec<usize>,
    /// The places of the figures that they need.
    pub measures: Vec<usize>,
}

/// The scopes under one set of rules.
#[derive(Default)]
pub struct Scopes {
    by_hash: HashMap<u64, Scope>,
    /// It has a secret key, so that no client can choose a name that gets another owner's scope.
    hasher: RandomState,
}

impl Scopes {
    /// `owner` has no statement, so that a tag or a shape rules nothing out.
    pub fn of(&mut self, owner: &Labels, rules: &[LoadedRule]) -> &Scope {
        if self.by_hash.len() >= MAX_SCOPES {
            self.by_hash.clear();
        }
        let hash = self.hasher.hash_one([owner.user, owner.database, owner.application, owner.group]);
        self.by_hash.entry(hash).or_insert_with(|| Scope::new(owner, rules))
    }
}

impl Scope {
    fn new(owner: &Labels, all: &[LoadedRule]) -> Self {
        let rules: Vec<_> =
            (0..all.len()).filter(|&place| all[place].rule.selects(owner) != Selection::No).collect();
        let thresholds = rules.iter().flat_map(|&place| &all[place].thresholds);
        let mut measures: Vec<_> = thresholds.map(|&(place, _)| place).collect();
        measures.sort_unstable();
        measures.dedup();
        measures.shrink_to_fit();
        Self { rules, measures }
    }
}
