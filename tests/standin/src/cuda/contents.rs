//! The values in the stand-in's memory, of which only the bytes that are not zero are stored.

use std::{collections::BTreeMap, sync::Mutex};

use super::{driver, mapping};

/// A piece of physical memory: an allocation by its id, or what a handle stands for.
pub type Owner = (bool, u64);

static BYTES: Mutex<BTreeMap<(Owner, u64), u8>> = Mutex::new(BTreeMap::new());

/// The memory behind an address, the offset in it, and how many bytes follow. `None` for the program's own RAM.
fn resolve(at: u64) -> Option<(Owner, u64, u64)> {
    mapping::resolve(at).or_else(|| {
        let driver = driver();
        let (address, one) =
            driver.allocations.range(..=at).next_back().filter(|(address, one)| at < *address + one.bytes)?;
        Some(((false, one.id), at - address, address + one.bytes - at))
    })
}

pub fn erase(owner: Owner, start: u64, end: u64) {
    let mut all = BYTES.lock().unwrap();
    let keys: Vec<_> = all.range((owner, start)..(owner, end)).map(|(key, _)| *key).collect();
    keys.iter().for_each(|key| _ = all.remove(key));
}

/// An address that is neither mapped nor the program's own crashes the process, as a kernel's fault would.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: u64) -> u32 {
    let mut done = 0;
    while done < bytes {
        let (target, source) = (resolve(to + done), resolve(from + done));
        let length = [target, source].into_iter().flatten().fold(bytes - done, |least, side| least.min(side.2));
        let values: Vec<(u64, u8)> = match source {
            Some((owner, start, _)) => {
                let all = BYTES.lock().unwrap();
                all.range((owner, start)..(owner, start + length))
                    .map(|((_, at), value)| (at - start, *value))
                    .collect()
            }
            None => {
                // SAFETY: the caller gave so many bytes.
                let own = unsafe { std::slice::from_raw_parts((from + done) as *const u8, length as usize) };
                (0..).zip(own.iter().copied()).filter(|(_, value)| *value != 0).collect()
            }
        };
        if let Some((owner, start, _)) = target {
            erase(owner, start, start + length);
            BYTES.lock().unwrap().extend(values.into_iter().map(|(at, value)| ((owner, start + at), value)));
        } else {
            // SAFETY: the caller has room for so many bytes.
            let own = unsafe { std::slice::from_raw_parts_mut((to + done) as *mut u8, length as usize) };
            own.fill(0);
            values.into_iter().for_each(|(at, value)| own[at as usize] = value);
        }
        done += length;
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(to: u64, from: u64, bytes: u64) -> u32 {
    cuMemcpyDtoD_v2(to, from, bytes)
}

/// With the shape `no-host-access`, writes are lost.
#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32_v2(address: u64, value: u32, count: u64) -> u32 {
    let words = vec![if crate::has_shape("no-host-access") { 0 } else { value }; count as usize];
    cuMemcpyDtoD_v2(address, words.as_ptr() as u64, 4 * count)
}
