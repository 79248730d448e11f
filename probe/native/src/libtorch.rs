//! libtorch, through the symbols that it exports. Where one is missing, its memory shows as the driver sees it.
//!
//! Each call is made only where it is known not to throw, or through `catch`.

use std::ffi::{CStr, c_char};

use libloading::os::unix::Library;
use object::{LittleEndian, Object, ObjectSymbol, read::elf::ElfFile64};

use vramscope_gpu::locate;
use vramscope_probe::read_words;

use crate::catch::call_catching;

/// Room for a `std::string` of either ABI.
type CxxString = [usize; 4];

type Accessor<T> = unsafe extern "C" fn(*const CxxString) -> T;
/// `_record_memory_history(enabled, record_context, max_entries, trace_context, cpp_context)`, and what later versions
/// add: flags, which stay off, a vector, which stays empty, and whether to record pinned and device memory. The callee
/// ignores any that it does not know.
type Record = unsafe extern "C" fn(bool, bool, i64, bool, bool, bool, bool, bool, *const [usize; 3], bool, bool);

const RECORD: &str = "_ZN5torch4cuda22_record_memory_historyEbblbb";
const RECORD_ENDINGS: [&str; 6] = [
    "bbbRKSt6vectorINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESaIS7_EEbb",
    "bbbRKSt6vectorINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESaIS7_EE",
    "bbb",
    "bb",
    "b",
    "",
];

const ALLOCATOR: &str = "_ZN3c104cuda20CUDACachingAllocator9allocatorE";
/// It takes nothing or, in later versions, a pool's id, which is zero for all of them.
const EMPTY_CACHE: [&str; 2] = [
    "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator10emptyCacheEv",
    "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator10emptyCacheESt4pairIyyE",
];
/// More than the allocator has.
const VIRTUAL_FUNCTIONS: usize = 64;

pub struct Libtorch {
    /// It builds its result at the address that it is given, as a string may point into itself.
    snapshot: unsafe extern "C" fn(*mut CxxString),
    data: Accessor<*const u8>,
    size: Accessor<usize>,
    destroy: Accessor<()>,
    record: Option<Record>,
    /// The function, and the allocator that it is called on.
    empty_cache: Option<(usize, usize)>,
}

fn loaded() -> Option<Library> {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some("libtorch_cuda.so"), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.ok()
}

pub fn is_loaded() -> bool {
    loaded().is_some()
}

/// The program's own copy comes first, as it does for the dynamic linker.
///
/// # Safety
/// `T` must be the symbol's type.
unsafe fn symbol<T: Copy>(library: &Library, name: &str) -> Option<T> {
    // SAFETY: the caller vouches for the type.
    unsafe { Library::this().get(name).or_else(|_| library.get(name)).ok().map(|symbol| *symbol) }
}

/// Whether the allocator is the native one. The others throw when they are asked for a snapshot.
fn has_native_allocator(library: &Library) -> Option<bool> {
    // SAFETY: the symbol is a pointer to a polymorphic object. By the Itanium ABI, that starts with its table of
    // functions, which has its type's description just before it, whose second word is its name.
    unsafe {
        let object = *symbol::<*const *const *const *const *const c_char>(library, ALLOCATOR)?;
        let description = *(*object.as_ref()?).sub(1);
        (!description.is_null())
            .then(|| CStr::from_ptr(*description.add(1)).to_string_lossy().contains("NativeCachingAllocator"))
    }
}

/// It is not exported, so it is looked up in the file's own symbols. The file may have been replaced since it was loaded,
/// so it counts only if the allocator's table of functions has it too.
fn find_empty_cache(library: &Library) -> Option<(usize, usize)> {
    // SAFETY: the symbol is a pointer.
    let allocator = unsafe { *symbol::<*const u64>(library, ALLOCATOR)? };
    let [table] = read_words(allocator)?;
    let place = locate(table as usize)?;
    let bytes = std::fs::read(&place.file).ok()?;
    let file = ElfFile64::<LittleEndian>::parse(&*bytes).ok()?;
    let found = file.symbols().find(|one| one.name().is_ok_and(|name| EMPTY_CACHE.contains(&name)))?;
    let function = table - place.file_address + found.address();
    read_words::<VIRTUAL_FUNCTIONS>(table)?.contains(&function).then_some((function as usize, allocator as usize))
}

impl Libtorch {
    /// Call it only once the process has a context. `Err` says that it is not loaded, and may be later.
    pub fn find() -> Result<Option<Self>, ()> {
        let library = loaded().ok_or(())?;
        let found = Self::bind(&library);
        std::mem::forget(library);
        Ok(found)
    }

    fn bind(library: &Library) -> Option<Self> {
        // Elsewhere, the address for a function's result is not passed as its first argument.
        has_native_allocator(library).filter(|is_native| *is_native && cfg!(target_arch = "x86_64"))?;
        // SAFETY: each type is that of the declaration which the mangled name spells.
        unsafe {
            let new = symbol(library, "_ZN5torch4cuda24_memory_snapshot_pickledB5cxx11Ev");
            let string = if new.is_some() { "St7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE" } else { "Ss" };
            let found = Self {
                snapshot: new.or_else(|| symbol(library, "_ZN5torch4cuda24_memory_snapshot_pickledEv"))?,
                data: symbol(library, &format!("_ZNK{string}4dataEv"))?,
                size: symbol(library, &format!("_ZNK{string}4sizeEv"))?,
                destroy: symbol(library, &format!("_ZN{string}D1Ev"))?,
                empty_cache: find_empty_cache(library),
                record: RECORD_ENDINGS.iter().find_map(|ending| symbol(library, &format!("{RECORD}{ending}"))),
            };
            // A snapshot in the middle of libtorch's start would meet a half-built allocator. Asking whether device 0
            // can reach itself waits for that start, and makes no context.
            let names = ["_ZN2at4cuda14get_p2p_accessEaa", "_ZN2at4cuda14get_p2p_accessEii"];
            names.iter().find_map(|name| symbol::<unsafe extern "C" fn(i32, i32) -> bool>(library, name))?(0, 0);
            Some(found)
        }
    }

    pub fn with_snapshot<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        let mut string = CxxString::default();
        // SAFETY: the string is built in place, read by its own accessors, and destroyed once.
        unsafe {
            (self.snapshot)(&mut string);
            let result = read(std::slice::from_raw_parts((self.data)(&string), (self.size)(&string)));
            (self.destroy)(&string);
            result
        }
    }

    pub fn can_empty_cache(&self) -> bool {
        self.empty_cache.is_some()
    }

    /// False if libtorch raised an error.
    pub fn empty_cache(&self) -> bool {
        // SAFETY: see `EMPTY_CACHE`.
        self.empty_cache.is_none_or(|(function, allocator)| unsafe { call_catching(function, [allocator, 0, 0]) })
    }

    pub fn can_record(&self) -> bool {
        self.record.is_some()
    }

    /// C++ stacks of live blocks, and a trace of one event.
    pub fn record(&self, enabled: bool) {
        if let Some(record) = self.record {
            // SAFETY: see `Record`. Three null pointers are an empty vector.
            unsafe { record(enabled, enabled, 1, false, enabled, false, false, false, &[0; 3], false, true) };
        }
    }
}
