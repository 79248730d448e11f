//! The CUDA driver, as far as the probe may use it: only if the program has loaded and initialised it.
//!
//! The types are cudarc's. Its loader is not used: it panics on a missing symbol, and it tries `libcuda.so` first,
//! which may be the toolkit's stub and not the driver that the program has.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr::{from_mut, null_mut},
    sync::OnceLock,
};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUgraphMem_attribute, CUlimit, CUmemPool_attribute,
    CUmemoryPool, CUmemorytype, CUpointer_attribute, CUstreamCaptureMode,
};
use libloading::os::unix::Library;

use crate::{
    driver::{Driver, Gpu, Pointer, Pool},
    mapper::Properties,
    stacks::{DEFAULT_LIMIT_BYTES, KernelStacks},
};

/// A `CUresult`. A newer driver may return values that cudarc's enum lacks.
type Status = c_uint;
const SUCCESS: Status = 0;
const NOT_FOUND: Status = 500;

macro_rules! driver {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct CudaDriver {
            $($name: Option<unsafe extern "C" fn($($kind),*) -> Status>,)*
        }

        #[allow(non_snake_case)]
        impl CudaDriver {
            fn load(library: &Library) -> Self {
                // SAFETY: each signature is the one in cuda.h, and the library is never unloaded.
                Self { $($name: unsafe { library.get(stringify!($name)) }.ok().map(|symbol| *symbol),)* }
            }

            $(pub(super) unsafe fn $name(&self, $($argument: $kind),*) -> Option<()> {
                // SAFETY: the caller vouches for the arguments.
                (self.$name.map_or(NOT_FOUND, |call| unsafe { call($($argument),*) }) == SUCCESS).then_some(())
            })*
        }
    };
}

driver! {
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetUuid(uuid: *mut [u8; 16], device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuPointerGetAttributes(count: c_uint, names: *const CUpointer_attribute, data: *const *mut c_void, at: CUdeviceptr);
    cuDeviceGetDefaultMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    cuDeviceGetMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    cuMemPoolGetAttribute(pool: CUmemoryPool, name: CUmemPool_attribute, value: *mut u64);
    cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuDeviceGetAttribute(value: *mut c_int, name: CUdevice_attribute, device: CUdevice);
    cuCtxGetLimit(value: *mut usize, name: CUlimit);
    cuCtxSetLimit(name: CUlimit, value: usize);
    cuDeviceGetGraphMemAttribute(device: CUdevice, name: CUgraphMem_attribute, value: *mut u64);
    cuDeviceGraphMemTrim(device: CUdevice);
    cuDriverGetVersion(version: *mut c_int);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxSynchronize();
    cuStreamIsCapturing(stream: u64, status: *mut c_int);
    cuMemGetInfo_v2(free: *mut u64, total: *mut u64);
    cuMemCreate(handle: *mut u64, bytes: u64, properties: *const Properties, flags: u64);
    cuMemRelease(handle: u64);
    cuMemRetainAllocationHandle(handle: *mut u64, address: u64);
    cuMemGetAllocationPropertiesFromHandle(properties: *mut Properties, handle: u64);
    cuMemAddressReserve(address: *mut u64, bytes: u64, alignment: u64, wanted: u64, flags: u64);
    cuMemAddressFree(address: u64, bytes: u64);
    cuMemMap(address: u64, bytes: u64, offset: u64, handle: u64, flags: u64);
    cuMemUnmap(address: u64, bytes: u64);
    cuMemSetAccess(address: u64, bytes: u64, access: *const [u32; 3], count: u64);
    cuMemcpyDtoD_v2(to: u64, from: u64, bytes: u64);
    cuMemcpyDtoH_v2(to: *mut u32, from: u64, bytes: u64);
    cuMemsetD32_v2(address: u64, value: u32, count: u64);
}

/// Undoes a binding or a capture mode when it goes out of scope.
struct Undo<F: FnMut()>(F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// libcuda, once the program has loaded it. It then stays loaded.
pub fn loaded_library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    if LIBRARY.get().is_none() {
        // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
        let _ = LIBRARY.set(unsafe { Library::open(Some("libcuda.so.1"), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.ok()?);
    }
    LIBRARY.get()
}

/// The address of one of the driver's own functions. A preloaded `dlsym`, such as HAMi's, would give its wrapper.
pub fn own_function(name: &CStr) -> Option<usize> {
    type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
    // SAFETY: nothing is loaded. A lookup by handle goes through the driver's dependencies, and finds the C library's.
    unsafe {
        let lookup = *loaded_library()?.get::<Lookup>("dlsym").ok()?;
        let handle = Library::open(Some("libcuda.so.1"), libc::RTLD_NOLOAD | libc::RTLD_LAZY).ok()?.into_raw();
        Some(lookup(handle, name.as_ptr()).addr()).filter(|address| *address != 0)
    }
}

impl CudaDriver {
    /// The driver, once the program has called `cuInit`.
    pub fn get() -> Option<&'static Self> {
        static DRIVER: OnceLock<CudaDriver> = OnceLock::new();
        if DRIVER.get().is_none() {
            let _ = DRIVER.set(Self::load(loaded_library()?));
        }
        DRIVER.get().filter(|driver| driver.device_count().is_some())
    }

    pub fn set_stack_limit(&self, limit_bytes: u64) -> bool {
        // SAFETY: it takes no pointer.
        unsafe { self.cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, limit_bytes as usize) }.is_some()
    }

    fn device_count(&self) -> Option<c_int> {
        let mut count = 0;
        // SAFETY: it writes one int. Before `cuInit` it fails.
        unsafe { self.cuDeviceGetCount(&mut count) }.map(|()| count)
    }

    fn has_context(&self, device: CUdevice) -> bool {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: it writes two ints, and creates nothing.
        unsafe { self.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }.is_some() && active != 0
    }

    /// Relaxed mode: otherwise a pool query from this thread aborts the user's graph capture.
    fn relax(&self) -> Option<Undo<impl FnMut()>> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: it swaps one int with this thread's mode, so a second call swaps them back.
        let mut exchange = move || unsafe { self.cuThreadExchangeStreamCaptureMode(&mut mode) };
        exchange().map(|()| Undo(move || _ = exchange()))
    }

    fn push(&self, context: CUcontext) -> Option<Undo<impl FnMut()>> {
        // SAFETY: the driver gave this context just now, and the pop pairs with the push.
        unsafe { self.cuCtxPushCurrent_v2(context).map(|()| Undo(|| _ = self.cuCtxPopCurrent_v2(&mut null_mut()))) }
    }
}

