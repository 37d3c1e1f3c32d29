//! Adds up what the hosts have found for one profile.

use yagpcc_proto::{
    cluster::v1::Finding,
    ext::v1::{Profile, SystemCalls},
};
use yagpcc_target::profile::{Calls, OFF_CPU, ON_CPU, Stacks};

const MAX_HOT_SPOTS: usize = 20;
const MAX_SHOWN_FILES: usize = 1000;
const MAX_COUNTED_FILES: usize = 100_000;

#[derive(Default)]
pub struct ProfileResults {
    stacks: Stacks,
    /// System calls, summed over their files.
    calls: Calls,
    /// System calls, by file and segment.
    files: Calls,
    /// Samples that a host or the master could not keep.
    lost: u64,
}

impl ProfileResults {
    pub const fn add_lost(&mut self, samples: u64) {
        self.lost = self.lost.saturating_add(samples);
    }

    pub fn add(&mut self, finding: Finding) {
        let origin = (finding.segindex, finding.slice);
        for (stack, samples) in finding.stacks {
            let is_kept = samples.try_into().is_ok_and(|samples| self.stacks.add(origin, stack, samples));
            if !is_kept {
                self.add_lost(samples);
            }
        }
        for calls in finding.calls {
            self.calls.add(SystemCalls { file: String::new(), ..calls.clone() });
            if !calls.file.is_empty() && self.files.count() < MAX_COUNTED_FILES {
                self.files.add(SystemCalls { segindex: finding.segindex, ..calls });
            }
        }
    }

    /// Writes the totals and the largest entries into a profile's status, and returns the stacks.
    pub fn summarize(self, status: &mut Profile) -> Stacks {
        status.on_cpu_samples = self.stacks.samples_under(ON_CPU);
        status.off_cpu_samples = self.stacks.samples_under(OFF_CPU);
        status.hot_spots = self.stacks.hot_spots(MAX_HOT_SPOTS);
        status.calls = self.calls.by_time();
        status.files = self.files.by_time();
        status.files.truncate(MAX_SHOWN_FILES);
        status.lost = self.lost;
        self.stacks
    }
}
