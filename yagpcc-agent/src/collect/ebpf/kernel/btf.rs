//! Looks up fields and variables in a kernel's BTF, where names are not unique.
//!
//! A struct can share its name with its own forward declarations, with copies of itself, with an
//! unrelated struct, and with a function or a variable. Which of them comes last differs from
//! build to build, so every look-up goes by kind as well as by name.

use btfparse::{Offset, Readable, TypeInformation, TypeVariant};
use foldhash::HashMap;

use crate::collect::ebpf::EbpfError;

const UNKNOWN_LAYOUT: &str =
    "this version of yagpcc does not know how this kernel is laid out, so try a newer one";

pub struct Btf {
    types: TypeInformation,
    /// The ids of the struct definitions that have each name.
    structs: HashMap<String, Vec<u32>>,
}

struct Bytes<'a>(&'a [u8]);

impl Readable for Bytes<'_> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let source =
            usize::try_from(offset).ok().and_then(|offset| self.0.get(offset..)?.get(..buffer.len()));
        source
            .map(|source| buffer.copy_from_slice(source))
            .ok_or_else(|| btfparse::Error::new(btfparse::ErrorKind::EOF, "it ends too soon"))
    }
}

/// What to do about a kernel that lacks this field. Only two of those needed depend on its configuration.
fn remedy(path: &str) -> &'static str {
    match path {
        "ioac.rchar" => "use one built with CONFIG_TASK_XACCT",
        "cancelled_write_bytes" => "use one built with CONFIG_TASK_IO_ACCOUNTING",
        _ => UNKNOWN_LAYOUT,
    }
}

impl Btf {
    pub fn parse(bytes: &[u8]) -> Result<Self, EbpfError> {
        let types = TypeInformation::new(&Bytes(bytes))
            .map_err(|error| EbpfError::UnknownBtf(error.message().to_owned()))?;
        let mut structs: HashMap<String, Vec<u32>> = HashMap::default();
        for (&id, variant) in types.get() {
            if let TypeVariant::Struct(definition) = variant
                && let Some(name) = definition.name()
            {
                structs.entry(name.clone()).or_default().push(id);
            }
        }
        Ok(Self { types, structs })
    }

    /// The offset of a field, such as `se.exec_start`, in the struct named `owner`. If several
    /// structs of that name have the field, they must agree.
    pub fn offset(&self, owner: &str, path: &str) -> Result<u32, EbpfError> {
        let definitions = self.structs.get(owner).into_iter().flatten();
        let mut offsets = definitions.filter_map(|&id| match self.types.offset_of(id, path) {
            Ok((_, Offset::ByteOffset(offset))) => Some(offset),
            _ => None,
        });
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
        let types = self.types.get();
        let section = types.values().find_map(|variant| match variant {
            TypeVariant::DataSec(section) if section.name().as_deref() == Some(".data..percpu") => {
                Some(section)
            }
            _ => None,
        })?;
        let mut matches = section.variable_list().iter().filter(|entry| {
            matches!(
                types.get(&entry.var_decl_id),
                Some(TypeVariant::Var(variable)) if variable.name().as_deref() == Some(name)
            )
        });
        let first = matches.next()?;
        // Two files may each have a static variable of that name.
        matches.next().is_none().then_some(first.offset)
    }

    pub fn has_tracepoint(&self, name: &str) -> bool {
        self.types.id_of(&format!("btf_trace_{name}")).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INT: u32 = 1;
    const STRUCT: u32 = 4;
    const FORWARD: u32 = 7;
    const TYPEDEF: u32 = 8;
    const FUNCTION: u32 = 12;

    /// Writes BTF whose first type is a 64-bit integer.
    struct Writer {
        words: Vec<u32>,
        strings: Vec<u8>,
    }

    impl Writer {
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

        fn finish(&self) -> Btf {
            let types = u32::try_from(4 * self.words.len()).unwrap();
            let header = [0x0001_eb9f, 24, 0, types, types, self.strings.len().try_into().unwrap()];
            let words = header.iter().chain(&self.words).flat_map(|word| word.to_le_bytes());
            Btf::parse(&words.chain(self.strings.iter().copied()).collect::<Vec<_>>()).unwrap()
        }
    }

    #[test]
    fn a_struct_is_found_among_other_things_of_its_name() {
        let others: [fn(&mut Writer); 5] = [
            |writer| writer.add(FORWARD, "pt_regs", 0, 0),
            |writer| writer.add(TYPEDEF, "pt_regs", 0, 1),
            |writer| writer.add(FUNCTION, "pt_regs", 0, 1),
            |writer| writer.add_struct("pt_regs", &["unrelated"]),
            |writer| writer.add_struct("pt_regs", &["di", "orig_ax"]),
        ];
        for (case, add_other) in others.into_iter().enumerate() {
            let mut writer = Writer::new();
            add_other(&mut writer);
            writer.add_struct("pt_regs", &["di", "orig_ax"]);
            add_other(&mut writer);
            assert_eq!(writer.finish().offset("pt_regs", "orig_ax").ok(), Some(8), "case {case}");
        }
    }

    #[test]
    fn structs_that_disagree_yield_no_offset() {
        let mut writer = Writer::new();
        writer.add_struct("rq", &["clock", "clock_task"]);
        writer.add_struct("rq", &["clock_task", "clock"]);
        let error = writer.finish().offset("rq", "clock").unwrap_err().to_string();
        assert!(error.contains("rq.clock at two different offsets"), "{error}");
    }

    #[test]
    fn a_kernel_option_is_advised_only_where_it_would_help() {
        let btf = Writer::new().finish();
        let advice = |owner, path| btf.offset(owner, path).unwrap_err().to_string();
        assert!(advice("task_struct", "ioac.rchar").contains("CONFIG_TASK_XACCT"));
        assert!(advice("task_io_accounting", "cancelled_write_bytes").contains("CONFIG_TASK_IO_ACCOUNTING"));
        assert!(!advice("pt_regs", "orig_ax").contains("CONFIG_"));
    }
}