impl Driver for CudaDriver {
    fn gpus(&self) -> Vec<Gpu> {
        let gpu = |device| {
            let mut uuid = [0; 16];
            // SAFETY: it writes sixteen bytes.
            unsafe { self.cuDeviceGetUuid(&mut uuid, device) }?;
            // Only the newer call tells a MIG instance from its GPU.
            let mut own = uuid;
            // SAFETY: the same.
            unsafe { self.cuDeviceGetUuid_v2(&mut own, device) };
            let uuid = format!("{}-{}", if own == uuid { "GPU" } else { "MIG" }, uuid::Uuid::from_bytes(own));
            Some(Gpu { ordinal: device as u32, uuid, has_context: self.has_context(device) })
        };
        (0..self.device_count().unwrap_or(0)).filter_map(gpu).collect()
    }

    fn with_device(&self, gpu: &Gpu, work: &mut dyn FnMut(&Gpu)) {
        let _mode = self.relax();
        let (device, mut context) = (gpu.ordinal as CUdevice, null_mut());
        // SAFETY: the context is active, so retaining it creates none.
        let retained =
            self.has_context(device) && unsafe { self.cuDevicePrimaryCtxRetain(&mut context, device) }.is_some();
        // SAFETY: it pairs with the retain.
        let _retained = retained.then(|| Undo(|| _ = unsafe { self.cuDevicePrimaryCtxRelease_v2(device) }));
        let pushed = retained.then(|| self.push(context)).flatten();
        work(&Gpu { has_context: pushed.is_some(), ..gpu.clone() });
    }

    fn with_context(&self, context: usize, work: &mut dyn FnMut(u32)) {
        let (_mode, pushed) = (self.relax(), self.push(context as CUcontext));
        let mut device = 0;
        // SAFETY: it writes one int.
        if pushed.is_some() && unsafe { self.cuCtxGetDevice(&mut device) }.is_some() {
            work(device as u32);
        }
    }

