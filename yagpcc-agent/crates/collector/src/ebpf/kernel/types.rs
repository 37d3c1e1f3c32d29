//! Reads the types of a BTF file where they lie.
//!
//! A kernel has over 100,000 types, of which the agent needs a few dozen. A crate that builds them all takes
//! half of the agent's start, which is time in which statements go unseen.

/// The kinds of type, as the kernel's `btf.h` numbers them.
pub mod kind {
    pub const INT: u32 = 1;
    pub const POINTER: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const FORWARD: u32 = 7;
    pub const TYPEDEF: u32 = 8;
    pub const VOLATILE: u32 = 9;
    pub const CONST: u32 = 10;
    pub const RESTRICT: u32 = 11;
    pub const FUNCTION: u32 = 12;
    pub const PROTOTYPE: u32 = 13;
    pub const VARIABLE: u32 = 14;
    pub const SECTION: u32 = 15;
    pub const FLOAT: u32 = 16;
    pub const DECLARATION_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

const MAGIC: u16 = 0xeb9f;
/// Real types are never nested this deep, so a longer chain is a loop.
const MAX_DEPTH: usize = 32;

type Word = [u8; 4];

/// One type in a BTF file.
#[derive(Clone, Copy)]
pub struct BtfType<'a> {
    pub name: &'a [u8],
    pub kind: u32,
    /// In a struct, this says that each member's offset has the width of a bit field in its top byte.
    has_flag: bool,
    /// The size in bytes of a struct or a number, or the id of the type that an alias stands for.
    size_or_id: u32,
    /// The words that follow, such as a struct's members.
    rest: &'a [Word],
}

impl BtfType<'_> {
    /// The members of a struct or a union, the variables of a section, or the one entry of an array.
    pub fn entries(&self) -> impl Iterator<Item = [u32; 3]> {
        self.rest.as_chunks::<3>().0.iter().map(|entry| entry.map(u32::from_ne_bytes))
    }
}

/// All types of a BTF file.
pub struct BtfTypes<'a> {
    /// The type with id 1 comes first.
    pub all: Vec<BtfType<'a>>,
    strings: &'a [u8],
}

/// How many words follow a type that has `count` members. `None` for a kind that is not known.
const fn trailing_words(kind: u32, count: usize) -> Option<usize> {
    match kind {
        kind::POINTER | kind::FORWARD..=kind::FUNCTION | kind::FLOAT | kind::TYPE_TAG => Some(0),
        kind::INT | kind::VARIABLE | kind::DECLARATION_TAG => Some(1),
        kind::ARRAY => Some(3),
        kind::ENUM | kind::PROTOTYPE => Some(2 * count),
        kind::STRUCT | kind::UNION | kind::SECTION | kind::ENUM64 => Some(3 * count),
        _ => None,
    }
}

/// The sections of types and of strings.
fn sections(bytes: &[u8]) -> Option<[&[u8]; 2]> {
    let header = bytes.as_chunks::<4>().0.first_chunk::<6>()?;
    let [_, header_length, types_at, types_length, strings_at, strings_length] =
        header.map(|word| u32::from_ne_bytes(word) as usize);
    let body = bytes.get(header_length..)?;
    Some([body.get(types_at..)?.get(..types_length)?, body.get(strings_at..)?.get(..strings_length)?])
}

impl<'a> BtfTypes<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        const CUT_SHORT: &str = "it ends too soon";
        if !bytes.starts_with(&MAGIC.to_ne_bytes()) {
            return Err("it does not begin as BTF does".into());
        }
        let [types, strings] = sections(bytes).ok_or(CUT_SHORT)?;
        let mut parsed = Self { all: Vec::new(), strings };
        let mut words = types.as_chunks::<4>().0;
        while let Some((head, after)) = words.split_first_chunk::<3>() {
            let [name, info, size_or_id] = head.map(u32::from_ne_bytes);
            let kind = info >> 24 & 0x7f;
            let length = trailing_words(kind, (info & 0x00ff_ffff) as usize)
                .ok_or_else(|| format!("it has a type of the unknown kind {kind}"))?;
            let (rest, next) = after.split_at_checked(length).ok_or(CUT_SHORT)?;
            parsed.all.push(BtfType {
                name: parsed.string(name),
                kind,
                has_flag: info >> 31 != 0,
                size_or_id,
                rest,
            });
            words = next;
        }
        Ok(parsed)
    }

    fn string(&self, offset: u32) -> &'a [u8] {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(0)]
    }

    pub fn get(&self, id: u32) -> Option<BtfType<'a>> {
        self.all.get((id as usize).checked_sub(1)?).copied()
    }

    /// The type without its typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<BtfType<'a>> {
        let is_alias = |candidate: &BtfType| {
            matches!(
                candidate.kind,
                kind::TYPEDEF | kind::VOLATILE | kind::CONST | kind::RESTRICT | kind::TYPE_TAG
            )
        };
        let chain = std::iter::successors(self.get(id), |alias| self.get(alias.size_or_id));
        chain.take(MAX_DEPTH).find(|candidate| !is_alias(candidate))
    }

    /// A member's type and its offset in bytes. Members without a name are searched too.
    fn member(&self, owner: BtfType, name: &str, depth: usize) -> Option<(BtfType<'a>, u32)> {
        if !matches!(owner.kind, kind::STRUCT | kind::UNION) || depth > MAX_DEPTH {
            return None;
        }
        owner.entries().find_map(|[member_name, id, bits]| {
            let is_bit_field = bits % 8 != 0 || (owner.has_flag && bits >> 24 != 0);
            match self.string(member_name) {
                _ if is_bit_field => None,
                [] => {
                    let (found, offset) = self.member(self.resolve(id)?, name, depth + 1)?;
                    Some((found, offset.checked_add(bits / 8)?))
                }
                member_name if member_name == name.as_bytes() => Some((self.resolve(id)?, bits / 8)),
                _ => None,
            }
        })
    }

    /// The type and the offset of an element, in an array of structs or numbers.
    fn element(&self, array: BtfType, index: u32) -> Option<(BtfType<'a>, u32)> {
        let [id, _, length] = array.entries().next()?;
        let element = self.resolve(id)?;
        let has_size = matches!(element.kind, kind::INT | kind::STRUCT | kind::UNION);
        if array.kind != kind::ARRAY || index >= length || !has_size {
            return None;
        }
        Some((element, element.size_or_id.checked_mul(index)?))
    }

    /// The offset in bytes of a field such as `rss_stat[1].count`.
    pub fn offset(&self, owner: BtfType<'a>, path: &str) -> Option<u32> {
        let mut current = owner;
        let mut total: u32 = 0;
        for step in path.split(['.', '[']) {
            let (next, offset) = match step.strip_suffix(']') {
                Some(index) => self.element(current, index.parse().ok()?)?,
                None => self.member(current, step, 0)?,
            };
            current = next;
            total = total.checked_add(offset)?;
        }
        Some(total)
    }
}
