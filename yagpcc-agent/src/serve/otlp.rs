//! Wiring of the export of spans, which only a master does.

use anyhow::{Result, anyhow};
use yagpcc_otlp::SpanExport;
use yagpcc_store::SharedStore;

use crate::config::Config;

/// Subscribes to the store and starts to export, if a receiver is named. It does not wait for that receiver.
pub fn start(config: &Config, store: &SharedStore) -> Result<Option<SpanExport>> {
    if !config.is_master() {
        return Ok(None);
    }
    let Some(endpoint) = config.otlp.endpoint()? else { return Ok(None) };
    let export = SpanExport::start(&endpoint, store, &config.hostname)
        .map_err(|error| anyhow!("cannot export spans to {endpoint}: {error}"))?;
    tracing::info!("exporting spans to {endpoint}");
    Ok(Some(export))
}
