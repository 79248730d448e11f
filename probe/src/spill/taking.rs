//! Gives PyTorch's allocator host RAM, within the user's limit and the host's.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use vramscope_gpu::{
    GRANULE_BYTES, Gpu, Handle, HostMemorySign, Mapper, Overflow, Properties, loaded_driver, loaded_mapper,
    redirect_pytorch,
};
use vramscope_protocol::MIB;

use super::{Page, Segment, account};
use crate::{
    signals::with_signals_blocked,
    swap::{Device, UNABLE},
};

/// While anything is spilled, this much of the GPU stays free. Kernels' code and libraries' handles cannot spill.
pub const HEADROOM_BYTES: u64 = 96 * MIB;
/// This share of the host's RAM stays free, since pinned memory cannot be paged out.
const HOST_RESERVE: f64 = 0.05;
/// Another thread may have the dynamic loader's lock, and be waiting for the refused call to leave the driver.
const PREPARE_TIMEOUT: Duration = Duration::from_millis(200);
const UNKNOWN_BUILD: &str = "This build of PyTorch calls the driver in a way that vramscope does not know.";

struct HostRam;

/// Redirects PyTorch's calls, at its first refusal. `on_spill` is called each time that it has been given host RAM.
pub fn prepare(is_page: bool, on_spill: impl Fn() + Send + Sync + 'static) {
    let mut own = account();
    if std::mem::replace(&mut own.is_prepared[usize::from(is_page)], true) {
        return;
    }
    own.on_spill = Some(Arc::new(on_spill));
    drop(own);
    let (done, wait) = mpsc::channel();
    let redirect = move || {
        if !redirect_pytorch(is_page, &HostRam) {
            account().obstacle = Some(UNKNOWN_BUILD);
        }
        let _ = done.send(());
    };
    if with_signals_blocked(|| std::thread::Builder::new().spawn(redirect)).is_ok() {
        let _ = wait.recv_timeout(PREPARE_TIMEOUT);
    }
}

/// Runs `take` for the thread's current device, if there is room on the host. It adds the memory to the account.
fn spill<T>(size_bytes: u64, take: impl FnOnce(Device) -> Option<T>) -> Option<T> {
    let (started, mapper) = (Instant::now(), loaded_mapper()?);
    let ordinal = mapper.current_device()?;
    let gpu = loaded_driver()?.gpus().into_iter().find(|gpu| gpu.ordinal == ordinal)?;
    let device = Device { mapper, gpu: &gpu, counters: None };
    let available = vramscope_system::host_ram::available_bytes(std::process::id(), HOST_RESERVE);
    let mut own = account();
    if own.total_bytes() + size_bytes > own.limit_bytes || available.is_some_and(|bytes| bytes < size_bytes) {
        return None;
    }
    own.sign = Some(own.sign.take().or_else(HostMemorySign::new)?);
    *own.host_bytes.entry(ordinal).or_default() += size_bytes;
    drop(own);
    let taken = is_able(device).then(|| take(device)).flatten();
    let mut own = account();
    if taken.is_none() {
        own.subtract(ordinal, size_bytes);
        return None;
    }
    let (total_bytes, on_spill) = (own.total_bytes(), own.on_spill.clone());
    own.episodes.add(&gpu.uuid, size_bytes, total_bytes, started.elapsed());
    drop(own);
    on_spill.inspect(|call| call());
    taken
}

fn is_able(device: Device) -> bool {
    if let Some(known) = account().is_able.get(&device.gpu.ordinal) {
        return *known;
    }
    let obstacle = device.mapper.host_obstacle(device.gpu).or_else(|| (!device.can_use_host_ram()).then_some(UNABLE));
    let mut own = account();
    own.obstacle = obstacle.or(own.obstacle);
    *own.is_able.entry(device.gpu.ordinal).or_insert(obstacle.is_none())
}

fn map_new(mapper: &dyn Mapper, gpu: &Gpu, size_bytes: u64) -> Option<(u64, Handle)> {
    let handle = mapper.create(size_bytes, &mapper.host_properties(gpu))?;
    let address = mapper.reserve(size_bytes);
    if let Some(address) = address.filter(|address| mapper.map(*address, size_bytes, handle, gpu).is_some()) {
        return Some((address, handle));
    }
    address.inspect(|address| mapper.unreserve(*address, size_bytes));
    mapper.release(handle);
    None
}

impl Overflow for HostRam {
    fn prefers_host(&self, size_bytes: u64) -> bool {
        let free = || loaded_mapper()?.free_bytes();
        super::total_bytes() > 0 && free().is_some_and(|free| (size_bytes..size_bytes + HEADROOM_BYTES).contains(&free))
    }

    fn allocate(&self, size_bytes: u64) -> Option<u64> {
        let size_bytes = size_bytes.next_multiple_of(GRANULE_BYTES);
        spill(size_bytes, |Device { mapper, gpu, .. }| {
            let (address, handle) = map_new(mapper, gpu, size_bytes)?;
            account().segments.insert(address, Segment { ordinal: gpu.ordinal, size_bytes, handle, is_on_host: true });
            Some(address)
        })
    }

    fn free(&self, address: u64) -> bool {
        let Some(segment) = account().segments.remove(&address) else { return false };
        let gpu = Gpu { ordinal: segment.ordinal, uuid: String::new(), has_context: true };
        if let Some((driver, mapper)) = loaded_driver().zip(loaded_mapper()) {
            // As in the call that this stands for, kernels may still be using the memory.
            driver.bound(&gpu, |_| mapper.synchronize());
            mapper.unmap(address, segment.size_bytes);
            mapper.release(segment.handle);
            mapper.unreserve(address, segment.size_bytes);
        }
        if segment.is_on_host {
            account().subtract(segment.ordinal, segment.size_bytes);
        }
        true
    }

    fn create_page(&self, size_bytes: u64, wanted: &Properties) -> Option<Handle> {
        spill(size_bytes, |Device { mapper, gpu, .. }| {
            let handle = mapper.create(size_bytes, &mapper.host_properties(gpu))?;
            account()
                .pages
                .insert(handle, Page { ordinal: gpu.ordinal, size_bytes, address: None, properties: *wanted });
            Some(handle)
        })
    }

    fn note_mapped(&self, handle: Handle, address: u64) {
        account().pages.entry(handle).and_modify(|page| page.address = Some(address));
    }

    fn note_released(&self, handle: Handle) {
        let mut own = account();
        if let Some(page) = own.pages.remove(&handle) {
            own.subtract(page.ordinal, page.size_bytes);
        }
    }
}
