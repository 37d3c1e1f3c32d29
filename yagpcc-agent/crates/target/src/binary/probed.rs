//! An executable together with the sites of its uprobes, shared by all the servers that run it.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::PathBuf,
    sync::{Arc, Weak},
    time::SystemTime,
};

use object::ReadCache;
use parking_lot::Mutex;
use yagpcc_common::{Probe, ProbeSet};
use yagpcc_model::Limitation;

use super::{
    code::CallGraph,
    executable::{Elf, Executable},
    placement::{self, Placement, Site},
    probe_points::{self, Loss, PROBE_POINTS, ProbePoint, ProbedServers},
};
use crate::product::Family;

/// The executables that some server is using. A host's segments all run the same one.
static IN_USE: Mutex<Vec<Weak<Binary>>> = Mutex::new(Vec::new());

/// Identifies an executable's file. Uprobes attach to an inode, so servers that share one share their probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BinaryId {
    device: u64,
    inode: u64,
}

/// A server's executable, and where its uprobes go.
pub struct Binary {
    pub id: BinaryId,
    /// When the file was last written, which tells a reused inode from the one that was read.
    modified: SystemTime,
    pub(crate) executable: Executable,
    /// The placement of each uprobe that belongs in this kind of server.
    pub(super) placements: Vec<(&'static ProbePoint, Placement)>,
}

impl BinaryId {
    fn of(metadata: &std::fs::Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

impl Binary {
    /// Opens an executable, or shares it with the servers that run it already. Every caller must
    /// want the same symbols.
    pub fn shared(file: &File, wanted: impl Fn(&str) -> bool) -> io::Result<Arc<Self>> {
        let metadata = file.metadata()?;
        let id = BinaryId::of(&metadata);
        let modified = metadata.modified()?;
        let mut in_use = IN_USE.lock();
        in_use.retain(|binary| binary.strong_count() != 0);
        let mut known = in_use.iter().filter_map(Weak::upgrade);
        if let Some(binary) = known.find(|binary| binary.id == id && binary.modified == modified) {
            return Ok(binary);
        }
        let binary = Arc::new(Self::open(file, wanted)?);
        for Limitation { what, why, remedy } in binary.limitations() {
            let path = std::fs::read_link(binary.path()).unwrap_or_default();
            tracing::warn!("the servers that run {path:?} go without {what}: {why}; {remedy}");
        }
        in_use.push(Arc::downgrade(&binary));
        Ok(binary)
    }

    /// Reads an executable and places its probes. Of its tens of thousands of symbols, it keeps those
    /// that `wanted` accepts and those that the probes need.
    pub fn open(file: &File, wanted: impl Fn(&str) -> bool) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let cache = ReadCache::new(file);
        let elf = Elf::parse(&cache).map_err(io::Error::other)?;
        let executable =
            Executable::new(file.try_clone()?, &elf, |name| wanted(name) || probe_points::needs_symbol(name));
        let mut binary = Self {
            id: BinaryId::of(&metadata),
            modified: metadata.modified()?,
            executable,
            placements: Vec::new(),
        };
        binary.placements = binary.place_probes(&elf);
        Ok(binary)
    }

    fn place_probes<'a>(&'a self, elf: &'a Elf<'a>) -> Vec<(&'static ProbePoint, Placement)> {
        let graph = CallGraph::new(&self.executable, elf);
        let belongs = |point: &&ProbePoint| match point.servers {
            ProbedServers::All => true,
            ProbedServers::Only(family) => family == self.family(),
            ProbedServers::Exporting => self.exports(point.function),
        };
        let points = PROBE_POINTS.iter().filter(belongs);
        points.map(|point| (point, placement::place(&self.executable, graph.as_ref(), point))).collect()
    }

    pub(crate) fn family(&self) -> Family {
        if self.exports("gp_session_id") { Family::Greenplum } else { Family::Postgres }
    }

    /// A name for the file that works even if it has been deleted or is in a container.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.executable.file.as_raw_fd()).into()
    }

    /// Whether it defines this symbol, which must be one of those that were kept.
    pub fn exports(&self, name: &str) -> bool {
        self.executable.has_symbol(name)
    }

    fn placement(&self, probe: Probe) -> Option<&Placement> {
        self.placements.iter().find(|(point, _)| point.probe == probe).map(|(_, placement)| placement)
    }

    /// Where a uprobe goes. There is no site if it does not belong in this kind of server, or cannot fire.
    pub fn sites(&self, probe: Probe) -> &[Site] {
        self.placement(probe).and_then(|placement| placement.as_deref().ok()).unwrap_or_default()
    }

    /// Whether a uprobe belongs in this kind of server, and yet would miss what it is there for.
    pub fn cannot_fire(&self, probe: Probe) -> bool {
        self.placement(probe).is_some_and(Result::is_err)
    }

    /// The most detailed set of probes that can all fire.
    pub fn max_probe_set(&self) -> ProbeSet {
        let limits = self.placements.iter().filter_map(|(point, placement)| match (point.loss, placement) {
            (Loss::SetsAbove(probe_set), Err(_)) => Some(probe_set),
            _ => None,
        });
        limits.min().unwrap_or(ProbeSet::Nested)
    }

    /// What goes unmeasured for each probe that cannot fire.
    pub fn limitations(&self) -> impl Iterator<Item = Limitation> {
        self.placements.iter().filter_map(|(point, placement)| {
            let what = match point.loss {
                Loss::Nothing => return None,
                Loss::Errors => "errors and cancels",
                Loss::Spill => "spill",
                Loss::Workers => "the work of parallel workers",
                Loss::SetsAbove(ProbeSet::Lean) => "what only detail measures",
                Loss::SetsAbove(_) => "nested statements",
            };
            let why = placement.as_ref().err()?;
            Some(Limitation::new(what, why, "run a server that was built without link-time optimization"))
        })
    }
}
