//! PyTorch's counters, read where they lie in memory, so that the program gives up neither the GIL nor a lock.
//!
//! No layout is taken on trust: the place is the one that holds exactly what PyTorch has just reported or, where PyTorch
//! must not be asked, the one whose figures add up as only these do. The kernel does the reading, so a wrong address is
//! an error and not a crash. Where anything fails, the adapter is asked instead.

use libloading::os::unix::Library;
use vramscope_protocol::{MIB, pytorch::BLOCK_ROUNDING};

use crate::{
    own_memory::{WORD, read_scattered, read_words, words_from},
    program::{CountersAddress, LibraryUsage},
};

/// How far the search goes into the allocator, and into one device's, which starts with them.
const ALLOCATOR_PAGES: u64 = 16;
const DEVICE_PAGES: u64 = 2;
const MAX_DEVICES: u64 = 128;
/// A reading in the middle of an allocation does not add up, and is repeated so many times.
const MAX_READS: usize = 20;
/// The first six statistics, and the last two. From PyTorch 2.13 on there is a hash map between them.
const HEAD_WORDS: usize = 72;
const TAIL_WORDS: usize = 24;
const MAX_GAP_WORDS: usize = 11;

/// The start of `DeviceStats`: eight statistics, each for all pools, the small one and the large one, and each of those
/// as its present amount, its peak, all that was added and all that was taken away.
pub type Counters = [[[u64; 4]; 3]; 8];

fn pointer_at(address: u64) -> Option<u64> {
    read_words(address).map(|[word]| word)
}

/// Whether each statistic agrees with itself, and the eight with each other, as those of an allocator with memory do.
fn adds_up(counters: &Counters) -> bool {
    let is_sound = |[now, peak, added, removed]: &[u64; 4]| added.checked_sub(*removed) == Some(*now) && now <= peak;
    let has_parts = |[all, small, large]: &[[u64; 4]; 3]| small[2].checked_add(large[2]) == Some(all[2]);
    let [blocks, _, active_blocks, _, in_use, reserved, active, _] = counters.map(|[all, ..]| all[0]);
    let are_sizes = [in_use, active, reserved].iter().all(|bytes| bytes % BLOCK_ROUNDING == 0) && reserved >= MIB;
    counters.iter().all(|statistic| statistic.iter().all(is_sound) && has_parts(statistic))
        && are_sizes
        && [blocks, active_blocks, active / BLOCK_ROUNDING].is_sorted()
        && [blocks.saturating_mul(BLOCK_ROUNDING), in_use, active, reserved].is_sorted()
}

fn from_words(head: &[u64], tail: &[u64]) -> Counters {
    let mut counters = Counters::default();
    let (first, rest) = counters.as_flattened_mut().as_flattened_mut().split_at_mut(HEAD_WORDS);
    first.copy_from_slice(head);
    rest.copy_from_slice(tail);
    counters
}

/// The address at which that device's counters now have these values or, with none given, add up. It takes the dynamic
/// loader's lock.
pub fn find_counters(ordinal: u32, values: Option<&Counters>) -> Option<CountersAddress> {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, and only the symbol's address is taken.
    let allocator = unsafe {
        let library = Library::open(Some("libc10_cuda.so"), libc::RTLD_NOLOAD | libc::RTLD_LAZY).ok()?;
        library.get::<*const ()>("_ZN3c104cuda20CUDACachingAllocator9allocatorE").ok()?.into_raw()
    };
    find_in(pointer_at(allocator as u64)?, ordinal, values)
}

/// The allocator has a vector of pointers, one for each device. A vector is its start, then its end.
fn find_in(allocator: u64, ordinal: u32, values: Option<&Counters>) -> Option<CountersAddress> {
    let offset = u64::from(ordinal) * WORD;
    // Zeros would be found anywhere.
    let is_theirs = |found: Counters| {
        values.map_or_else(|| adds_up(&found), |values| found == *values && found != Counters::default())
    };
    let words = words_from(allocator, ALLOCATOR_PAGES);
    let vectors =
        words.windows(2).filter(|ends| (offset + 1..=MAX_DEVICES * WORD).contains(&ends[1].saturating_sub(ends[0])));
    vectors.filter_map(|ends| pointer_at(ends[0] + offset)).find_map(|device| {
        let words = words_from(device, DEVICE_PAGES);
        let heads = words.windows(HEAD_WORDS).enumerate();
        let heads = heads.filter(|(_, head)| {
            values.map_or(head[2] > 0 && head[2] == head[6].wrapping_add(head[10]), |v| head[..4] == v[0][0])
        });
        let mut places = heads.flat_map(|(at, head)| {
            let tails = words.windows(TAIL_WORDS).enumerate().skip(at + HEAD_WORDS).take(MAX_GAP_WORDS + 1);
            tails.filter(move |(_, tail)| is_theirs(from_words(head, tail))).map(move |(tail_at, _)| (at, tail_at))
        });
        places.next().map(|(head, tail)| (device + head as u64 * WORD, device + tail as u64 * WORD))
    })
}

