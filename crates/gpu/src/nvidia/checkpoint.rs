//! The driver's checkpoint calls. They come from a short-lived process of their own, which holds no GPU memory.

use std::ffi::{c_int, c_uint};

use libloading::Library;
use vramscope_protocol::problem::{Problem, Result};

use crate::checkpointer::{CheckpointState, Checkpointer, LOCK_MILLISECONDS};

/// Every call's arguments take 64 bytes, which are zero but for the lock's timeout.
#[derive(Default)]
#[repr(C, align(8))]
struct Arguments([u32; 16]);

pub struct CudaCheckpointer {
    library: Library,
    pid: c_int,
}

impl CudaCheckpointer {
    pub fn new(pid: u32) -> Result<Self> {
        let failed =
            |why: String| Problem::refused(format!("CUDA did not start here ({why}). Run `vramscope doctor`."));
        // SAFETY: it is the driver's library, and that is `cuInit`'s signature.
        unsafe {
            let library = Library::new("libcuda.so.1").map_err(|error| failed(error.to_string()))?;
            let init = library.get::<unsafe extern "C" fn(c_uint) -> c_uint>("cuInit");
            match init.map_err(|error| failed(error.to_string()))?(0) {
                0 => Ok(Self { library, pid: pid as c_int }),
                status => Err(failed(format!("error {status}"))),
            }
        }
    }

    fn call(&self, step: &str, mut arguments: Arguments) -> Result<Arguments> {
        type Call = unsafe extern "C" fn(c_int, *mut Arguments) -> c_uint;
        let name = format!("cuCheckpointProcess{step}");
        // SAFETY: each of these calls takes a PID, and a pointer to at most 64 bytes.
        match unsafe { self.library.get::<Call>(&*name).map(|call| call(self.pid, &mut arguments)) } {
            Ok(0) => Ok(arguments),
            Ok(status) => Err(Problem::refused(format!("The driver's {name} failed with error {status}."))),
            Err(_) => Err(Problem::refused(format!("The driver has no {name}. Upgrade the driver to 570 or newer."))),
        }
    }
}

impl Checkpointer for CudaCheckpointer {
    fn state(&self) -> Result<CheckpointState> {
        let number = self.call("GetState", Arguments::default())?.0[0] as usize;
        Ok(*[CheckpointState::Running, CheckpointState::Locked, CheckpointState::Checkpointed]
            .get(number)
            .unwrap_or(&CheckpointState::Failed))
    }

    fn lock(&self) -> Result<()> {
        let mut arguments = Arguments::default();
        arguments.0[0] = LOCK_MILLISECONDS;
        self.call("Lock", arguments).map(drop)
    }

    fn checkpoint(&self) -> Result<()> {
        self.call("Checkpoint", Arguments::default()).map(drop)
    }

    fn restore(&self) -> Result<()> {
        self.call("Restore", Arguments::default()).map(drop)
    }

    fn unlock(&self) -> Result<()> {
        self.call("Unlock", Arguments::default()).map(drop)
    }
}
