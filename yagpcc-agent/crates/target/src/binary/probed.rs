//! A server's files together with the sites of its uprobes, shared by all the servers that run those files.

use std::{
    cell::OnceCell,
    fs::File,
    io,
    sync::{Arc, Weak},
};

use object::ReadCache;
use parking_lot::Mutex;
use yagpcc_common::{Probe, ProbeSet};
use yagpcc_model::Limitation;

use super::{
    call_graph::CallGraph,
    code::aarch64::STACK_GUARD,
    interconnect::{INIT_FUNCTION, InterconnectModule},
    mapped::LIBRARIES,
    object_file::{Elf, FileId, ObjectFile, Symbol},
    placement::{self, Placement, Site},
    probe_points::{self, Loss, PROBE_POINTS, ProbePoint, ProbedServers},
};
use crate::{
    layout::{Lacking, Layout},
    product::Family,
};

/// The binaries that some server is using. A host's segments all run the same one.
static IN_USE: Mutex<Vec<Weak<Binary>>> = Mutex::new(Vec::new());

/// Identifies a [`Binary`] by its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BinaryId([Option<FileId>; 1 + LIBRARIES.len()]);

/// Where a function or a variable is, before any file is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The place of its file among the server's files.
    pub file: usize,
    /// Its address as that file was linked.
    pub linked: u64,
}

/// Where one uprobe goes.
pub(super) struct PlacedProbe {
    pub point: &'static ProbePoint,
    /// The place, among the server's files, of the one that has its sites.
    file: usize,
    placement: Placement,
}

/// A server's executable and the libraries that are part of it, and where its uprobes go.
pub struct Binary {
    pub id: BinaryId,
    /// The executable and then the libraries, in the order in which the loader searches them.
    pub(super) files: Vec<ObjectFile>,
    /// What [`Self::interconnect_module`] gives.
    interconnect: Result<Option<InterconnectModule>, String>,
    /// Each uprobe that belongs in this kind of server.
    pub(super) probes: Vec<PlacedProbe>,
}

impl Binary {
    /// Opens a server's files, or shares them with the servers that run them already. Every caller must
    /// want the same symbols.
    pub(crate) fn shared(
        files: &[File],
        wanted: impl Fn(&str) -> bool,
        greenplum_layout: Option<&Layout>,
    ) -> io::Result<Arc<Self>> {
        let mut in_use = IN_USE.lock();
        in_use.retain(|binary| binary.strong_count() != 0);
        if let Some(binary) = in_use.iter().filter_map(Weak::upgrade).find(|known| known.was_read_from(files))
        {
            return Ok(binary);
        }
        let binary = Arc::new(Self::open(files, wanted, greenplum_layout)?);
        for Limitation { what, why, remedy } in binary.limitations() {
            let path = std::fs::read_link(binary.files[0].path()).unwrap_or_default();
            tracing::warn!("the servers that run {path:?} go without {what}: {why}; {remedy}");
        }
        in_use.push(Arc::downgrade(&binary));
        Ok(binary)
    }

    fn was_read_from(&self, files: &[File]) -> bool {
        self.files.len() == files.len()
            && self.files.iter().zip(files).all(|(read, file)| read.was_read_from(file))
    }

    /// Reads a server's files, the executable first, and places its probes. Of their tens of thousands of
    /// symbols, it keeps those that `wanted` accepts and those that the probes need.
    ///
    /// `greenplum_layout` is the server's layout, should it turn out to have its interconnect in a module.
    pub(crate) fn open(
        files: &[File],
        wanted: impl Fn(&str) -> bool,
        greenplum_layout: Option<&Layout>,
    ) -> io::Result<Self> {
        let wanted = |name: &str| {
            wanted(name) || [INIT_FUNCTION, STACK_GUARD].contains(&name) || probe_points::needs_symbol(name)
        };
        let caches: Vec<_> = files.iter().map(ReadCache::new).collect();
        let mut elves = Vec::new();
        let mut objects = Vec::new();
        for (file, cache) in files.iter().zip(&caches) {
            let elf = Elf::parse(cache).map_err(io::Error::other)?;
            objects.push(ObjectFile::new(file, &elf, wanted)?);
            elves.push(elf);
        }
        let mut binary = Self {
            id: BinaryId(std::array::from_fn(|index| objects.get(index).map(|file| file.id))),
            files: objects,
            interconnect: Ok(None),
            probes: Vec::new(),
        };
        binary.interconnect = binary.read_interconnect(&elves, greenplum_layout).map_err(|why| why.0);
        binary.probes = binary.place_probes(&elves);
        Ok(binary)
    }

