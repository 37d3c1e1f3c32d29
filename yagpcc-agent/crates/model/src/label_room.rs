//! Decides by which labels the sums of one shape are told apart, when there is no room for all.
//!
//! The labels are an owner's application, role and client address, and each tag. A client can give any of them endless
//! values, and their combinations multiply. So each label has its own limits, and only the one that passes them turns
//! into [`OTHER_LABEL`].

use std::{hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, HashSet, fast::RandomState};
use smallvec::SmallVec;

use crate::{OTHER_LABEL, Owner, Tags};

/// A label has no more values than this in one period.
const MAX_VALUES: usize = 256;
/// Tags with further keys are left out.
const MAX_TAG_KEYS: usize = 32;

/// A shape's first sum is free, and any other is extra. One label may cause this many extra sums in a period.
const MAX_EXTRA_OF_LABEL: usize = 1500;
/// The same for the client's address, since an application's servers all run the same statements.
const MAX_EXTRA_OF_CLIENT: usize = 500;
/// Past this many extra sums in all, a new one is told apart by no label that has several values.
const MAX_EXTRA: usize = 4000;
/// Past this many, it has no label and no tag of its own at all.
const HARD_MAX_EXTRA: usize = 6000;

const APPLICATION: u64 = 0;
const ROLE: u64 = 1;
const CLIENT: u64 = 2;
/// How many labels come before the tags.
const OWNER_LABELS: usize = 3;

/// What becomes of one of a statement's labels in its sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Kept,
    Other,
    LeftOut,
}

#[derive(Clone, Copy, Debug)]
struct Label {
    /// One of the constants above, or the hash of a tag's key.
    id: u64,
    /// The hash of the id and the value.
    value: u64,
    fate: Fate,
}

/// The labels of a statement, as its sum has them.
#[derive(Debug)]
pub struct SumLabels {
    labels: SmallVec<[Label; 8]>,
    key: u64,
}

impl SumLabels {
    /// A hash that is equal for equal labels.
    pub const fn key(&self) -> u64 {
        self.key
    }

    /// The sum's owner and tags, given those of the statement that the labels were made from.
    pub fn apply(&self, owner: &Arc<Owner>, tags: &Tags) -> (Arc<Owner>, Tags) {
        let (of_owner, of_tags) = self.labels.split_at(OWNER_LABELS);
        let are_kept = |labels: &[Label]| labels.iter().all(|label| label.fate == Fate::Kept);
        let shown = |label: &Label, value: &str| match label.fate {
            Fate::Kept => value.to_owned(),
            Fate::Other | Fate::LeftOut => OTHER_LABEL.to_owned(),
        };
        let owner = match of_owner {
            [application, role, client] if !are_kept(of_owner) => Arc::new(Owner {
                application: shown(application, &owner.application),
                role: shown(role, &owner.role),
                client_address: shown(client, &owner.client_address),
                ..Owner::clone(owner)
            }),
            _ => Arc::clone(owner),
        };
        if are_kept(of_tags) {
            return (owner, tags.clone());
        }
        let left = tags.iter().zip(of_tags).filter(|(_, label)| label.fate != Fate::LeftOut);
        (owner, left.map(|((key, value), label)| (key.to_owned(), shown(label, value))).collect())
    }
}

/// What one label has taken of the room.
#[derive(Debug, Default)]
struct LabelUse {
    values: HashSet<u64>,
    extra_sums: usize,
}

/// The room for the labels of one period's sums.
#[derive(Debug, Default)]
pub struct LabelRoom {
    hasher: RandomState,
    by_label: HashMap<u64, LabelUse>,
    extra_sums: usize,
}

impl LabelRoom {
    /// Begins a new period, in which equal labels have the same keys as before.
    pub fn restart(&mut self) {
        self.by_label.clear();
        self.extra_sums = 0;
    }

