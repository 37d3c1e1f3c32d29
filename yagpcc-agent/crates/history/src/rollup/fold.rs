//! Holds a cube to a number of entries. Its total stays exact, and its costliest entries stay apart.

use std::hash::Hash;

use foldhash::{HashMap, HashSet};
use yagpcc_model::OTHER_LABEL;

use super::cube::{Cube, EntryKey, Losses, Measure};
use crate::labels::Label;

/// The order in which cheap entries lose their labels. A wait has few values, and is never lost.
const FOLD_ORDER: [Label; 8] = [
    Label::Tags,
    Label::Client,
    Label::Application,
    Label::Role,
    Label::Group,
    Label::Host,
    Label::Database,
    Label::User,
];

impl<M: Measure> Cube<M> {
    /// Folds the cheapest entries together. Half of `max_entries` is for shapes, and the rest for their labels.
    pub fn fold(&mut self, max_entries: usize) {
        if self.entries.len() <= max_entries {
            return;
        }
        let shapes = self.costliest(max_entries / 2, |key| key.shape);
        if self.entries.keys().any(|key| key.shape != 0 && !shapes.contains(&key.shape)) {
            self.losses = self.losses.with(Losses::SHAPES);
            self.doubtful.retain(|shape| shapes.contains(shape));
            self.rekey(|key| {
                let is_kept = shapes.contains(&key.shape);
                if is_kept { key } else { EntryKey { shape: 0, facet: M::without_shape(key.facet), ..key } }
            });
        }

        let kept = self.costliest(max_entries / 2, |key| key);
        let other = self.texts.place_of(OTHER_LABEL);
        for label in FOLD_ORDER {
            if self.entries.len() <= max_entries {
                return;
            }
            // A label with one value takes no room.
            let mut values =
                self.entries.keys().map(|key| key.labels[label as usize]).filter(|&value| value != other);
            let first = values.next();
            if values.all(|value| Some(value) == first) {
                continue;
            }
            self.losses = self.losses.with(Losses::of(label));
            self.rekey(|mut key| {
                if !kept.contains(&key) {
                    key.labels[label as usize] = other;
                }
                key
            });
        }
    }

    /// The keys that an entry can have had after a fold, beginning with its own.
    pub(super) fn folded_forms(&mut self, key: EntryKey<M::Facet>) -> Vec<EntryKey<M::Facet>> {
        let other = self.texts.place_of(OTHER_LABEL);
        let mut forms = Vec::new();
        for mut form in [key, EntryKey { shape: 0, facet: M::without_shape(key.facet), ..key }] {
            forms.push(form);
            for label in FOLD_ORDER.into_iter().filter(|&label| self.losses.has_any(Losses::of(label))) {
                form.labels[label as usize] = other;
                forms.push(form);
            }
        }
        forms
    }

    fn rekey(&mut self, change: impl Fn(EntryKey<M::Facet>) -> EntryKey<M::Facet>) {
        for (key, measure) in std::mem::take(&mut self.entries) {
            self.entries.entry(change(key)).and_modify(|sum| sum.merge(&measure)).or_insert(measure);
        }
    }

    /// The groups of entries that rank highest by any one cost: each cost's first, then each one's second, and so on.
    fn costliest<K: Copy + Eq + Hash>(
        &self,
        count: usize,
        group: impl Fn(EntryKey<M::Facet>) -> K,
    ) -> HashSet<K> {
        let mut sums = HashMap::<K, Vec<u64>>::default();
        for (&key, measure) in &self.entries {
            sums.entry(group(key))
                .and_modify(|sums| {
                    for (sum, cost) in sums.iter_mut().zip(measure.costs()) {
                        *sum = sum.saturating_add(cost);
                    }
                })
                .or_insert_with(|| measure.costs().collect());
        }
        if sums.len() <= count {
            return sums.into_keys().collect();
        }
        let groups: Vec<_> = sums.into_iter().collect();
        let mut best_ranks = vec![usize::MAX; groups.len()];
        let mut order = Vec::new();
        for cost in 0..groups[0].1.len() {
            order.clear();
            order.extend(groups.iter().enumerate().map(|(index, (_, sums))| (sums[cost], index)));
            order.retain(|&(sum, _)| sum != 0);
            order.sort_unstable_by(|one, other| other.cmp(one));
            for (rank, &(_, index)) in order.iter().enumerate() {
                best_ranks[index] = best_ranks[index].min(rank);
            }
        }
        let mut ranked: Vec<_> =
            best_ranks.into_iter().zip(groups).map(|(rank, (key, _))| (rank, key)).collect();
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.into_iter().take(count).map(|(_, key)| key).collect()
    }
}
