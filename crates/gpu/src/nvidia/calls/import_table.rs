//! Finds and changes one entry of a loaded library's import table, and finds the library's own variables.

use std::{
    ffi::{CStr, c_int, c_void},
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use object::{
    LittleEndian as Le,
    elf::{self, Dyn64, Rela64, Sym64},
};

pub struct ImportEntry {
    address: usize,
    /// The loader made its page read-only once it had filled it in.
    is_protected: bool,
    /// The library's own addresses.
    pub library: Range<usize>,
}

/// What is added to a library's own addresses, and its segments.
struct Loaded {
    inside: usize,
    bias: usize,
    segments: Vec<libc::Elf64_Phdr>,
}

impl Loaded {
    /// The library that has the address `inside`.
    fn at(inside: usize) -> Option<Self> {
        let mut loaded = Self { inside, bias: 0, segments: Vec::new() };
        // SAFETY: `visit` gets this `Loaded`.
        (unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut loaded).cast()) } != 0).then_some(loaded)
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.bias.wrapping_add(segment.p_vaddr as usize);
            start..start + segment.p_memsz as usize
        })
    }
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, wanted: *mut c_void) -> c_int {
    // SAFETY: the loader gives an object with its segments, and the state that `Loaded::at` gave it.
    let (object, wanted) = unsafe { (&*object, &mut *wanted.cast::<Loaded>()) };
    // SAFETY: the same.
    wanted.segments = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) }.into();
    wanted.bias = object.dlpi_addr as usize;
    wanted.ranges(elf::PT_LOAD).any(|range| range.contains(&wanted.inside)).into()
}

/// The entry for `import` in the library that has the address `inside`. The error ends a sentence.
pub fn find(inside: usize, import: &CStr) -> Result<ImportEntry, &'static str> {
    let loaded = Loaded::at(inside).ok_or("the driver's address in memory was not found")?;
    let whole = loaded.ranges(elf::PT_LOAD).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
    // SAFETY: the library is loaded, and stays so.
    let address = unsafe { entry_for(&loaded, import) }.ok_or("the driver does not import `ioctl`")?;
    let page = procfs::page_size() as usize;
    // The loader rounds both ends of that segment down.
    let is_protected =
        loaded.ranges(elf::PT_GNU_RELRO).any(|it| (it.start / page..it.end / page).contains(&(address / page)));
    Ok(ImportEntry { address, is_protected, library: whole })
}

/// The words that stay writable in the library that has the address `inside`.
///
/// # Safety
/// The library must never be unloaded.
pub unsafe fn variables(inside: usize) -> Option<impl Iterator<Item = &'static AtomicUsize> + Clone> {
    const WORD: usize = size_of::<usize>();
    let mut loaded = Loaded::at(inside)?;
    let sealed = loaded.ranges(elf::PT_GNU_RELRO).next().unwrap_or_default();
    loaded.segments.retain(|segment| segment.p_flags & elf::PF_W != 0);
    let writable: Vec<_> = loaded.ranges(elf::PT_LOAD).collect();
    let addresses =
        writable.into_iter().flat_map(|it| (it.start.next_multiple_of(WORD)..it.end / WORD * WORD).step_by(WORD));
    // SAFETY: each is an aligned word of a segment that stays mapped.
    Some(addresses.filter(move |at| !sealed.contains(at)).map(|at| unsafe { AtomicUsize::from_ptr(at as *mut usize) }))
}

/// # Safety
/// The library must be loaded.
unsafe fn entry_for(loaded: &Loaded, import: &CStr) -> Option<usize> {
    let table = loaded.ranges(elf::PT_DYNAMIC).next()?;
    // SAFETY: the loader has used the same tables, at the same addresses.
    unsafe {
        let dynamic = std::slice::from_raw_parts(table.start as *const Dyn64<Le>, table.len() / size_of::<Dyn64<Le>>());
        let value =
            |tag: u32| Some(dynamic.iter().find(|one| one.d_tag.get(Le) == u64::from(tag))?.d_val.get(Le) as usize);
        // glibc adds the bias to these in place, and musl does not.
        let place = |tag| value(tag).map(|at| if at < loaded.bias { at + loaded.bias } else { at });
        let (symbols, names) = (place(elf::DT_SYMTAB)? as *const Sym64<Le>, place(elf::DT_STRTAB)?);
        let relocations = |(at, size)| {
            Some(std::slice::from_raw_parts(place(at)? as *const Rela64<Le>, value(size)? / size_of::<Rela64<Le>>()))
        };
        let is_wanted = |relocation: &&Rela64<Le>| {
            let symbol = relocation.r_sym(Le, false) as usize;
            symbol != 0 && CStr::from_ptr((names + (*symbols.add(symbol)).st_name.get(Le) as usize) as _) == import
        };
        let tables = [(elf::DT_JMPREL, elf::DT_PLTRELSZ), (elf::DT_RELA, elf::DT_RELASZ)];
        let found = tables.into_iter().filter_map(relocations).flatten().find(is_wanted)?;
        Some(loaded.bias.wrapping_add(found.r_offset.get(Le) as usize))
    }
}

impl ImportEntry {
    fn slot(&self) -> &AtomicUsize {
        // SAFETY: it is an aligned word of a library that stays loaded.
        unsafe { AtomicUsize::from_ptr(self.address as *mut usize) }
    }

    pub fn get(&self) -> usize {
        self.slot().load(SeqCst)
    }

    /// Where it leads. Until its first use that is the loader's stub, which would fill in `unbound` over our function.
    pub fn target(&self, unbound: usize) -> usize {
        Some(self.get()).filter(|target| !self.library.contains(target)).unwrap_or(unbound)
    }

    pub fn set(&self, target: usize) -> Result<(), &'static str> {
        let page = procfs::page_size() as usize;
        // SAFETY: the page stays readable throughout, and gets its protection back.
        let protect =
            |how| !self.is_protected || unsafe { libc::mprotect((self.address / page * page) as _, page, how) } == 0;
        if !protect(libc::PROT_READ | libc::PROT_WRITE) {
            return Err("the driver's import table is sealed");
        }
        self.slot().store(target, SeqCst);
        protect(libc::PROT_READ);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use libloading::os::unix::Library;

    use super::*;

    extern "C" fn answer() -> c_int {
        42
    }

    #[test]
    fn an_entry_is_redirected_and_given_back_whether_it_is_lazy_or_read_only() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a.c"), "int getpid(void); int ask(void) { return getpid(); }").unwrap();
        for binding in ["lazy", "now"] {
            let flags = ["-shared", "-fPIC", &format!("-Wl,-z,relro,-z,{binding}"), "a.c", "-o", binding];
            assert!(Command::new("cc").args(flags).current_dir(&folder).status().unwrap().success());
            // SAFETY: the library has only that function.
            let library = unsafe { Library::open(Some(folder.path().join(binding)), libc::RTLD_LAZY) }.unwrap();
            // SAFETY: the same.
            let ask = *unsafe { library.get::<extern "C" fn() -> c_int>("ask") }.unwrap();
            let entry = find(ask as usize, c"getpid").unwrap();
            let original = entry.target(libc::getpid as *const () as usize);
            entry.set(answer as *const () as usize).unwrap();
            assert_eq!((ask(), entry.is_protected), (42, binding == "now"));
            entry.set(original).unwrap();
            assert_eq!(ask() as u32, std::process::id());
        }
    }
}