    /// All the labels of a statement. `tags` are those by which it is summed.
    #[inline]
    pub fn labels_of(&self, owner: &Owner, tags: &Tags) -> SumLabels {
        let of_owner =
            [(APPLICATION, &*owner.application), (ROLE, &owner.role), (CLIENT, &owner.client_address)];
        let of_tags = tags.iter().map(|(key, value)| (self.hasher.hash_one(key), value));
        let label = |(id, value)| Label { id, value: self.hash(id, value), fate: Fate::Kept };
        let labels: SmallVec<[Label; 8]> = of_owner.into_iter().chain(of_tags).map(label).collect();
        SumLabels { key: labels.iter().fold(0, |key, label| key.wrapping_add(label.value)), labels }
    }

    #[inline]
    fn hash(&self, id: u64, value: &str) -> u64 {
        self.hasher.hash_one((id, value))
    }

    /// Gives up as few of the labels as it must, until their sum exists or there is room for it.
    ///
    /// `exists` says whether the shape has a sum with that key, and `is_first` that it has none at all.
    pub fn fit(&mut self, labels: &mut SumLabels, is_first: bool, exists: impl Fn(u64) -> bool) {
        for index in 0..labels.labels.len() {
            let fate = self.fate_by_value(labels.labels[index], index);
            self.give_up(labels, index, fate);
        }
        while !exists(labels.key) {
            let cause = self.most_varied(labels);
            match cause {
                Some(index) if !self.has_room(labels.labels[index].id) => {
                    self.give_up(labels, index, Fate::Other);
                }
                _ => {
                    if !is_first {
                        self.count_extra(cause.map(|index| labels.labels[index].id));
                    }
                    return;
                }
            }
        }
    }

    /// Notes a label's value, and says whether there is room for that.
    fn fate_by_value(&mut self, label: Label, index: usize) -> Fate {
        let is_tag = index >= OWNER_LABELS;
        if self.extra_sums >= HARD_MAX_EXTRA {
            return if is_tag { Fate::LeftOut } else { Fate::Other };
        }
        if self.by_label.len() >= OWNER_LABELS + MAX_TAG_KEYS && !self.by_label.contains_key(&label.id) {
            return Fate::LeftOut;
        }
        if self.is_blank(label) {
            self.by_label.entry(label.id).or_default();
            return Fate::Kept;
        }
        let values = &mut self.by_label.entry(label.id).or_default().values;
        if values.len() < MAX_VALUES {
            values.insert(label.value);
        }
        if values.contains(&label.value) { Fate::Kept } else { Fate::Other }
    }

    /// Whether nothing would be gained by giving the label up.
    fn is_blank(&self, label: Label) -> bool {
        label.value == self.hash(label.id, "") || label.value == self.hash(label.id, OTHER_LABEL)
    }

    /// The place of the label that has the most values, and so is the likeliest cause of a further sum.
    fn most_varied(&self, labels: &SumLabels) -> Option<usize> {
        let kept = labels.labels.iter().enumerate();
        let kept = kept.filter(|(_, label)| label.fate == Fate::Kept && !self.is_blank(**label));
        let counts =
            kept.filter_map(|(index, label)| Some((self.by_label.get(&label.id)?.values.len(), index)));
        counts.filter(|&(values, _)| values > 1).max().map(|(_, index)| index)
    }

    fn has_room(&self, id: u64) -> bool {
        let most = if id == CLIENT { MAX_EXTRA_OF_CLIENT } else { MAX_EXTRA_OF_LABEL };
        self.extra_sums < MAX_EXTRA && self.by_label.get(&id).is_none_or(|used| used.extra_sums < most)
    }

    fn count_extra(&mut self, cause: Option<u64>) {
        self.extra_sums += 1;
        if let Some(used) = cause.and_then(|id| self.by_label.get_mut(&id)) {
            used.extra_sums += 1;
        }
    }

    fn give_up(&self, labels: &mut SumLabels, index: usize, fate: Fate) {
        let label = &mut labels.labels[index];
        let value = match fate {
            Fate::Kept => return,
            Fate::Other => self.hash(label.id, OTHER_LABEL),
            Fate::LeftOut => 0,
        };
        labels.key = labels.key.wrapping_sub(label.value).wrapping_add(value);
        *label = Label { id: label.id, value, fate };
    }
}
