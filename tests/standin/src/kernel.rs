//! The calls that the real driver makes to its kernel module, in that module's layouts.
//!
//! They go through an import of `ioctl`, which is pointed at a function that always succeeds, as there is no module.
//! With the shape `strange-calls`, sizes are somewhere else, as in a driver from the future.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_ulong, c_void},
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
};

use crate::has_shape;

const CLIENT: u32 = 0xc1d0_0001;
const FIRST_DEVICE: u32 = 2;
const VIDEO_MEMORY: u32 = 0x40;
const PROGRAMS_HOST_MEMORY: u32 = 0x71;

static IOCTL: AtomicPtr<c_void> = AtomicPtr::new(libc::ioctl as *mut c_void);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn succeed_always() {
        IOCTL.store(libc::sched_yield as *mut c_void, SeqCst);
    }
    succeed_always
};

fn ioctl(request: c_ulong, words: &mut [u32]) {
    // SAFETY: it is `sched_yield`, which ignores its arguments, or a function that passes them on to that.
    unsafe {
        let call: unsafe extern "C" fn(c_int, c_ulong, *mut u32) -> c_int = std::mem::transmute(IOCTL.load(SeqCst));
        call(-1, request, words.as_mut_ptr());
    }
}

fn resource_manager(number: c_ulong, words: &mut [u32]) {
    ioctl(3 << 30 | (size_of_val(words) as c_ulong) << 16 | c_ulong::from(b'F') << 8 | number, words);
}

fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// A piece of a device's memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Piece {
    pub device: usize,
    pub address: u64,
    pub bytes: u64,
}

/// The pieces that the module has been asked for, with their handles.
pub struct Kernel {
    handles: BTreeMap<Piece, u32>,
    last_handle: u32,
}

impl Kernel {
    pub const NEW: Self = Self { handles: BTreeMap::new(), last_handle: 0x5c00_0100 };

    /// Frees and allocates until it has just these.
    pub fn keep(&mut self, pieces: &[Piece]) {
        let wanted: std::collections::BTreeSet<_> = pieces.iter().collect();
        self.handles.retain(|piece, handle| {
            wanted.contains(piece) || {
                resource_manager(0x29, &mut [CLIENT, FIRST_DEVICE + piece.device as u32, *handle, 0]);
                false
            }
        });
        for piece in pieces {
            if !self.handles.contains_key(piece) {
                self.allocate(*piece);
            }
        }
    }

    fn allocate(&mut self, piece: Piece) {
        self.last_handle += 1;
        self.handles.insert(piece, self.last_handle);
        let mut parameters = [4096_u64; 16];
        parameters[if has_shape("strange-calls") { 9 } else { 8 }] = piece.bytes;
        let ([low, high], device) = (halves(parameters.as_ptr() as u64), FIRST_DEVICE + piece.device as u32);
        resource_manager(0x2b, &mut [CLIENT, device, self.last_handle, VIDEO_MEMORY, low, high, 0, 0, 0, 0, 0, 0]);
        let uuid = [u32::from_ne_bytes([0xa0 + piece.device as u8; 4]); 4];
        ioctl(33, &mut [&halves(piece.address)[..], &halves(piece.bytes), &[0; 2], &uuid, &[0; 14]].concat());
    }

    /// Returns its handle.
    pub fn pin(&mut self, bytes: u64) -> u32 {
        self.last_handle += 1;
        let [low, high] = halves(bytes - 1);
        resource_manager(
            0x27,
            &mut [CLIENT, FIRST_DEVICE, self.last_handle, PROGRAMS_HOST_MEMORY, 0, 0, 0, 0, low, high, 0, 0, 0, 0],
        );
        self.last_handle
    }

    pub fn unpin(&self, handle: u32) {
        resource_manager(0x29, &mut [CLIENT, FIRST_DEVICE, handle, 0]);
    }
}
