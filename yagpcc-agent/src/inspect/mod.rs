//! Looks into running statements: their plans, and their processes' stacks and system calls.

pub mod plan;
pub mod profile;
