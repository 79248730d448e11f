//! The CUDA driver. A context's handle is its ordinal plus one, and a pool's is its place in the list plus one.

mod contents;
mod context;
mod mapping;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    ffi::CString,
    fs,
    os::fd::AsRawFd,
    sync::{Mutex, MutexGuard, Once},
};

use context::Context;

use crate::{
    INSTANCES, MAX_DEVICES, MIB,
    checkpoint::{start_restore_thread, wait_until_running},
    device_file, devices, has_shape,
    kernel::{Kernel, Piece, admit},
    nvml, put, shared_folder,
};

const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
const INVALID_CONTEXT: u32 = 201;
const PAGE: u64 = 2 * MIB;
const CHUNK: u64 = 32 * MIB;
const POOL_ADDRESSES: u64 = 16384 * MIB;
const RELAXED: u32 = 2;

struct Allocation {
    bytes: u64,
    ordinal: usize,
    id: u64,
    pool: usize,
}

#[derive(Default)]
struct Pool {
    ordinal: usize,
    /// Allocations follow each other from here, and no address is used twice.
    next: u64,
    chunks: BTreeSet<u64>,
    peak_bytes: u64,
}

struct Driver {
    /// The physical device behind each ordinal. Empty before `cuInit`.
    visible: Vec<usize>,
    retains: [u32; MAX_DEVICES],
    allocations: BTreeMap<u64, Allocation>,
    /// The first ones are the devices' default pools.
    pools: Vec<Pool>,
    contexts: [Context; MAX_DEVICES],
    kernel: Kernel,
    ids: u64,
    is_capturing: bool,
}

static DRIVER: Mutex<Driver> = Mutex::new(Driver {
    visible: Vec::new(),
    retains: [0; MAX_DEVICES],
    allocations: BTreeMap::new(),
    pools: Vec::new(),
    contexts: [Context::NEW; MAX_DEVICES],
    kernel: Kernel::NEW,
    ids: 0,
    is_capturing: false,
});

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

fn driver() -> MutexGuard<'static, Driver> {
    DRIVER.lock().unwrap()
}

fn current_ordinal() -> usize {
    CONTEXTS.with_borrow(|stack| stack.last().map_or(0, |context| context - 1))
}

/// As the host knows it. Inside a PID namespace, STANDIN_HOST_PROC names the host's /proc.
fn own_pid() -> u32 {
    let link = std::env::var("STANDIN_HOST_PROC").map(|folder| fs::read_link(format!("{folder}/self")).unwrap());
    link.map_or(std::process::id(), |pid| pid.to_str().unwrap().parse().unwrap())
}

fn reserve(bytes: u64) -> u64 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: it makes a new mapping, which nothing can touch.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), (bytes + CHUNK) as usize, libc::PROT_NONE, flags, -1, 0) };
    (start as u64).next_multiple_of(CHUNK)
}

fn chunks(address: u64, bytes: u64) -> impl Iterator<Item = u64> {
    address / CHUNK..(address + bytes).div_ceil(CHUNK)
}

impl Driver {
    fn pieces(&self) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for (ordinal, &device) in self.visible.iter().enumerate().filter(|(ordinal, _)| self.retains[*ordinal] > 0) {
            let own = (1..).zip(self.contexts[ordinal].sizes()).filter(|(_, bytes)| *bytes > 0);
            let direct = self.allocations.iter().filter(|(_, one)| one.ordinal == ordinal && one.pool == 0);
            let direct = direct.map(|(address, one)| (*address, one.bytes.next_multiple_of(PAGE)));
            let pooled = self.pools.iter().filter(|pool| pool.ordinal == ordinal).flat_map(|pool| &pool.chunks);
            let all = own.chain(direct).chain(pooled.map(|chunk| (chunk * CHUNK, CHUNK)));
            pieces.extend(all.map(|(address, bytes)| Piece { device, address, bytes }));
        }
        pieces
    }

    fn publish(&mut self) -> u32 {
        let (pieces, mut totals) = (self.pieces(), [0; MAX_DEVICES]);
        self.kernel.keep(&pieces);
        for piece in pieces {
            totals[piece.device] += piece.bytes;
        }
        static OPENED: Once = Once::new();
        OPENED.call_once(|| {
            let path = device_file(own_pid());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            Box::leak(Box::new(fs::File::create(path).unwrap())).lock().unwrap();
            start_restore_thread();
        });
        let path = shared_folder().join(own_pid().to_string());
        fs::write(path.with_extension("new"), totals.map(|bytes| bytes.to_string()).join(" ")).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
        0
    }

    /// With the shape `unlimited`, a device takes more than it has. The driver stays locked while the module is asked.
    fn admits(&self, ordinal: usize, bytes: u64) -> bool {
        has_shape("unlimited") || admit(self.visible[ordinal], bytes)
    }

    fn add(&mut self, address: u64, bytes: u64, ordinal: usize, pool: usize) -> u32 {
        self.ids += 1;
        self.allocations.insert(address, Allocation { bytes, ordinal, id: self.ids, pool });
        self.publish()
    }

    fn in_pool(&self, pool: usize) -> impl Iterator<Item = (u64, u64)> {
        self.allocations.iter().filter(move |(_, one)| one.pool == pool).map(|(address, one)| (*address, one.bytes))
    }
}

