//! Names the addresses of a backtrace, and tells from the driver's function what memory was taken for.

use std::{
    ffi::{CStr, c_char},
    mem::MaybeUninit,
};

use vramscope_protocol::owner::Purpose;

use crate::allocations::{CallStack, Caller, CodePlace};

/// By the start of a function's name. The first that matches counts. A launch loads its kernel's code on first use.
const PURPOSES: [(Purpose, &[&str]); 8] = [
    (Purpose::Context, &["cuDevicePrimaryCtx", "cuCtxCreate", "cuGreenCtx", "cuInit"]),
    (Purpose::Pool, &["cuMemAllocAsync", "cuMemAllocFromPool", "cuMemPool"]),
    (Purpose::Buffers, &["cuMemAlloc", "cuMemCreate", "cuMemHost"]),
    (Purpose::Code, &["cuModule", "cuLibrary", "cuKernel", "cuFunc", "cuLaunch", "cuOccupancy", "cuLink"]),
    (Purpose::Streams, &["cuStream", "cuEvent"]),
    (Purpose::Graphs, &["cuGraph"]),
    (Purpose::Textures, &["cuArray", "cuMipmappedArray", "cuTex", "cuSurf"]),
    (Purpose::Other, &["cu"]),
];

/// The start of the loader's `link_map`, and the flag that asks `dladdr1` for it.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
}
const RTLD_DL_LINKMAP: i32 = 2;

/// It takes the dynamic loader's lock.
pub fn locate(address: usize) -> Option<CodePlace> {
    let (mut about, mut map) = (MaybeUninit::<libc::Dl_info>::zeroed(), std::ptr::null_mut());
    // SAFETY: on success both are filled in, with strings that last while the library is loaded.
    unsafe {
        if libc::dladdr1(address as *const _, about.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) == 0 {
            return None;
        }
        let text = |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        let map = map.cast::<LinkMap>().as_ref()?;
        // The program itself has no name there.
        let own = || Some(std::env::current_exe().ok()?.to_string_lossy().into_owned());
        let file = text(map.name).filter(|name| !name.is_empty()).or_else(own)?;
        Some(CodePlace { file, symbol: text(about.assume_init().dli_sname), file_address: (address - map.bias) as u64 })
    }
}

/// `locate` stands for the function of that name, with whatever cache the caller keeps.
pub fn describe_call(stack: &CallStack, mut locate: impl FnMut(usize) -> Option<CodePlace>) -> Caller {
    let function = locate(stack.entry).and_then(|place| place.symbol).unwrap_or_default();
    let is_runtime = |place: &CodePlace| ["/libcudart", "/libcuda.so"].iter().any(|name| place.file.contains(name));
    let frames: Vec<_> = stack.native.iter().filter_map(|at| locate(*at)).filter(|place| !is_runtime(place)).collect();
    let is_drivers_thread = frames.iter().all(|it| it.file.contains("/libc.so") || it.file.contains("/libpthread"));
    let known = PURPOSES.iter().find(|(_, starts)| starts.iter().any(|start| function.starts_with(start)));
    let purpose = known.map(|(purpose, _)| *purpose).or((!is_drivers_thread).then_some(Purpose::Other));
    Caller { purpose, frames }
}
