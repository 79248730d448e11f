//! What attaching needs to know of a program's libraries, and the programs that it refuses.

use std::{fs, ops::Range};

use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use vramscope_protocol::problem::{Problem, Result};
use vramscope_system::{memory_maps, names::base_name};

use super::{machine_code, memory::Memory, symbols::LoadedObject};

const OTHER_WAYS: &str = "Without a probe, you can still see the process's total and timeline, and use `kill`.";

/// The C library's functions that the two threads call.
pub struct Functions {
    pub pthread_create: u64,
    pub errno_location: u64,
    /// In the order in which the loader's code has them.
    pub for_loader: [u64; 4],
}

pub struct Program {
    pub functions: Functions,
    /// Where the borrowed thread's code goes.
    pub stub_address: u64,
    pub c_library: Vec<Range<u64>>,
    pub dynamic_loader: Vec<Range<u64>>,
    /// The code of every other `malloc`, and the kernel's, which one of those may call.
    pub allocators: Vec<Range<u64>>,
    /// The variables that the C library sets as it starts.
    pub environment_pointers: Vec<u64>,
}

fn file_name(map: &MemoryMap) -> Option<&str> {
    let MMapPath::Path(path) = &map.pathname else { return None };
    Some(base_name(path.to_str()?))
}

/// As `libc.so.6`, or `libc-2.17.so`.
fn is_named(name: &str, stems: &[&str]) -> bool {
    stems
        .iter()
        .any(|stem| name.strip_prefix(stem).is_some_and(|rest| rest.starts_with(".so") || rest.starts_with("-2.")))
}

impl Program {
    /// An error's text follows the words "PID n".
    pub fn read(pid: u32, memory: &Memory) -> Result<Self> {
        let refuse = |why: &str| Problem::refused(format!("{why}, so no probe can be loaded. {OTHER_WAYS}"));
        let maps = memory_maps(pid).unwrap_or_default();
        // A file that is only mapped as data is no library, and a device's memory must not be read.
        let has_code = |map: &&MemoryMap| {
            maps.iter().any(|other| other.inode == map.inode && other.perms.contains(MMPermissions::EXECUTE))
        };
        let starts = maps
            .iter()
            .filter(|map| map.offset == 0 && map.perms.contains(MMPermissions::PRIVATE | MMPermissions::READ));
        let starts = starts.filter(|map| file_name(map).is_some()).filter(has_code);
        let objects: Vec<_> =
            starts.filter_map(|map| Some((file_name(map)?, LoadedObject::at(memory, map.address.0)?))).collect();
        let executable = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default().to_string_lossy().into_owned();
        if objects.is_empty() || base_name(&executable).starts_with("qemu-") || !is_x86_feature_detected!("xsave") {
            return Err(refuse("is not an x86-64 program"));
        }
        let named = |stems: &'static [&str]| {
            objects.iter().filter(move |(name, _)| is_named(name, stems)).map(|(_, object)| object)
        };
        let c_library = || named(&["libc", "libpthread", "libdl"]);
        let function = |name: &str| c_library().find_map(|object| object.symbol(name));
        if function("gnu_get_libc_version").is_none() {
            return Err(refuse("uses a C library other than glibc, or is linked statically, or has only just started"));
        }
        let needed = |name: &str| function(name).ok_or_else(|| refuse(&format!("is linked without {name}")));
        let defines = |name: &str| objects.iter().any(|(_, object)| object.symbol(name).is_some());
        if defines("_Py_DecRefShared") {
            return Err(refuse("is a free-threaded Python, and the probe needs the GIL"));
        } else if defines("PyPy_IsInitialized") || (defines("Py_IsInitialized") && !defines("PyGC_Enable")) {
            return Err(refuse("is not CPython 3.10 or newer"));
        }
        let dynamic_loader = || named(&["ld", "ld-linux-x86-64"]);
        let is_allocator = |(name, object): &&(&str, LoadedObject)| {
            !is_named(name, &["libc", "ld", "ld-linux-x86-64"]) && object.symbol("malloc").is_some()
        };
        let kernels_code =
            maps.iter().filter(|map| map.pathname == MMapPath::Vdso).map(|map| map.address.0..map.address.1);
        // The first ones are never unloaded.
        let own = objects.iter().filter(|(name, _)| *name == base_name(&executable)).map(|(_, object)| object);
        let mut hosts = c_library().chain(dynamic_loader()).chain(own).chain(named(&["libm", "libcuda", "libgcc_s"]));
        Ok(Self {
            functions: Functions {
                pthread_create: needed("pthread_create")?,
                errno_location: needed("__errno_location")?,
                for_loader: [needed("__register_atfork")?, needed("dlopen")?, needed("dlsym")?, needed("dlerror")?],
            },
            stub_address: hosts
                .find_map(|object| object.unused_code_space(machine_code::stub().len() as u64))
                .ok_or_else(|| refuse("has no spare bytes in its libraries' code"))?,
            c_library: c_library().flat_map(LoadedObject::code).collect(),
            dynamic_loader: dynamic_loader().flat_map(LoadedObject::code).collect(),
            allocators: objects
                .iter()
                .filter(is_allocator)
                .flat_map(|(_, object)| object.code())
                .chain(kernels_code)
                .collect(),
            environment_pointers: objects.iter().filter_map(|(_, object)| object.symbol("__environ")).collect(),
        })
    }
}
