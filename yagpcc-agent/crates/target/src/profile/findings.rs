//! What a host has found so far, in bounded memory.

use std::collections::BTreeMap;

use foldhash::HashMap;
use yagpcc_proto::{cluster::v1::Finding, ext::v1::SystemCalls};

use super::subject::Tag;

/// The most that a host keeps: half of what one message to the master may have.
const MAX_FINDINGS_BYTES: usize = 16 << 20;
/// What an entry is taken to cost beside its text.
const BYTES_PER_ENTRY: usize = 64;

/// What system calls are summed by.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CallGroup {
    segindex: i32,
    file: String,
    name: String,
}

/// System calls, summed by segment, file and name.
#[derive(Debug, Default)]
pub struct Calls(BTreeMap<CallGroup, SystemCalls>);

impl Calls {
    pub fn add(&mut self, more: SystemCalls) {
        let group = CallGroup { segindex: more.segindex, file: more.file.clone(), name: more.name.clone() };
        let Some(sum) = self.0.get_mut(&group) else {
            self.0.insert(group, more);
            return;
        };
        sum.count = sum.count.saturating_add(more.count);
        sum.bytes = sum.bytes.saturating_add(more.bytes);
        sum.seconds += more.seconds;
        sum.longest_seconds = sum.longest_seconds.max(more.longest_seconds);
    }

    /// How many sums there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The sums, with those that took the most time first.
    pub fn by_time(self) -> Vec<SystemCalls> {
        let mut sums: Vec<_> = self.0.into_values().collect();
        sums.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        sums
    }
}

/// What has been found of one slice of one statement on one segment.
#[derive(Default)]
struct SliceFindings {
    /// The samples of each folded stack.
    stacks: HashMap<String, u64>,
    calls: Calls,
}

/// The stacks and system calls of one capture.
#[derive(Default)]
pub struct Findings {
    by_tag: BTreeMap<Tag, SliceFindings>,
    bytes: usize,
    /// How many samples have been kept.
    pub samples: u64,
    /// How many samples and system calls have been lost.
    pub lost: u64,
}

impl Findings {
    /// Counts a stack's samples. Once there is no more room, those of a new stack are lost.
    pub fn add_stack(&mut self, tag: Tag, stack: String, samples: u64) {
        let stacks = &mut self.by_tag.entry(tag).or_default().stacks;
        if !stacks.contains_key(&stack) {
            if self.bytes > MAX_FINDINGS_BYTES {
                self.lost += samples;
                return;
            }
            self.bytes += BYTES_PER_ENTRY + stack.len();
        }
        *stacks.entry(stack).or_default() += samples;
        self.samples += samples;
    }

    /// Counts system calls. Once there is no more room, they are lost.
    pub fn add_calls(&mut self, tag: Tag, more: SystemCalls) {
        if self.bytes > MAX_FINDINGS_BYTES {
            self.lost += more.count;
            return;
        }
        let calls = &mut self.by_tag.entry(tag).or_default().calls;
        let entry_bytes = BYTES_PER_ENTRY + more.file.len();
        let before = calls.count();
        calls.add(more);
        if calls.count() > before {
            self.bytes += entry_bytes;
        }
    }

    pub fn into_messages(self) -> Vec<Finding> {
        let mut messages = Vec::with_capacity(self.by_tag.len());
        for (Tag { session, ccnt, segindex, slice }, found) in self.by_tag {
            let stacks = found.stacks.into_iter().collect();
            messages.push(Finding { session, ccnt, segindex, slice, stacks, calls: found.calls.by_time() });
        }
        messages
    }
}
