//! What `cargo xtask` shares with `yagpcc-lab`, the program that runs its tasks with servers and agents.

pub mod shell;
pub mod task;
pub mod tools;
