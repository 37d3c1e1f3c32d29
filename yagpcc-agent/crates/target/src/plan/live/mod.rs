//! Follows a running plan's nodes, with no help from the server.
//!
//! `watch` reads the state that the executor keeps anyway: `scans`, `operators` and `sorts` know where each kind of
//! node has it, and `table_counts` has the server's statistics. `sampler` samples the process's stack, and
//! `attribution` finds the node that a stack is in. `early` estimates what came before the samples.

mod attribution;
mod copy;
mod early;
mod instruments;
mod operators;
mod pace;
mod sampler;
mod scans;
mod sorts;
mod state;
mod table_counts;
mod watch;

pub use copy::CopyWatch;
pub use instruments::Instruments;
pub use sampler::{NodeSampler, SamplingPace, StackModules};
pub use watch::{PlanWatch, Runner, UsedBefore};