    fn pointer(&self, address: u64) -> Option<Pointer> {
        use CUpointer_attribute::*;
        let (mut found, mut memory_type) = (Pointer::default(), 0_u32);
        let asked: [(_, *mut c_void); 9] = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, from_mut(&mut memory_type).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, from_mut(&mut found.address).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, from_mut(&mut found.size_bytes).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, from_mut(&mut found.ordinal).cast()),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, from_mut(&mut found.buffer_id).cast()),
            (CU_POINTER_ATTRIBUTE_CONTEXT, from_mut(&mut found.context).cast()),
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, from_mut(&mut found.pool).cast()),
            (CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, from_mut(&mut found.mapping_address).cast()),
            (CU_POINTER_ATTRIBUTE_MAPPING_SIZE, from_mut(&mut found.mapping_bytes).cast()),
        ];
        let (names, data) = (asked.map(|pair| pair.0), asked.map(|pair| pair.1));
        // SAFETY: each place has the size that cuda.h gives for its attribute.
        unsafe { self.cuPointerGetAttributes(names.len() as c_uint, names.as_ptr(), data.as_ptr(), address) }?;
        (memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32).then_some(found)
    }

    fn device_pools(&self, gpu: &Gpu) -> Vec<Pool> {
        let (mut default, mut current) = (null_mut(), null_mut());
        // SAFETY: each writes one handle.
        unsafe {
            self.cuDeviceGetDefaultMemPool(&mut default, gpu.ordinal as CUdevice);
            self.cuDeviceGetMemPool(&mut current, gpu.ordinal as CUdevice);
        }
        [default as usize, current as usize].into_iter().filter(|handle| *handle != 0).map(Pool).collect()
    }

    fn pool_bytes(&self, pool: Pool) -> Option<(u64, u64)> {
        let (handle, mut reserved, mut used) = (pool.0 as CUmemoryPool, 0, 0);
        // SAFETY: the handle is fresh, and both attributes are 64 bits wide.
        unsafe {
            self.cuMemPoolGetAttribute(
                handle,
                CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                &mut reserved,
            )?;
            self.cuMemPoolGetAttribute(handle, CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &mut used)?;
        }
        Some((reserved, used))
    }

    fn pool_peak(&self, pool: Pool) -> Option<u64> {
        let (attribute, mut bytes) = (CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0);
        // SAFETY: the handle is fresh, and the attribute is 64 bits wide.
        unsafe { self.cuMemPoolGetAttribute(pool.0 as CUmemoryPool, attribute, &mut bytes) }.map(|()| bytes)
    }

    fn trim(&self, pool: Pool) {
        // SAFETY: the handle is fresh, and trimming releases only what is free.
        unsafe { self.cuMemPoolTrimTo(pool.0 as CUmemoryPool, 0) };
    }

    fn kernel_stacks(&self, gpu: &Gpu) -> Option<KernelStacks> {
        use CUdevice_attribute::*;
        let (mut limit, mut processors, mut threads_each, device) =
            (DEFAULT_LIMIT_BYTES as usize, 0, 0, gpu.ordinal as CUdevice);
        // SAFETY: each writes one number.
        unsafe {
            if gpu.has_context {
                self.cuCtxGetLimit(&mut limit, CUlimit::CU_LIMIT_STACK_SIZE)?;
            }
            self.cuDeviceGetAttribute(&mut processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device)?;
            self.cuDeviceGetAttribute(&mut threads_each, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device)?;
        }
        let threads = u64::try_from(processors * threads_each).ok().filter(|threads| *threads > 0)?;
        Some(KernelStacks { limit_bytes: limit as u64, threads })
    }

    fn graph_bytes(&self, gpu: &Gpu) -> Option<u64> {
        let (name, mut bytes) = (CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, 0);
        // SAFETY: the attribute is 64 bits wide.
        unsafe { self.cuDeviceGetGraphMemAttribute(gpu.ordinal as CUdevice, name, &mut bytes) }.map(|()| bytes)
    }

    fn trim_graphs(&self, gpu: &Gpu) {
        // SAFETY: it releases only what is unused.
        unsafe { self.cuDeviceGraphMemTrim(gpu.ordinal as CUdevice) };
    }

    fn free_orphan(&self, address: u64, buffer_id: u64) -> bool {
        let same = self.pointer(address).filter(|found| (found.address, found.buffer_id) == (address, buffer_id));
        let pushed = same.and_then(|found| self.push(found.context as CUcontext));
        // SAFETY: nothing owns this buffer any more.
        pushed.is_some() && unsafe { self.cuMemFree_v2(address) }.is_some()
    }
}
