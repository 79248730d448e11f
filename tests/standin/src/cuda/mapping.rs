//! Virtual memory management. Device memory counts in NVML's figure while it is mapped.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use super::{
    contents::{self, Owner},
    driver, reserve,
};
use crate::put;

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const ON_DEVICE: u32 = 1;
const FIRST_HANDLE: u64 = 0x7000_0000;

type Properties = [u32; 8];

struct Physical {
    properties: Properties,
    bytes: u64,
    retains: u32,
    mappings: u32,
}

impl Physical {
    fn is_on_device(&self) -> bool {
        self.properties[2] == ON_DEVICE
    }
}

struct State {
    /// By handle. As in the real driver, a released handle's value is soon given out again.
    physical: BTreeMap<u64, Physical>,
    /// By address: the size of each reservation, and the handle of each mapping.
    reservations: BTreeMap<u64, u64>,
    mappings: BTreeMap<u64, u64>,
    calls: u64,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        physical: BTreeMap::new(),
        reservations: BTreeMap::new(),
        mappings: BTreeMap::new(),
        calls: 0,
    });
    STATE.lock().unwrap()
}

impl State {
    fn mapping(&self, at: u64) -> Option<(u64, u64, &Physical)> {
        let (address, handle) = self.mappings.range(..=at).next_back()?;
        Some((*address, *handle, &self.physical[handle])).filter(|(address, _, one)| at < address + one.bytes)
    }

    fn tidy(&mut self, handle: u64) -> u32 {
        if self.physical[&handle].retains + self.physical[&handle].mappings == 0 {
            self.physical.remove(&handle);
            contents::erase((true, handle), 0, u64::MAX);
        }
        0
    }

    /// Whether this is the call that `standin_fail_in` has chosen.
    fn fails(&mut self) -> bool {
        let is_chosen = self.calls == 1;
        self.calls = self.calls.saturating_sub(1);
        is_chosen
    }
}

/// Makes the nth call from now that creates, reserves, maps or opens memory fail. Returns what was left of the last count.
#[unsafe(no_mangle)]
extern "C" fn standin_fail_in(calls: u64) -> u64 {
    std::mem::replace(&mut state().calls, calls)
}

#[unsafe(no_mangle)]
extern "C" fn standin_host_bytes() -> u64 {
    state().physical.values().filter(|one| !one.is_on_device()).map(|one| one.bytes).sum()
}

pub fn resolve(at: u64) -> Option<(Owner, u64, u64)> {
    state().mapping(at).map(|(address, handle, one)| ((true, handle), at - address, address + one.bytes - at))
}

/// The value of a pointer's attribute, if the address is mapped.
pub fn attribute(at: u64, name: u32) -> Option<u64> {
    let state = state();
    let ((address, _, one), (start, bytes)) = (state.mapping(at)?, state.reservations.range(..=at).next_back()?);
    Some(match name {
        2 => 1 + u64::from(one.is_on_device()),
        11 => *start,
        12 => *bytes,
        18 => one.bytes,
        19 => address,
        _ => 0,
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(address: &mut u64, bytes: u64) -> u32 {
    let mut state = state();
    if state.fails() {
        return OUT_OF_MEMORY;
    }
    *address = reserve(bytes);
    state.reservations.insert(*address, bytes);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64) -> u32 {
    state().reservations.remove(&address).map_or(INVALID_VALUE, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: &mut u64, bytes: u64, properties: &Properties) -> u32 {
    let one = Physical { properties: *properties, bytes, retains: 1, mappings: 0 };
    let unmapped: u64 =
        state().physical.values().filter(|it| it.is_on_device() && it.mappings == 0).map(|it| it.bytes).sum();
    let has_room = !one.is_on_device() || driver().admits(0, unmapped + bytes);
    let mut state = state();
    if state.fails() || !has_room {
        return OUT_OF_MEMORY;
    }
    *handle = (FIRST_HANDLE..).find(|value| !state.physical.contains_key(value)).unwrap();
    state.physical.insert(*handle, one);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: u64) -> u32 {
    let mut state = state();
    let Some(one) = state.physical.get_mut(&handle).filter(|one| one.retains > 0) else { return INVALID_VALUE };
    one.retains -= 1;
    state.tidy(handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: &mut u64, at: u64) -> u32 {
    let mut state = state();
    let Some((_, found, _)) = state.mapping(at) else { return INVALID_VALUE };
    state.physical.get_mut(&found).unwrap().retains += 1;
    put(handle, found)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationPropertiesFromHandle(properties: &mut Properties, handle: u64) -> u32 {
    state().physical.get(&handle).map_or(INVALID_VALUE, |one| put(properties, one.properties))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, bytes: u64, _: u64, handle: u64) -> u32 {
    let mut state = state();
    if state.fails() || state.mapping(address).is_some() {
        return INVALID_VALUE;
    }
    let Some(one) = state.physical.get_mut(&handle).filter(|one| one.bytes == bytes) else { return INVALID_VALUE };
    one.mappings += 1;
    let is_on_device = one.is_on_device();
    state.mappings.insert(address, handle);
    drop(state);
    if is_on_device { driver().add(address, bytes, 0, 0) } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess() -> u32 {
    if state().fails() { INVALID_VALUE } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, bytes: u64) -> u32 {
    let mut state = state();
    let inside: Vec<_> = state.mappings.range(address..address + bytes).map(|(at, handle)| (*at, *handle)).collect();
    for (at, handle) in &inside {
        state.mappings.remove(at);
        state.physical.get_mut(handle).unwrap().mappings -= 1;
        state.tidy(*handle);
    }
    drop(state);
    let mut driver = driver();
    driver.allocations.retain(|at, _| !(address..address + bytes).contains(at));
    driver.publish() + u32::from(inside.is_empty())
}
