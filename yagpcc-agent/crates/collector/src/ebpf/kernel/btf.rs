//! Looks up fields and variables in a kernel's BTF, where names are not unique.
//!
//! A struct can share its name with its own forward declarations, with copies of itself, with an
//! unrelated struct, and with a function or a variable. Which of them comes last differs from
//! build to build, so every look-up goes by kind as well as by name.

use foldhash::HashMap;

use super::types::{BtfType, BtfTypes, kind};
use crate::ebpf::error::EbpfError;

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

const UNKNOWN_LAYOUT: &str =
    "this version of yagpcc does not know how this kernel is laid out, so try a newer one";

/// A kernel's types, with an index of its structs.
pub struct Btf<'a> {
    types: BtfTypes<'a>,
    /// The struct definitions that have each name.
    structs: HashMap<&'a [u8], Vec<BtfType<'a>>>,
}

/// What to do about a kernel that lacks this field. Only two of those needed depend on its configuration.
fn remedy(path: &str) -> &'static str {
    match path {
        "ioac.rchar" => "use one built with CONFIG_TASK_XACCT",
        "cancelled_write_bytes" => "use one built with CONFIG_TASK_IO_ACCOUNTING",
        _ => UNKNOWN_LAYOUT,
    }
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, EbpfError> {
        let types = BtfTypes::parse(bytes).map_err(EbpfError::UnknownBtf)?;
        let mut structs: HashMap<_, Vec<_>> = HashMap::default();
        for definition in types.all.iter().filter(|candidate| candidate.kind == kind::STRUCT) {
            structs.entry(definition.name).or_default().push(*definition);
        }
        Ok(Self { types, structs })
    }

    /// The offset of a field, such as `se.exec_start`, in the struct named `owner`. If several
    /// structs of that name have the field, they must agree.
    pub fn offset(&self, owner: &str, path: &str) -> Result<u32, EbpfError> {
        let definitions = self.structs.get(owner.as_bytes()).into_iter().flatten();
        let mut offsets = definitions.filter_map(|&definition| self.types.offset(definition, path));
        let Some(first) = offsets.next() else {
            return Err(EbpfError::KernelField {
                problem: format!("no {owner}.{path}"),
                remedy: remedy(path),
            });
        };
        if offsets.any(|other| other != first) {
            return Err(EbpfError::KernelField {
                problem: format!("{owner}.{path} at two different offsets"),
                remedy: UNKNOWN_LAYOUT,
            });
        }
        Ok(first)
    }

    /// Where a per-CPU variable lies in each CPU's copy of them all.
    pub fn per_cpu_offset(&self, name: &str) -> Option<u32> {
        let section = self
            .types
            .all
            .iter()
            .find(|candidate| candidate.kind == kind::SECTION && candidate.name == b".data..percpu")?;
        let is_wanted = |id| {
            self.types.get(id).is_some_and(|candidate| {
                candidate.kind == kind::VARIABLE && candidate.name == name.as_bytes()
            })
        };
        let mut matches = section.entries().filter(|&[id, ..]| is_wanted(id));
        let [_, offset, _] = matches.next()?;
        // Two files may each have a static variable of that name.
        if matches.next().is_none() { Some(offset) } else { None }
    }

    pub fn has_tracepoint(&self, name: &str) -> bool {
        let name = format!("btf_trace_{name}");
        self.types
            .all
            .iter()
            .any(|candidate| candidate.kind == kind::TYPEDEF && candidate.name == name.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::{
        kind::{FORWARD, FUNCTION, INT, STRUCT, TYPEDEF},
        *,
    };

    /// Writes BTF whose first type is a 64-bit integer.
    struct BtfWriter {
        words: Vec<u32>,
        strings: Vec<u8>,
    }

    impl BtfWriter {
        fn new() -> Self {
            let mut writer = Self { words: Vec::new(), strings: vec![0] };
            writer.add(INT, "long", 0, 8);
            writer.words.push(64);
            writer
        }

        fn name(&mut self, name: &str) {
            self.words.push(self.strings.len().try_into().unwrap());
            self.strings.extend(name.bytes().chain([0]));
        }

        fn add(&mut self, kind: u32, name: &str, members: u32, size_or_type: u32) {
            self.name(name);
            self.words.extend([kind << 24 | members, size_or_type]);
        }

        fn add_struct(&mut self, name: &str, fields: &[&str]) {
            let count = fields.len().try_into().unwrap();
            self.add(STRUCT, name, count, 8 * count);
            for (index, field) in (0..).zip(fields) {
                self.name(field);
                self.words.extend([1, 64 * index]);
            }
        }

        fn finish(&self) -> Vec<u8> {
            let types = u32::try_from(4 * self.words.len()).unwrap();
            let header = [0x0001_eb9f, 24, 0, types, types, self.strings.len().try_into().unwrap()];
            let words = header.iter().chain(&self.words).flat_map(|word| word.to_le_bytes());
            words.chain(self.strings.iter().copied()).collect()
        }
    }

    #[test]
    fn a_struct_is_found_among_other_things_of_its_name() {
        let others: [fn(&mut BtfWriter); 5] = [
            |writer| writer.add(FORWARD, "pt_regs", 0, 0),
            |writer| writer.add(TYPEDEF, "pt_regs", 0, 1),
            |writer| writer.add(FUNCTION, "pt_regs", 0, 1),
            |writer| writer.add_struct("pt_regs", &["unrelated"]),
            |writer| writer.add_struct("pt_regs", &["di", "orig_ax"]),
        ];
        for (case, add_other) in others.into_iter().enumerate() {
            let mut writer = BtfWriter::new();
            add_other(&mut writer);
            writer.add_struct("pt_regs", &["di", "orig_ax"]);
            add_other(&mut writer);
            assert_eq!(
                Btf::parse(&writer.finish()).unwrap().offset("pt_regs", "orig_ax").ok(),
                Some(8),
                "case {case}"
            );
        }
    }

    #[test]
    fn this_kernels_offsets_are_those_that_another_parser_finds() {
        struct Bytes<'a>(&'a [u8]);
        impl btfparse::Readable for Bytes<'_> {
            fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
                buffer.copy_from_slice(&self.0[usize::try_from(offset).unwrap()..][..buffer.len()]);
                Ok(())
            }
        }
        let bytes = std::fs::read(BTF_PATH).unwrap();
        let ours = Btf::parse(&bytes).unwrap();
        let theirs = btfparse::TypeInformation::new(&Bytes(&bytes)).unwrap();
        let mut found = 0;
        for (owner, path) in [
            ("task_struct", "se.exec_start"),
            ("task_struct", "children.prev"),
            ("task_struct", "sched_reset_on_fork"),
            ("task_struct", "no_such_field"),
            ("mm_struct", "hiwater_vm"),
            ("mm_struct", "rss_stat[3].count"),
            ("mm_struct", "rss_stat.count[3]"),
            ("signal_struct", "ioac.cancelled_write_bytes"),
        ] {
            let expected = match theirs.offset_of(theirs.id_of(owner).unwrap(), path) {
                Ok((_, btfparse::Offset::ByteOffset(offset))) => Some(offset),
                _ => None,
            };
            assert_eq!(ours.offset(owner, path).ok(), expected, "{owner}.{path}");
            found += usize::from(expected.is_some());
        }
        assert_eq!(found, 5);
    }

    #[test]
    fn a_file_that_is_cut_or_of_a_newer_kind_is_refused() {
        let mut writer = BtfWriter::new();
        writer.add_struct("rq", &["clock"]);
        let whole = writer.finish();
        assert!((0..whole.len()).all(|length| Btf::parse(&whole[..length]).is_err()));
        writer.add(99, "new", 0, 0);
        assert!(Btf::parse(&writer.finish()).err().unwrap().to_string().contains("unknown kind 99"));
    }

    #[test]
    fn structs_that_disagree_yield_no_offset() {
        let mut writer = BtfWriter::new();
        writer.add_struct("rq", &["clock", "clock_task"]);
        writer.add_struct("rq", &["clock_task", "clock"]);
        let error = Btf::parse(&writer.finish()).unwrap().offset("rq", "clock").unwrap_err().to_string();
        assert!(error.contains("rq.clock at two different offsets"), "{error}");
    }

    #[test]
    fn a_kernel_option_is_advised_only_where_it_would_help() {
        let bytes = BtfWriter::new().finish();
        let btf = Btf::parse(&bytes).unwrap();
        let advice = |owner, path| btf.offset(owner, path).unwrap_err().to_string();
        assert!(advice("task_struct", "ioac.rchar").contains("CONFIG_TASK_XACCT"));
        assert!(advice("task_io_accounting", "cancelled_write_bytes").contains("CONFIG_TASK_IO_ACCOUNTING"));
        assert!(!advice("pt_regs", "orig_ax").contains("CONFIG_"));
    }
}
