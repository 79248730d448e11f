//! What the probe asks of the driver, from inside the process that uses it.

use crate::stacks::KernelStacks;

/// A device that the process uses.
#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub ordinal: u32,
    pub uuid: String,
    /// Whether its primary context exists. If not, a call into a library that uses CUDA's runtime would create it.
    pub has_context: bool,
}

/// What the driver knows of an address in device memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pointer {
    pub address: u64,
    pub size_bytes: u64,
    pub ordinal: u32,
    /// Never reused, unlike an address.
    pub buffer_id: u64,
    pub context: usize,
    pub pool: usize,
    pub mapping_address: u64,
    pub mapping_bytes: u64,
}

/// A pool's handle, got from the driver just now. The program may destroy a pool, so none is kept.
#[derive(Clone, Copy, PartialEq)]
pub struct Pool(pub usize);

/// None of these creates a context.
pub trait Driver: Sync {
    /// Every device that the process can see.
    fn gpus(&self) -> Vec<Gpu>;

    /// Runs `work` with the device's existing context current. Otherwise a library would take this thread's device to
    /// be 0, and make a context there.
    fn with_device(&self, gpu: &Gpu, work: &mut dyn FnMut(&Gpu));

    /// Like `with_device`, for a context that another thread is using now. It waits for none of that thread's locks. `work`
    /// gets CUDA's number for the device.
    fn with_context(&self, context: usize, work: &mut dyn FnMut(u32));

    /// Asks about any address at all. It needs no context.
    fn pointer(&self, address: u64) -> Option<Pointer>;

    /// The device's default pool and its current one.
    fn device_pools(&self, gpu: &Gpu) -> Vec<Pool>;

    /// (reserved, used) bytes. Call it inside `bound`.
    fn pool_bytes(&self, pool: Pool) -> Option<(u64, u64)>;
    /// The most that has been in use in it. Call it inside `bound`.
    fn pool_peak(&self, pool: Pool) -> Option<u64>;

    /// Call it inside `bound`.
    fn trim(&self, pool: Pool);

    /// Those of the context that is bound or, with none, those that a new one would have.
    fn kernel_stacks(&self, gpu: &Gpu) -> Option<KernelStacks>;

    /// What the driver keeps for the allocations of CUDA graphs.
    fn graph_bytes(&self, gpu: &Gpu) -> Option<u64>;

    /// Returns as much of that as no graph is using. A graph takes its memory again when it is next launched.
    fn trim_graphs(&self, gpu: &Gpu);

    /// Frees an allocation whose owner was seen to die, if the driver still lists the same buffer there.
    fn free_orphan(&self, address: u64, buffer_id: u64) -> bool;
}

impl dyn Driver + '_ {
    /// `with_device`, for work that has a result.
    pub fn bound<T>(&self, gpu: &Gpu, mut work: impl FnMut(&Gpu) -> T) -> T {
        let mut result = None;
        self.with_device(gpu, &mut |gpu| result = Some(work(gpu)));
        result.expect("with_device runs its work")
    }
}
