//! Puts GPU memory behind spilled addresses, as far as the GPU has room.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use vramscope_gpu::Handle;

use super::{HEADROOM_BYTES, account};
use crate::swap::Device;

static IS_MOVING: AtomicBool = AtomicBool::new(false);

/// A refusal now is the probe's own, and needs no rescue.
pub fn is_moving() -> bool {
    IS_MOVING.load(SeqCst)
}

/// # Safety
/// No thread or kernel may use the device's memory or PyTorch's allocator.
pub unsafe fn move_back(device: Device) {
    IS_MOVING.store(true, SeqCst);
    let mut room = device.mapper.free_bytes().unwrap_or(0).saturating_sub(HEADROOM_BYTES);
    let mut fits = |size_bytes: u64| room.checked_sub(size_bytes).inspect(|left| room = *left).is_some();
    let (own, ordinal) = (account(), device.gpu.ordinal);
    let segments = own.segments.iter().filter(|(_, it)| it.ordinal == ordinal && it.is_on_host && fits(it.size_bytes));
    let segments: Vec<_> = segments.map(|(address, it)| (*address, it.size_bytes, it.handle)).collect();
    let pages = own.pages.iter().filter(|(_, it)| it.ordinal == ordinal && fits(it.size_bytes));
    let mut pages: Vec<_> =
        pages.filter_map(|(old, it)| Some((it.address?, *old, it.size_bytes, it.properties))).collect();
    drop(own);
    for (address, size_bytes, old) in segments {
        if let Some(new) = move_segment(device, address, size_bytes, old) {
            let mut own = account();
            own.segments.entry(address).and_modify(|segment| (segment.handle, segment.is_on_host) = (new, false));
            own.subtract(ordinal, size_bytes);
        }
    }
    pages.sort_by_key(|page| page.0);
    let memory =
        pages.iter().map_while(|(address, _, bytes, properties)| Some((*address, device.create(*bytes, properties)?)));
    let done = |address, size_bytes, _| {
        let (mut own, at) = (account(), pages.partition_point(|page| page.0 < address));
        own.pages.remove(&pages[at].1);
        own.subtract(ordinal, size_bytes);
    };
    // SAFETY: the caller vouches for it.
    unsafe { device.replace_pages(memory.collect(), done) };
    IS_MOVING.store(false, SeqCst);
}

/// Returns the new handle. A failure leaves the segment as it was.
fn move_segment(device: Device, address: u64, size_bytes: u64, old: Handle) -> Option<Handle> {
    let Device { mapper, gpu, .. } = device;
    let memory = device.create(size_bytes, &mapper.device_properties(gpu))?;
    let aside = device.map(&memory)?;
    let started = mapper.copy(aside.address, address, size_bytes);
    mapper.synchronize().and(started)?;
    drop(aside);
    mapper.unmap(address, size_bytes)?;
    if mapper.map(address, size_bytes, memory.handle(), gpu).is_none() {
        mapper.map(address, size_bytes, old, gpu);
        return None;
    }
    mapper.release(old);
    Some(memory.into_handle())
}
