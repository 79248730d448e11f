//! The GPU's driver, behind four traits: `Sampler` looks from outside, `Driver` and `Mapper` work inside a process that
//! uses the GPU, and `Checkpointer` parks one. No other crate names a vendor's calls, so another vendor is another folder.

mod allocations;
mod checkpointer;
mod driver;
mod mapper;
mod nvidia;
mod overflow;
mod refusal;
mod sampler;
mod stacks;
mod timeout_runner;

pub use allocations::{Allocation, Allocations, CallStack, Caller, CodePlace, ScriptFrame, StackHistory};
pub use checkpointer::{CheckpointState, Checkpointer, LOCK_MILLISECONDS};
pub use driver::{Driver, Gpu, Pointer, Pool};
pub use mapper::{GRANULE_BYTES, Handle, Mapper, Properties};
pub use nvidia::{
    calls::{
        INJECTION_VARIABLE, allocations_version, ask_to_be_injected, describe_call, has_shared_memory, locate,
        redirect_pytorch, set_refusal_handler, set_script_reader, stop_watching, watch_allocations, watch_failure,
        watched_allocations, withdraw_injection,
    },
    processes::{has_device_open, runs_under_wsl, uses_cuda},
    signs::{
        HostMemorySign, has_swapped_memory, ipc_senders, is_driver_file, is_drivers_thread, managed_bytes,
        parking_obstacle, uses_nccl,
    },
};
use nvidia::{checkpoint::CudaCheckpointer, cuda::CudaDriver, nvml::NvmlSampler};
pub use overflow::Overflow;
pub use refusal::{Attempt, CachingLibrary, Refusal, RefusalHandler};
pub use sampler::{Card, Sampler};
pub use stacks::KernelStacks;
use vramscope_protocol::problem::Problem;

/// The error says what is missing, and the fix.
pub fn open_sampler() -> Result<Box<dyn Sampler>, String> {
    Ok(Box::new(NvmlSampler::open()?))
}

/// Like `open_sampler`, but a device whose calls hang is left unknown until they return. It starts a thread.
pub fn open_sampler_with_timeouts() -> Result<Box<dyn Sampler>, String> {
    Ok(Box::new(NvmlSampler::open()?.with_call_timeouts()))
}

/// The driver, once this process has loaded and started it. It takes the dynamic loader's lock.
pub fn loaded_driver() -> Option<&'static dyn Driver> {
    Some(CudaDriver::get()?)
}

/// Like `loaded_driver`.
pub fn loaded_mapper() -> Option<&'static dyn Mapper> {
    Some(CudaDriver::get()?)
}

/// Sets the stack limit of the device that is bound. It waits for the kernels that are running.
pub fn set_stack_limit(limit_bytes: u64) -> bool {
    CudaDriver::get().is_some_and(|driver| nvidia::calls::as_probe(|| driver.set_stack_limit(limit_bytes)))
}

/// It starts the driver in this process, so only a short-lived one should call it.
pub fn open_checkpointer(pid: u32) -> Result<Box<dyn Checkpointer>, Problem> {
    Ok(Box::new(CudaCheckpointer::new(pid)?))
}
