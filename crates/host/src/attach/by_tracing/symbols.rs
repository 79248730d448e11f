//! Reads a loaded ELF object from a process's memory. Its file may be in a container, or replaced by an upgrade.

use std::ops::Range;

use object::{
    LittleEndian as Le,
    elf::{self, Dyn64, FileHeader64, GnuHashHeader, ProgramHeader64, Sym64},
    pod::{Pod, slice_from_bytes},
};

use super::memory::Memory;

const PAGE: u64 = 4096;
/// More than any real object has, so that damaged tables end.
const MAX_ENTRIES: usize = 4096;

pub struct LoadedObject<'a> {
    memory: &'a Memory,
    /// What is added to the object's own addresses.
    bias: u64,
    segments: Vec<ProgramHeader64<Le>>,
    dynamic: Vec<Dyn64<Le>>,
}

fn read<T: Pod>(memory: &Memory, address: u64, count: usize) -> Option<Vec<T>> {
    let count = count.min(MAX_ENTRIES);
    let bytes = memory.read_many::<u8>(address, count * size_of::<T>()).ok()?;
    Some(slice_from_bytes(&bytes, count).ok()?.0.to_vec())
}

impl<'a> LoadedObject<'a> {
    /// `None` unless an x86-64 object starts at `base`.
    pub fn at(memory: &'a Memory, base: u64) -> Option<Self> {
        let header: FileHeader64<Le> = read(memory, base, 1)?.pop()?;
        let is_ours = header.e_ident.class == elf::ELFCLASS64 && header.e_machine.get(Le) == elf::EM_X86_64;
        if header.e_ident.magic != elf::ELFMAG || !is_ours {
            return None;
        }
        let segments: Vec<ProgramHeader64<Le>> =
            read(memory, base.checked_add(header.e_phoff.get(Le))?, header.e_phnum.get(Le).into())?;
        let of_kind = |kind| segments.iter().find(move |segment| segment.p_type.get(Le) == kind);
        let bias = base.wrapping_sub(of_kind(elf::PT_LOAD)?.p_vaddr.get(Le) & !(PAGE - 1));
        let dynamic = of_kind(elf::PT_DYNAMIC).and_then(|table| {
            read(
                memory,
                bias.wrapping_add(table.p_vaddr.get(Le)),
                table.p_memsz.get(Le) as usize / size_of::<Dyn64<Le>>(),
            )
        });
        Some(Self { memory, bias, dynamic: dynamic.unwrap_or_default(), segments })
    }

    fn loaded(&self) -> impl Iterator<Item = (Range<u64>, bool)> {
        self.segments.iter().filter(|segment| segment.p_type.get(Le) == elf::PT_LOAD).map(|segment| {
            let start = self.bias.wrapping_add(segment.p_vaddr.get(Le));
            (start..start.saturating_add(segment.p_memsz.get(Le)), segment.p_flags.get(Le) & elf::PF_X != 0)
        })
    }

    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        self.loaded().filter(|(_, is_code)| *is_code).map(|(range, _)| range)
    }

    /// The address of `length` bytes between the end of its code and the end of that page, which nothing uses.
    pub fn unused_code_space(&self, length: u64) -> Option<u64> {
        self.code().find_map(|code| {
            let (start, page_end) = (code.end.checked_next_multiple_of(16)?, code.end.checked_next_multiple_of(PAGE)?);
            let is_free = self.loaded().all(|(other, _)| other.end <= start || other.start >= page_end);
            (page_end - start >= length && is_free).then_some(start)
        })
    }

    fn table(&self, tag: u32) -> Option<u64> {
        let address = self.dynamic.iter().find(|entry| entry.d_tag.get(Le) == u64::from(tag))?.d_val.get(Le);
        // The loader makes these absolute, unless the table is read-only.
        Some(if address < self.bias { address + self.bias } else { address })
    }

    /// The address of a symbol that it defines and exports.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        let (hashes, symbols, strings) =
            (self.table(elf::DT_GNU_HASH)?, self.table(elf::DT_SYMTAB)?, self.table(elf::DT_STRTAB)?);
        let header: GnuHashHeader<Le> = read(self.memory, hashes, 1)?.pop()?;
        let (bucket_count, first) = (u64::from(header.bucket_count.get(Le)), u64::from(header.symbol_base.get(Le)));
        let buckets = hashes.wrapping_add(size_of_val(&header) as u64 + 8 * u64::from(header.bloom_count.get(Le)));
        let word = |at: u64| self.memory.read::<u32>(buckets.wrapping_add(4 * at)).ok();
        let hash = elf::gnu_hash(name.as_bytes());
        let start = u64::from(word(u64::from(hash).checked_rem(bucket_count)?)?);
        for index in (start..).take(MAX_ENTRIES) {
            let link = word(bucket_count + index.checked_sub(first)?)?;
            if link | 1 == hash | 1 {
                let symbol: Sym64<Le> =
                    read(self.memory, symbols.wrapping_add(index * size_of::<Sym64<Le>>() as u64), 1)?.pop()?;
                let own = self.memory.text(strings.wrapping_add(symbol.st_name.get(Le).into()), name.len() + 1).ok()?;
                if own == name && symbol.st_shndx.get(Le) != elf::SHN_UNDEF {
                    return Some(self.bias.wrapping_add(symbol.st_value.get(Le)));
                }
            }
            if link & 1 != 0 {
                return None;
            }
        }
        None
    }
}
