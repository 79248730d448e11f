//! Reads the `ioctl` calls that concern memory. The layouts are those of NVIDIA's open kernel modules, 535 to 595.
//!
//! A request's number includes the size of its argument, so a call of any other size is passed over unread.

use std::ffi::{c_ulong, c_void};

use vramscope_protocol::MIB;

/// The resource manager's calls have this type. The unified memory driver's have none.
const RESOURCE_MANAGER: c_ulong = b'F' as c_ulong;
const ALLOCATE_MEMORY: c_ulong = 0x27;
const FREE: c_ulong = 0x29;
const ALLOCATE: c_ulong = 0x2b;
const SHARE: c_ulong = 0x35;
const HEAP_CONTROL: c_ulong = 0x4a;
const MAP_EXTERNAL_ALLOCATION: c_ulong = 33;

/// A UUID and five words.
const GPU_ENTRY_BYTES: usize = 36;

const SYSTEM_MEMORY: u32 = 0x3e;
const VIDEO_MEMORY: u32 = 0x40;
const PROGRAMS_HOST_MEMORY: u32 = 0x71;
/// The heap's functions, and its flag for addresses that have no memory behind them.
const HEAP_ALLOCATE: u32 = 2;
const HEAP_FREE: u32 = 3;
const ONLY_ADDRESSES: u32 = 0x80000;

/// The status of a call for which there is too little memory.
const NO_MEMORY: u32 = 0x51;

/// A context makes dozens of host allocations of a page or so, which are not worth a backtrace each.
const MIN_HOST_BYTES: u64 = MIB;

/// An object of the resource manager: its client, and its handle.
pub type Key = (u32, u32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub key: Key,
    /// The handle of its device.
    pub parent: u32,
    pub size_bytes: u64,
    pub is_on_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Allocate(Memory),
    /// Of video memory only.
    Refuse(Memory),
    /// With peer access it is mapped on several GPUs, and nothing says which of them has it.
    Map {
        address: u64,
        size_bytes: u64,
        uuid: Option<[u8; 16]>,
    },
    Share(Key),
    Free(Key),
}

/// # Safety
/// The kernel must just have accepted `argument` for `request`.
pub unsafe fn decode(request: c_ulong, argument: *const c_void) -> Option<Call> {
    let base = Some(argument.cast::<u8>()).filter(|base| !base.is_null())?;
    // SAFETY: each offset below lies within the size that its arm matches.
    let word = |offset| unsafe { base.add(offset).cast::<u32>().read_unaligned() };
    // SAFETY: the same.
    let long = |offset| unsafe { base.add(offset).cast::<u64>().read_unaligned() };
    if request == MAP_EXTERNAL_ALLOCATION {
        // SAFETY: the argument has kilobytes, and starts with an address, a length, an offset and the list of GPUs.
        let [first, second] = [0, 1].map(|at| unsafe { base.add(24 + at * GPU_ENTRY_BYTES).cast::<[u8; 16]>().read() });
        return Some(Call::Map { address: long(0), size_bytes: long(8), uuid: (second == [0; 16]).then_some(first) });
    }
    if request >> 8 & 0xff != RESOURCE_MANAGER {
        return None;
    }
    let memory = |status, handle, size_bytes, is_on_host: bool| {
        let memory = Memory { key: (word(0), handle), parent: word(4), size_bytes, is_on_host };
        match status {
            0 => Some(Call::Allocate(memory)),
            NO_MEMORY if !is_on_host => Some(Call::Refuse(memory)),
            _ => None,
        }
    };
    let call = match (request & 0xff, request >> 16 & 0x3fff) {
        (ALLOCATE, size @ (32 | 48)) => {
            let status = Some(word(if size == 32 { 28 } else { 40 })).filter(|it| [0, NO_MEMORY].contains(it))?;
            let class = Some(word(12)).filter(|class| [VIDEO_MEMORY, SYSTEM_MEMORY].contains(class))?;
            let parameters = Some(long(16) as *const u8).filter(|parameters| !parameters.is_null())?;
            // SAFETY: the kernel has just read these parameters, which have over 100 bytes for both classes.
            let size_bytes = unsafe { parameters.add(64).cast::<u64>().read_unaligned() };
            memory(status, word(8), size_bytes, class == SYSTEM_MEMORY)?
        }
        (ALLOCATE_MEMORY, 56) if word(12) == PROGRAMS_HOST_MEMORY => {
            return memory(word(40), word(8), long(32).saturating_add(1), true);
        }
        (HEAP_CONTROL, 184) => match word(8) {
            // Two bits of its attributes say where it is, and are clear for video memory.
            HEAP_ALLOCATE if word(52) & ONLY_ADDRESSES == 0 => {
                memory(word(20), word(44), long(88), word(56) >> 25 & 3 != 0)?
            }
            HEAP_FREE if word(20) == 0 => Call::Free((word(0), word(44))),
            _ => return None,
        },
        (FREE, 16) if word(12) == 0 => Call::Free((word(0), word(8))),
        (SHARE, 24) if word(20) == 0 => Call::Share((word(0), word(4))),
        _ => return None,
    };
    match call {
        Call::Allocate(Memory { is_on_host: true, size_bytes: ..MIN_HOST_BYTES, .. }) => None,
        call => Some(call),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(number: c_ulong, words: &[u32]) -> Option<Call> {
        let request = 3 << 30 | (size_of_val(words) as c_ulong) << 16 | RESOURCE_MANAGER << 8 | number;
        // SAFETY: the request has the argument's size.
        unsafe { decode(request, words.as_ptr().cast()) }
    }

    #[test]
    fn each_form_of_allocation_is_read_with_its_outcome() {
        let mut parameters = [0_u64; 16];
        parameters[8] = 6 * MIB;
        let (low, high) = (parameters.as_ptr() as u32, (parameters.as_ptr() as u64 >> 32) as u32);
        let memory = Memory { key: (1, 3), parent: 2, size_bytes: 6 * MIB, is_on_host: false };
        for (status, expected) in [(0, Some(Call::Allocate(memory))), (0x51, Some(Call::Refuse(memory))), (0x1f, None)]
        {
            let mut heap = [0; 46];
            for (at, value) in [(0, 1), (1, 2), (2, HEAP_ALLOCATE), (5, status), (11, 3), (22, 6 << 20)] {
                heap[at] = value;
            }
            assert_eq!(decoded(ALLOCATE, &[1, 2, 3, VIDEO_MEMORY, low, high, 0, status]), expected);
            assert_eq!(decoded(ALLOCATE, &[1, 2, 3, VIDEO_MEMORY, low, high, 0, 0, 0, 0, status, 0]), expected);
            assert_eq!(decoded(HEAP_CONTROL, &heap), expected);
        }
    }

    #[test]
    fn a_mapping_names_its_gpu_only_if_it_has_no_other() {
        let uuid = |gpus: usize| {
            let mut words = [0_u32; 64];
            (0..gpus).for_each(|at| words[6 + 9 * at] = 7);
            // SAFETY: the argument has as much as is read.
            let call = unsafe { decode(MAP_EXTERNAL_ALLOCATION, words.as_ptr().cast()) };
            matches!(call, Some(Call::Map { uuid: Some(_), .. }))
        };
        assert_eq!([uuid(1), uuid(2)], [true, false]);
    }

    #[test]
    fn a_call_of_an_unknown_size_is_not_read() {
        assert_eq!(decoded(ALLOCATE, &[1, 2, 3, VIDEO_MEMORY, 8, 0, 0, 0, 0, 0]), None);
    }
}
