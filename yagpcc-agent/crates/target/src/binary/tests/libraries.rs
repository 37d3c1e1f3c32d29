//! A small program that is linked as Cloudberry is. It runs, and says itself where everything is.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;
use yagpcc_common::{Memory, Probe};

use crate::{
    binary::{Address, Binary, MappedFiles, Statics},
    layout::Layout,
    process::ProcessMemory,
};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/binary/tests/cloudberry");

pub const LAYOUT: &str = r#"
    product = "greenplum"
    major = "16"
    [facts]
    "MotionIPCLayer.ic_type" = 0
    "MotionIPCLayer.GetMaxTupleChunkSize" = 16
    "MotionIPCLayer.TeardownInterconnect" = 64
    "MotionIPCLayer.GetActiveMotionConns" = 144
    INTERCONNECT_TYPE_UDPIFC = 1
"#;

struct Program {
    directory: TempDir,
    child: Child,
    /// The addresses that it has printed, by their names.
    said: HashMap<String, u64>,
}

impl Program {
    /// Builds the program, stripped and with these options for both libraries and for the module, and starts it.
    fn start(both: &str, module: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let compile = |source: &str, options: &str| {
            let mut command = Command::new("cc");
            command.args(["-O2", "-s", &format!("{SOURCES}/{source}")]).args(options.split_whitespace());
            let output = command.current_dir(&directory).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        };
        compile("backend.c", &format!("-shared -fPIC {both} -o libpostgres.so"));
        compile("interconnect.c", &format!("-shared -fPIC {both} {module} -o interconnect.so"));
        compile("main.c", "-o postgres -L. -lpostgres -ldl -Wl,-rpath,$ORIGIN");

        let mut command = Command::new(directory.path().join("postgres"));
        command.arg(directory.path().join("interconnect.so")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let said = lines.take_while(|line| !line.is_empty()).map(|line| {
            let (name, address) = line.split_once(" 0x").unwrap();
            (name.to_owned(), u64::from_str_radix(address, 16).unwrap())
        });
        Self { directory, child, said: said.collect() }
    }

    fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    /// Its binary, and the load address of each file.
    fn read(&self, layout: &Layout) -> (Binary, Vec<u64>) {
        let mapped = MappedFiles::of(self.pid()).unwrap();
        let binary = Binary::open(&mapped.files, |_| true, Some(layout)).unwrap();
        let load_addresses = mapped.load_addresses(&binary).unwrap();
        (binary, load_addresses)
    }

    /// Where the kernel has mapped each site of a probe.
    fn mapped_sites(&self, binary: &Binary, probe: Probe) -> BTreeSet<u64> {
        let path = fs::read_link(binary.file_of(probe).path()).unwrap();
        let maps = procfs::process::Process::new(self.pid()).unwrap().maps().unwrap();
        let of_file =
            || maps.iter().filter(|map| map.pathname == procfs::process::MMapPath::Path(path.clone()));
        let mapped = |offset: u64| {
            let map = of_file().find(|map| offset.wrapping_sub(map.offset) < map.address.1 - map.address.0);
            map.map(|map| map.address.0 + offset - map.offset).unwrap()
        };
        binary.sites(probe).iter().map(|site| mapped(site.offset)).collect()
    }

    fn addresses(&self, names: &[&str]) -> BTreeSet<u64> {
        names.iter().map(|&name| self.said[name]).collect()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // Waiting closes its input.
        self.child.wait().unwrap();
    }
}

#[test]
fn variables_and_probe_sites_are_found_in_each_library_at_its_own_address() {
    let layout = toml::from_str(LAYOUT).unwrap();
    let builds = [("", "", 64), ("", "-fvisibility=hidden", 88), ("-fno-plt -fcf-protection=none", "", 88)];
    for (both, module, header_size) in builds {
        let program = Program::start(both, &format!("{module} -DHEADER_SIZE={header_size}"));
        let (binary, load_addresses) = program.read(&layout);
        let loaded = |address: Address| address.linked + load_addresses[address.file];
        let statics = Statics { binary: &binary, layout: &layout };
        let said = &program.said;

        let copied = binary.address("gp_session_id").unwrap();
        assert_eq!((copied.file, loaded(copied)), (0, said["gp_session_id"]));
        assert_eq!(ProcessMemory(program.pid()).value(loaded(copied)), Some(7));
        assert_eq!(loaded(binary.address("debug_query_string").unwrap()), said["debug_query_string"]);
        assert_eq!(loaded(statics.my_status_entry().unwrap()), said["MyBEEntry"]);
        assert_eq!(loaded(statics.unnamed_statement().unwrap()), said["unnamed_stmt_psrc"]);
        assert_eq!(program.mapped_sites(&binary, Probe::Execute), program.addresses(&["PortalRun"]));
        assert!(binary.cannot_fire(Probe::Complete), "a call through the PLT counts once");

        let module = binary.interconnect_module().unwrap().unwrap();
        let tables = module.tables.iter().map(|&linked| loaded(Address { file: module.file, linked }));
        assert_eq!(tables.collect::<BTreeSet<_>>(), program.addresses(&["tcp", "udp", "proxy"]));
        assert_eq!(module.header_size, Some(header_size));
        assert_eq!(loaded(statics.interconnect_statistics().unwrap()), said["statistics"]);
        let list = statics.open_interconnects().unwrap();
        assert_eq!((loaded(list.head), list.next.into()), (said["handles"], said["next"]));
        let teardowns = program.addresses(&["tear_down_udp", "tear_down_tcp"]);
        assert_eq!(program.mapped_sites(&binary, Probe::Teardown), teardowns);
    }
}

#[test]
fn a_table_that_is_not_as_the_layout_says_yields_nothing() {
    let program = Program::start("", "-fvisibility=hidden -DHEADER_SIZE=88");
    // The first is the table of a version that has no names in it.
    for (fact, other, reason) in [
        ("Size\" = 16", "Size\" = 8", "cannot be found"),
        ("Interconnect\" = 64", "Interconnect\" = 120", "cannot be found"),
        ("TeardownInterconnect", "Other", "the layout has no MotionIPCLayer.TeardownInterconnect"),
    ] {
        let layout = toml::from_str(&LAYOUT.replace(fact, other)).unwrap();
        let (binary, _) = program.read(&layout);
        let why = binary.interconnect_module().unwrap_err().0;
        assert!(why.contains(reason), "{why}");
        assert!(binary.sites(Probe::Teardown).is_empty());
        let statics = Statics { binary: &binary, layout: &layout };
        assert!(statics.interconnect_statistics().is_err() && statics.open_interconnects().is_err());
    }
}

#[test]
fn a_library_that_has_been_replaced_is_never_taken_for_the_loaded_one() {
    let program = Program::start("", "-DHEADER_SIZE=64");
    let layout = toml::from_str(LAYOUT).unwrap();
    let (before, _) = program.read(&layout);
    let directory = program.directory.path();
    fs::copy(directory.join("interconnect.so"), directory.join("new")).unwrap();
    fs::rename(directory.join("new"), directory.join("libpostgres.so")).unwrap();
    if nix::unistd::geteuid().is_root() {
        assert_eq!(program.read(&layout).0.id, before.id);
    } else {
        assert!(MappedFiles::of(program.pid()).is_err());
    }
}
