//! The eBPF source, or the reason why there is none.

use std::fmt;

use crate::{
    ebpf::{EbpfError, EbpfSettings, EbpfSource, KernelFeatures, SET_BY_HAND},
    settings::{Bounds, CollectorSettings},
};

/// Whether the eBPF source is there.
pub enum EbpfState {
    Running(Box<EbpfSource>),
    Unavailable(NoEbpf),
}

/// Why there is no eBPF source.
pub enum NoEbpf {
    NotRequested,
    LoadFailed(EbpfError),
    /// `auto` has chosen the extension.
    ExtensionReports,
    /// Collecting has finished.
    Stopped,
}

impl fmt::Display for NoEbpf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotRequested => f.write_str(SET_BY_HAND),
            Self::LoadFailed(error) => error.fmt(f),
            Self::ExtensionReports => f.write_str("an extension reports, and eBPF follows no server"),
            Self::Stopped => Ok(()),
        }
    }
}

impl EbpfState {
    /// Loads the programs, if the requested level has a use for them.
    pub fn load(bounds: &Bounds, settings: &CollectorSettings) -> Result<Self, EbpfError> {
        if !settings.requested_level.wants_ebpf() {
            return Ok(Self::Unavailable(NoEbpf::NotRequested));
        }
        let source = EbpfSource::load(EbpfSettings {
            max_processes: bounds.max_processes,
            fixed_probe_set: settings.requested_level.fixed_probe_set(),
            budget: settings.budget,
            features: if settings.portable { KernelFeatures::Oldest } else { KernelFeatures::All },
            plans_after: settings.plans_after.and_then(|after| after.as_nanos().try_into().ok()),
            observer: settings.record_observer.clone(),
        })?;
        Ok(Self::Running(Box::new(source)))
    }

    pub fn fall_back(error: EbpfError) -> Self {
        tracing::warn!("falling back to procfs, whose figures are sampled: {error}");
        Self::Unavailable(NoEbpf::LoadFailed(error))
    }

    pub fn source(&self) -> Option<&EbpfSource> {
        match self {
            Self::Running(source) => Some(source),
            Self::Unavailable(_) => None,
        }
    }

    pub fn source_mut(&mut self) -> Option<&mut EbpfSource> {
        match self {
            Self::Running(source) => Some(source),
            Self::Unavailable(_) => None,
        }
    }
}
