//! How statements are captured, and how much of each is kept.

use std::time::Duration;

use clap::{Args, builder::BoolishValueParser};
use yagpcc_cluster::percentage;
use yagpcc_collector::RequestedLevel;
use yagpcc_model::duration;

use super::parsers::{TimeOrOff, time_or_off};

#[derive(Args)]
#[group(skip)]
pub struct CaptureOptions {
    /// How statements are captured
    #[arg(long, env = "YAGPCC_COLLECTOR", default_value = "auto", ignore_case = true)]
    pub collector: RequestedLevel,
    /// Share of the host's CPU that `auto` and `sampled` let the agent use, with its probes
    #[arg(long, env = "YAGPCC_OVERHEAD_BUDGET", default_value = "1%", value_name = "PERCENT", value_parser = percentage)]
    pub overhead_budget: f64,
    /// Statements that succeed faster than this are folded into per-minute buckets
    #[arg(long, env = "YAGPCC_MIN_PRECISE_DURATION", default_value = "100ms", value_name = "TIME", value_parser = duration::parse)]
    pub min_precise_duration: Duration,
    /// How long a statement runs before its plan is read from the backend's memory, or `off`
    #[arg(long, env = "YAGPCC_PLAN_AFTER", default_value = "1s", value_name = "TIME", value_parser = time_or_off)]
    pub plan_after: TimeOrOff,
    /// Serve every statement's template in place of its text
    #[arg(long, env = "YAGPCC_REDACT_CONSTANTS", value_parser = BoolishValueParser::new())]
    pub redact_constants: bool,
}
