//! Which agent follows which segment, how far each has got, and when any of them saw nothing.
//! This is what says whether a statement's figures are complete.

mod hosts;
mod outages;

pub use hosts::ClusterCoverage;
pub use outages::HostName;
