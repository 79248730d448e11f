//! Physical memory and addresses as separate things, so that host RAM can stand behind an address that a GPU uses.

use crate::driver::Gpu;

/// A piece of physical memory. It lives until it is both released and unmapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

/// Where physical memory is, and how it can be shared, in the driver's own layout.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Properties {
    pub(crate) kind: u32,
    pub(crate) export_types: u32,
    pub(crate) location: [u32; 2],
    pub(crate) rest: [u64; 2],
}

/// Every size and address is a multiple of this.
pub const GRANULE_BYTES: u64 = 2 << 20;

/// Call its methods with a device bound.
pub trait Mapper: Sync {
    /// Why this driver or device cannot use host RAM so, as far as that is known without trying.
    fn host_obstacle(&self, gpu: &Gpu) -> Option<&'static str>;
    /// For the host RAM that is nearest to the device.
    fn host_properties(&self, gpu: &Gpu) -> Properties;
    fn device_properties(&self, gpu: &Gpu) -> Properties;
    /// CUDA's number for the device whose context the thread has.
    fn current_device(&self) -> Option<u32>;
    fn is_host(&self, properties: &Properties) -> bool;

    fn create(&self, size_bytes: u64, properties: &Properties) -> Option<Handle>;
    fn release(&self, handle: Handle);
    /// What is mapped at the address.
    fn mapped_at(&self, address: u64) -> Option<(Handle, Properties)>;
    /// The start of the reservation that has the address.
    fn reservation_of(&self, address: u64) -> Option<u64>;

    fn reserve(&self, size_bytes: u64) -> Option<u64>;
    fn unreserve(&self, address: u64, size_bytes: u64);
    /// Maps it for `gpu` and, where they can reach it, for the process's other GPUs. A failure maps nothing.
    fn map(&self, address: u64, size_bytes: u64, handle: Handle, gpu: &Gpu) -> Option<()>;
    /// It does not wait for work that uses the memory.
    fn unmap(&self, address: u64, size_bytes: u64) -> Option<()>;

    /// It may return before the copy is done.
    fn copy(&self, to: u64, from: u64, size_bytes: u64) -> Option<()>;
    /// Waits for all of the device's work. That would abort the capture of a graph.
    fn synchronize(&self) -> Option<()>;
    /// Whether the device can write to the mapped memory, and read it back.
    fn can_use(&self, address: u64) -> bool;
    fn is_capturing(&self, stream: u64) -> bool;
    fn free_bytes(&self) -> Option<u64>;
}
