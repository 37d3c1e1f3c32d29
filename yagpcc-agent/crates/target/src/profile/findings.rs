//! What a host has found so far, in bounded memory.

use std::collections::BTreeMap;

use foldhash::HashMap;
use yagpcc_proto::{cluster::v1::Finding, ext::v1::SystemCalls};

use super::Tag;

/// Half of what one message to the master may have.
const MAX_BYTES: usize = 16 << 20;
const BYTES_PER_ENTRY: usize = 64;

/// By segment, file and name.
#[derive(Debug, Default)]
pub struct Calls(BTreeMap<(i32, String, String), SystemCalls>);

impl Calls {
    pub fn add(&mut self, more: SystemCalls) {
        let merge = |sum: &mut SystemCalls| {
            (sum.count, sum.bytes) =
                (sum.count.saturating_add(more.count), sum.bytes.saturating_add(more.bytes));
            (sum.seconds, sum.longest_seconds) =
                (sum.seconds + more.seconds, sum.longest_seconds.max(more.longest_seconds));
        };
        self.0.entry((more.segindex, more.file.clone(), more.name.clone())).and_modify(merge).or_insert(more);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn by_time(self) -> Vec<SystemCalls> {
        let mut all: Vec<_> = self.0.into_values().collect();
        all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        all
    }
}

#[derive(Default)]
pub struct Findings {
    by_tag: BTreeMap<Tag, (HashMap<String, u64>, Calls)>,
    bytes: usize,
    pub samples: u64,
    pub lost: u64,
}

impl Findings {
    pub fn add_stack(&mut self, tag: Tag, stack: String, samples: u64) {
        let stacks = &mut self.by_tag.entry(tag).or_default().0;
        if !stacks.contains_key(&stack) {
            if self.bytes > MAX_BYTES {
                return self.lost += samples;
            }
            self.bytes += BYTES_PER_ENTRY + stack.len();
        }
        *stacks.entry(stack).or_default() += samples;
        self.samples += samples;
    }

    pub fn add_calls(&mut self, tag: Tag, more: SystemCalls) {
        if self.bytes > MAX_BYTES {
            return self.lost += more.count;
        }
        let (calls, bytes) = (&mut self.by_tag.entry(tag).or_default().1, BYTES_PER_ENTRY + more.file.len());
        let before = calls.count();
        calls.add(more);
        self.bytes += (calls.count() - before) * bytes;
    }

    pub fn into_messages(self) -> Vec<Finding> {
        let message =
            |(Tag { session, ccnt, segindex, slice }, (stacks, calls)): (Tag, (HashMap<_, _>, Calls))| {
                Finding {
                    session,
                    ccnt,
                    segindex,
                    slice,
                    stacks: stacks.into_iter().collect(),
                    calls: calls.by_time(),
                }
            };
        self.by_tag.into_iter().map(message).collect()
    }
}