/// Where allocations never pause, the last try stands, and one of them may be counted in part.
pub fn read_counters((head, tail): CountersAddress) -> Option<Counters> {
    let places = [(head, HEAD_WORDS * WORD as usize), (tail, TAIL_WORDS * WORD as usize)];
    let mut counters = Counters::default();
    for _ in 0..MAX_READS {
        read_scattered(places, counters.as_flattened_mut().as_flattened_mut())?;
        if adds_up(&counters) {
            break;
        }
    }
    Some(counters)
}

/// `last`, as it is now.
pub fn refreshed(last: &LibraryUsage) -> Option<LibraryUsage> {
    let counters = read_counters(last.counters_address?)?;
    let [[_, _, allocations, frees], _, _, _, [in_use_bytes, peak, taken, _], reserved, _, split] =
        counters.map(|[all, ..]| all);
    Some(LibraryUsage {
        reserved_bytes: reserved[0],
        in_use_bytes,
        stranded_bytes: split[0],
        activity: allocations.wrapping_add(frees),
        peak_bytes: Some(peak),
        taken_bytes: Some(taken),
        ..last.clone()
    })
}

#[cfg(test)]
mod tests {
    use std::{array::from_fn, hint::black_box, ptr::from_ref};

    use super::*;
    use crate::own_memory::PAGE_WORDS;

    #[repr(C)]
    struct Device {
        lock: [u64; 5],
        counters: Counters,
    }

    fn address<T>(value: &T) -> u64 {
        black_box(from_ref(value)).expose_provenance() as u64
    }

    fn whole<T>(counters: &T) -> CountersAddress {
        (address(counters), address(counters) + HEAD_WORDS as u64 * WORD)
    }

    /// Each word is its own place, as decimal digits.
    fn numbered() -> Counters {
        from_fn(|statistic| from_fn(|pool| from_fn(|part| (100 * statistic + 10 * pool + part) as u64)))
    }

    #[test]
    fn each_device_is_found_by_its_own_values_past_pointers_that_lead_nowhere() {
        let devices = [numbered(), numbered(), Counters::default()].map(|counters| Device { lock: [0; 5], counters });
        let devices = devices.map(|device| Box::new((device, [1_u64; 2 * PAGE_WORDS])));
        let pointers = devices.each_ref().map(|device| address(&device.0));
        let strays = [u64::MAX - 7; 3];
        let mut allocator = vec![0; 3000];
        allocator.extend([8, 32, u64::MAX - 24, u64::MAX, address(&strays), address(&strays) + 24]);
        allocator.extend([address(&pointers), address(&pointers) + 24]);
        let find = |ordinal, values| find_in(address(&allocator[0]), ordinal, Some(&values));

        assert_eq!(find(0, numbered()), Some(whole(&devices[0].0.counters)));
        assert_eq!(find(1, numbered()), Some(whole(&devices[1].0.counters)));
        assert_eq!(find(2, Counters::default()), None);
        let mut stale = numbered();
        stale[7][2][3] += 1;
        assert_eq!(find(0, stale), None);
    }

    #[test]
    fn with_no_values_to_look_for_the_place_is_the_one_that_adds_up() {
        let statistic =
            |small: u64, large: u64| [small + large, small, large].map(|now| [now, 2 * now, 3 * now, 2 * now]);
        let (in_use, reserved) = (statistic(512, 12 * MIB), statistic(2 * MIB, 20 * MIB));
        let counts = statistic(1, 1);
        let counters = [counts, counts, counts, counts, in_use, reserved, in_use, statistic(2 * MIB - 512, 8 * MIB)];
        // The statistic after them is sound too, so a window that starts one later must not pass.
        let mut device = vec![0; 17];
        device.extend(counters.iter().chain([&in_use]).flatten().flatten().chain(&[0; 2 * PAGE_WORDS]));
        let pointers = [address(&device[0])];
        let allocator = [vec![address(&pointers), address(&pointers) + WORD], vec![0; PAGE_WORDS]].concat();
        assert_eq!(find_in(address(&allocator[0]), 0, None), Some(whole(&device[17])));
        assert!(
            (0..200)
                .filter(|at| *at != 17)
                .all(|at| !adds_up(&from_words(&device[at..][..72], &device[at + 72..][..24])))
        );

        device.copy_within(89..125, 94);
        device[89..94].copy_from_slice(&[address(&pointers), 7, 61, 2, 0]);
        for values in [None, Some(&counters)] {
            let found = find_in(address(&allocator[0]), 0, values);
            assert_eq!(found, Some((address(&device[17]), address(&device[94]))), "past a hash map");
            assert_eq!(found.and_then(read_counters), Some(counters));
        }
    }

    #[test]
    fn the_figures_come_from_their_places_and_a_wrong_address_gives_none() {
        let counters = numbered();
        let last = LibraryUsage {
            library: "pytorch".into(),
            counters_address: Some(whole(&counters)),
            ..LibraryUsage::default()
        };
        let now = LibraryUsage {
            reserved_bytes: 500,
            in_use_bytes: 400,
            stranded_bytes: 700,
            activity: 2 + 3,
            peak_bytes: Some(401),
            taken_bytes: Some(402),
            ..last.clone()
        };
        assert_eq!(refreshed(&last), Some(now));
        assert_eq!(refreshed(&LibraryUsage { counters_address: Some((8, 8)), ..last }), None);
    }
}
