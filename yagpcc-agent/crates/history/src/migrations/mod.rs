//! The steps that bring the tables of an earlier release up to date.

pub mod remask;
pub mod reshape;
mod steps;

pub use steps::{
    FILE_VERSION, FIRST_MASKED_WAREHOUSE_VERSION, WAREHOUSE_VERSION, file_upgrade, warehouse_upgrade,
};
