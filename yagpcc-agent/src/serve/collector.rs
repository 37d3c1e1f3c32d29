//! Wiring of the collector, whose settings come from the options and from `yagpcc cluster set`.

use anyhow::Result;
use yagpcc_cluster::{Overrides, Tuner, Tuning};
use yagpcc_collector::{CollectorHandle, CollectorSettings};
use yagpcc_store::SharedStore;
use yagpcc_target::Epochs;
use yagpcc_tracker::UnfinishedWork;

use crate::{config::Config, options::Role};

/// The settings that `yagpcc cluster set` can change, as they stand when the agent starts.
pub struct StartupTuning {
    /// What the options say.
    configured: Tuning,
    /// What `yagpcc cluster set` has left in the state directory.
    overrides: Overrides,
    /// The options with the overrides applied.
    pub effective: Tuning,
}

impl StartupTuning {
    pub fn load(config: &Config) -> Result<Self> {
        let overrides = Overrides::load(&config.state_directory)?;
        let configured = Tuning {
            requested_level: config.capture.collector,
            budget: config.capture.overhead_budget,
            min_precise: config.capture.min_precise_duration,
        };
        let effective = overrides.over(configured, &config.cluster.host_group);
        if effective != configured {
            tracing::info!("`yagpcc cluster set` overrides some flags: {overrides}");
        }
        Ok(Self { configured, overrides, effective })
    }

    pub fn collector_settings(&self, config: &Config) -> CollectorSettings {
        CollectorSettings {
            requested_level: self.effective.requested_level,
            // A level that was set for the whole cluster must not keep a host that lacks it from starting.
            may_fall_back: self.effective.requested_level != self.configured.requested_level,
            budget: self.effective.budget,
            state_directory: Some(config.state_directory.clone()),
            epochs: Epochs::kept_in(&config.state_directory),
            work_at_exit: match config.cluster.role {
                Role::Master => UnfinishedWork::Discarded,
                Role::Segment => UnfinishedWork::Delivered,
            },
            redact_constants: config.capture.redact_constants,
            plans_after: config.capture.plan_after,
            ..config.collector.clone()
        }
    }

    /// Makes the tuner, which applies later overrides to the running collector and store.
    pub fn into_tuner(self, config: &Config, store: &SharedStore, collector: &CollectorHandle) -> Tuner {
        Tuner {
            own: self.configured,
            group: config.cluster.host_group.clone(),
            state_directory: config.state_directory.clone(),
            store: store.clone(),
            collector: collector.clone(),
            in_force: self.overrides.into(),
        }
    }
}