fn inject() {
    if let Ok(Ok(path)) = std::env::var("CUDA_INJECTION64_PATH").map(CString::new) {
        // SAFETY: an injected library has this function, with this signature.
        unsafe {
            let start = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), c"InitializeInjection".as_ptr());
            std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn() -> i32>>(start).map(|start| start());
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_: u32) -> u32 {
    static INJECTED: Once = Once::new();
    INJECTED.call_once(inject);
    let driver = &mut *driver();
    if !driver.visible.is_empty() {
        return 0;
    }
    let listed =
        std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or((0..devices()).map(|index| format!("{index},")).collect());
    let instance = |entry: &str| INSTANCES.into_iter().find(|device| nvml::uuid(*device) == entry);
    let device = |entry: &str| entry.parse().ok().or_else(|| instance(entry));
    // On a GPU that is split, CUDA takes the first instance.
    let usable = |device| if device == 0 && has_shape("instances") { INSTANCES[0] } else { device };
    driver.visible = listed.split(',').filter_map(device).map(usable).collect();
    driver.pools = (0..driver.visible.len()).map(|ordinal| Pool { ordinal, ..Pool::default() }).collect();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut u32) -> u32 {
    match driver().visible.len() {
        0 => NOT_INITIALIZED,
        visible => put(count, visible as u32),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], ordinal: u32) -> u32 {
    put(uuid, [0xa0 + driver().visible[ordinal as usize] as u8; 16])
}

/// For a MIG instance, this older call gives the whole GPU's.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: &mut [u8; 16], ordinal: u32) -> u32 {
    let device = driver().visible[ordinal as usize];
    put(uuid, [0xa0 + if nvml::is_instance(device + 1) { 0 } else { device as u8 }; 16])
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> u32 {
    let handle = driver().visible[0] + 1;
    put(free, nvml::free_bytes(handle)) + put(total, nvml::total_bytes(handle))
}

