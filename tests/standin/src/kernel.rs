//! The calls that the real driver makes to its kernel module, in that module's layouts.
//!
//! They go through an import of `ioctl`, which is pointed at a function that stands for the module.
//! With the shape `strange-calls`, sizes are somewhere else, as in a driver from the future.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_ulong, c_void},
    ptr::null_mut,
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
};

use crate::{has_shape, nvml};

const CLIENT: u32 = 0xc1d0_0001;
const FIRST_DEVICE: u32 = 2;
const TRIAL_HANDLE: u32 = 0x5c00_0001;
const NO_MEMORY: u32 = 0x51;
const VIDEO_MEMORY: u32 = 0x40;
const PROGRAMS_HOST_MEMORY: u32 = 0x71;

static IOCTL: AtomicPtr<c_void> = AtomicPtr::new(libc::ioctl as *mut c_void);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn install_module() {
        IOCTL.store(jump_to(module as *const () as u64), SeqCst);
    }
    install_module
};

/// A real import leads out of the library, so this one goes through a page of its own.
fn jump_to(function: u64) -> *mut c_void {
    let jump: &[u8] = match cfg!(target_arch = "x86_64") {
        true => &[0xff, 0x25, 0, 0, 0, 0],
        false => &[0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6],
    };
    let code = [jump, &function.to_ne_bytes()].concat();
    // SAFETY: the page is new, and has room for the code.
    unsafe {
        let page = libc::mmap(null_mut(), code.len(), libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        page.copy_from(code.as_ptr().cast(), code.len());
        libc::mprotect(page, code.len(), libc::PROT_READ | libc::PROT_EXEC);
        page
    }
}

/// Only `admit`'s call can fail. It has the device's number where the others have no descriptor.
extern "C" fn module(descriptor: c_int, _: c_ulong, words: *mut [u32; 12]) -> c_int {
    if let Ok(device) = usize::try_from(descriptor) {
        // SAFETY: `admit` gives twelve words, which have the address of its parameters.
        unsafe {
            let parameters = (u64::from((*words)[5]) << 32 | u64::from((*words)[4])) as *const [u64; 16];
            (*words)[10] = if (*parameters)[8] > nvml::free_bytes(device + 1) { NO_MEMORY } else { 0 };
        }
    }
    0
}

/// Whether the device has room. Where it has none, the module is asked twice, as the real driver asks several times.
pub fn admit(device: usize, bytes: u64) -> bool {
    let ask = |_| {
        let mut parameters = [0; 16];
        parameters[8] = bytes;
        let ([low, high], parent) = (halves(parameters.as_ptr() as u64), FIRST_DEVICE + device as u32);
        let mut words = [CLIENT, parent, TRIAL_HANDLE, VIDEO_MEMORY, low, high, 0, 0, 0, 0, 0, 0];
        call_module(device as c_int, request_for(0x2b, &words), &mut words);
        resource_manager(0x29, &mut [CLIENT, parent, TRIAL_HANDLE, 0]);
        words[10] == 0
    };
    bytes <= nvml::free_bytes(device + 1) || (0..2).any(ask)
}

fn call_module(descriptor: c_int, request: c_ulong, words: &mut [u32]) {
    // SAFETY: it leads to `module`, or to a function that passes the arguments on to that.
    unsafe {
        let call: unsafe extern "C" fn(c_int, c_ulong, *mut u32) -> c_int = std::mem::transmute(IOCTL.load(SeqCst));
        call(descriptor, request, words.as_mut_ptr());
    }
}

fn ioctl(request: c_ulong, words: &mut [u32]) {
    call_module(-1, request, words);
}

fn request_for(number: c_ulong, words: &[u32]) -> c_ulong {
    3 << 30 | (size_of_val(words) as c_ulong) << 16 | c_ulong::from(b'F') << 8 | number
}

fn resource_manager(number: c_ulong, words: &mut [u32]) {
    ioctl(request_for(number, words), words);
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
