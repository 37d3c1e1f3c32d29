//! Why eBPF cannot be used, and what to do about it.

use std::{error::Error, fmt, io};

#[derive(Debug, thiserror::Error)]
pub enum EbpfError {
    Forbidden,
    PidNamespace,
    NoBtf(String),
    UnknownBtf(String),
    KernelField { problem: String, remedy: &'static str },
    Refused { what: String, cause: String },
}

impl EbpfError {
    /// The kernel's refusal of `what`. It keeps the innermost cause: the outer ones repeat it, or hold a
    /// whole verifier log.
    pub(crate) fn refused(what: impl Into<String>, error: &(dyn Error + 'static)) -> Self {
        tracing::debug!("{error}");
        let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        if root.downcast_ref::<io::Error>().is_some_and(|error| error.raw_os_error() == Some(libc::EPERM)) {
            return Self::Forbidden;
        }
        Self::Refused { what: what.into(), cause: root.to_string() }
    }

    /// What has gone wrong.
    pub fn cause(&self) -> String {
        match self {
            Self::Forbidden => "loading eBPF programs is not permitted".into(),
            Self::PidNamespace => "the agent is in a PID namespace of its own".into(),
            Self::NoBtf(why) => format!("the kernel's BTF cannot be read ({why})"),
            Self::UnknownBtf(why) => format!("the kernel's BTF is not understood ({why})"),
            Self::KernelField { problem, .. } => format!("the kernel has {problem}"),
            Self::Refused { what, cause } => format!("the kernel refused {what} ({cause})"),
        }
    }

    /// What the user can do about it.
    pub const fn remedy(&self) -> &'static str {
        match self {
            Self::Forbidden => "run as root",
            Self::PidNamespace => "run it in the host's",
            Self::NoBtf(_) => "use a kernel built with CONFIG_DEBUG_INFO_BTF",
            Self::UnknownBtf(_) => "try a newer version of yagpcc",
            Self::KernelField { remedy, .. } => remedy,
            Self::Refused { .. } => "eBPF needs Linux 5.8 or later with CONFIG_UPROBE_EVENTS",
        }
    }
}

impl fmt::Display for EbpfError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause(), self.remedy())
    }
}