/// Managed memory is a mapping of the unified memory driver's file, and NVML leaves it out.
#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: &mut u64, bytes: u64) -> u32 {
    let path = device_file(own_pid()).with_file_name("nvidia-uvm");
    fs::write(&path, "").unwrap();
    let file = fs::File::open(path).unwrap();
    // SAFETY: it makes a new mapping, which nothing touches.
    let start = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            (bytes + PAGE) as usize,
            libc::PROT_READ,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        )
    };
    put(address, start as u64)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(ordinal: u32, _: &mut u32, active: &mut u32) -> u32 {
    put(active, u32::from(driver().retains[ordinal as usize] > 0))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, ordinal: u32) -> u32 {
    wait_until_running();
    let mut driver = driver();
    if driver.retains[ordinal as usize] == 0 && !driver.admits(ordinal as usize, Context::NEW.sizes().sum()) {
        return OUT_OF_MEMORY;
    }
    driver.retains[ordinal as usize] += 1;
    put(context, ordinal as usize + 1) + if driver.retains[ordinal as usize] == 1 { driver.publish() } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: u32) -> u32 {
    let mut driver = driver();
    driver.retains[ordinal as usize] -= 1;
    if driver.retains[ordinal as usize] == 0 { driver.publish() } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> u32 {
    CONTEXTS.with_borrow_mut(|stack| stack.push(context));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: &mut usize) -> u32 {
    CONTEXTS.with_borrow_mut(Vec::pop).map_or(INVALID_CONTEXT, |top| put(context, top))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: &mut usize) -> u32 {
    put(context, CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(ordinal: &mut u32) -> u32 {
    put(ordinal, current_ordinal() as u32)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut u64, bytes: u64) -> u32 {
    wait_until_running();
    let Some(context) = CONTEXTS.with_borrow(|stack| stack.last().copied()) else { return INVALID_CONTEXT };
    let mut driver = driver();
    if !driver.admits(context - 1, bytes.next_multiple_of(PAGE)) {
        return OUT_OF_MEMORY;
    }
    put(address, reserve(bytes)) + driver.add(*address, bytes, context - 1, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> u32 {
    let mut driver = driver();
    driver.allocations.remove(&address);
    driver.publish()
}

/// The address is only a handle.
#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: &mut u64, bytes: u64) -> u32 {
    put(address, driver().kernel.pin(bytes).into())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> u32 {
    driver().kernel.unpin(address as u32);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(pool: &mut usize, ordinal: u32) -> u32 {
    put(pool, ordinal as usize + 1)
}

/// The properties' fourth int is the device. Pools never shrink by themselves here.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(pool: &mut usize, properties: &[u32; 4]) -> u32 {
    let pools = &mut driver().pools;
    pools.push(Pool { ordinal: properties[3] as usize, ..Pool::default() });
    put(pool, pools.len())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAttribute(_: usize, _: u32, _: &u64) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(address: &mut u64, bytes: u64, handle: usize, _: usize) -> u32 {
    wait_until_running();
    let mut driver = driver();
    if !driver.admits(driver.pools[handle - 1].ordinal, bytes.next_multiple_of(CHUNK)) {
        return OUT_OF_MEMORY;
    }
    let pool = &mut driver.pools[handle - 1];
    *address = if pool.next == 0 { reserve(POOL_ADDRESSES) } else { pool.next };
    pool.next = (*address + bytes).next_multiple_of(512);
    pool.chunks.extend(chunks(*address, bytes));
    let ordinal = pool.ordinal;
    let status = driver.add(*address, bytes, ordinal, handle);
    let used_bytes = driver.in_pool(handle).map(|(_, bytes)| bytes).sum();
    driver.pools[handle - 1].peak_bytes = driver.pools[handle - 1].peak_bytes.max(used_bytes);
    status
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, _: usize) -> u32 {
    cuMemFree_v2(address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolGetAttribute(handle: usize, name: u32, value: &mut u64) -> u32 {
    const RESERVED: u32 = 5;
    const USED_HIGH: u32 = 8;
    let mut driver = driver();
    // As in the real driver, this call aborts another thread's capture unless the caller is in relaxed mode.
    driver.is_capturing &= CAPTURE_MODE.get() == RELAXED;
    let reserved = driver.pools[handle - 1].chunks.len() as u64 * CHUNK;
    put(
        value,
        match name {
            RESERVED => reserved,
            USED_HIGH => driver.pools[handle - 1].peak_bytes,
            _ => driver.in_pool(handle).map(|(_, bytes)| bytes).sum(),
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(handle: usize, _: usize) -> u32 {
    wait_until_running();
    let mut driver = driver();
    driver.pools[handle - 1].chunks =
        driver.in_pool(handle).flat_map(|(address, bytes)| chunks(address, bytes)).collect();
    driver.publish()
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> u32 {
    put(mode, CAPTURE_MODE.replace(*mode))
}

/// As in the real driver, the thread stays, with the program's name and with its addresses on the stack.
#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(_: usize, callback: extern "C" fn(usize), argument: usize) -> u32 {
    std::thread::spawn(move || {
        callback(argument);
        let stale = [callback; 4];
        loop {
            std::hint::black_box(&stale);
            std::thread::park();
        }
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: &mut usize, _: u32) -> u32 {
    put(stream, 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(_: usize, _: u32) -> u32 {
    put(&mut driver().is_capturing, true)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(_: usize, _: &mut usize) -> u32 {
    const INVALIDATED: u32 = 901;
    if std::mem::take(&mut driver().is_capturing) { 0 } else { INVALIDATED }
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttributes(count: u32, names: *const u32, places: *const *mut u8, at: u64) -> u32 {
    let driver = driver();
    let found = driver.allocations.range(..=at).next_back().filter(|(address, one)| at < *address + one.bytes);
    for index in 0..count as usize {
        // SAFETY: the caller gave `count` names, and as many places.
        let (name, place) = unsafe { (*names.add(index), *places.add(index)) };
        let value = found.map_or(0, |(address, one)| match name {
            1 if one.pool == 0 => one.ordinal as u64 + 1,
            2 => 2,
            7 => one.id,
            9 => one.ordinal as u64,
            11 => *address,
            12 => one.bytes,
            17 => one.pool as u64,
            18 if one.pool == 0 => one.bytes.next_multiple_of(PAGE),
            18 => CHUNK,
            19 if one.pool == 0 => *address,
            19 => at / CHUNK * CHUNK,
            _ => 0,
        });
        let value = mapping::attribute(at, name).unwrap_or(value);
        // SAFETY: the memory type and the ordinal are ints, and the other attributes are 64 bits wide.
        unsafe { place.copy_from(value.to_le_bytes().as_ptr(), if matches!(name, 2 | 9) { 4 } else { 8 }) };
    }
    0
}