    fn read_interconnect<'a>(
        &self,
        elves: &'a [Elf<'a>],
        layout: Option<&Layout>,
    ) -> Result<Option<InterconnectModule>, Lacking> {
        if self.family() != Family::Greenplum || self.exports("TeardownInterconnect") {
            return Ok(None);
        }
        let (file, _) = self
            .definition(INIT_FUNCTION)
            .map_err(|_| Lacking("the server has neither TeardownInterconnect nor interconnect.so".into()))?;
        let layout = layout.ok_or_else(|| Lacking("the server has no layout".into()))?;
        InterconnectModule::read(file, &self.files[file], &elves[file], layout).map(Some)
    }

    fn place_probes<'a>(&self, elves: &'a [Elf<'a>]) -> Vec<PlacedProbe> {
        let graphs: Vec<_> = elves.iter().map(|_| OnceCell::new()).collect();
        let place = |point: &'static ProbePoint| match self.definition(point.function) {
            Ok((index, function)) => {
                let file = &self.files[index];
                let graph = graphs[index].get_or_init(|| CallGraph::new(file, &elves[index]));
                let placement = placement::place(file, graph.as_ref(), point, function.address);
                PlacedProbe { point, file: index, placement }
            }
            Err(why) => PlacedProbe { point, file: 0, placement: Err(why.0) },
        };
        let mut probes = Vec::new();
        for point in &PROBE_POINTS {
            if point.probe == Probe::Teardown
                && let Ok(Some(module)) = &self.interconnect
            {
                let placement =
                    placement::place_on_entries(&self.files[module.file], point, &module.teardowns);
                probes.push(PlacedProbe { point, file: module.file, placement });
            } else if self.belongs(point) {
                probes.push(place(point));
            }
        }
        probes
    }

    fn belongs(&self, point: &ProbePoint) -> bool {
        match point.servers {
            ProbedServers::All => true,
            ProbedServers::Only(family) => family == self.family(),
            ProbedServers::Exporting => self.exports(point.function),
        }
    }

    pub(crate) fn family(&self) -> Family {
        if self.exports("gp_session_id") { Family::Greenplum } else { Family::Postgres }
    }

    /// The module that holds the interconnect; `None` if the server has none, or has it built in.
    pub(crate) fn interconnect_module(&self) -> Result<Option<&InterconnectModule>, Lacking> {
        self.interconnect.as_ref().map(Option::as_ref).map_err(|why| Lacking(why.clone()))
    }

    /// The first file that defines a symbol, and the symbol there. That is the one that every file uses: an
    /// executable has a copy of each library's variable that it names, and the library's own then lies idle.
    pub(crate) fn definition(&self, name: &str) -> Result<(usize, Symbol), Lacking> {
        let mut files = self.files.iter().enumerate();
        let found = files.find_map(|(index, file)| Some((index, file.symbol(name)?)));
        found.ok_or_else(|| Lacking(format!("the server does not export {name}")))
    }

    pub(crate) fn address(&self, name: &str) -> Result<Address, Lacking> {
        let (file, symbol) = self.definition(name)?;
        Ok(Address { file, linked: symbol.address })
    }

    /// The size of a variable, in bytes.
    pub(crate) fn size_of(&self, name: &str) -> Result<u64, Lacking> {
        Ok(self.definition(name)?.1.size)
    }

    /// Whether it defines this symbol, which must be one of those that were kept.
    pub fn exports(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.symbol(name).is_some())
    }

    fn placed(&self, probe: Probe) -> Option<&PlacedProbe> {
        self.probes.iter().find(|placed| placed.point.probe == probe)
    }

    fn placement(&self, probe: Probe) -> Option<&Placement> {
        self.placed(probe).map(|placed| &placed.placement)
    }

    /// The file that has the [sites](Self::sites) of a uprobe.
    pub fn file_of(&self, probe: Probe) -> &ObjectFile {
        &self.files[self.placed(probe).map_or(0, |placed| placed.file)]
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
        let limits = self.probes.iter().filter_map(|placed| match (placed.point.loss, &placed.placement) {
            (Loss::SetsAbove(probe_set), Err(_)) => Some(probe_set),
            _ => None,
        });
        limits.min().unwrap_or(ProbeSet::Nested)
    }

    /// What goes unmeasured for each probe that cannot fire.
    pub fn limitations(&self) -> impl Iterator<Item = Limitation> {
        self.probes.iter().filter_map(|PlacedProbe { point, placement, .. }| {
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
