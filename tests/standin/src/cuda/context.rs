//! What a context takes besides allocations: kernel stacks, code and the memory of graphs, at an H100's sizes.
//!
//! No kernel runs, so a function's handle is the stack that it needs, and a graph's is what it allocates.

use super::{current_ordinal, driver};
use crate::{MIB, put};

const BARE_BYTES: u64 = 104 * MIB;
const PAGE: u64 = 2 * MIB;
const PROCESSORS: u32 = 132;
const THREADS_EACH: u32 = 2048;
/// The driver's own part of each thread's stack.
const OVERHEAD: u64 = 576;

#[derive(Clone, Copy)]
pub struct Context {
    stack_limit: u64,
    modules: u64,
    graph_bytes: u64,
    /// The first graph takes a page, which stays.
    has_graphs: bool,
}

impl Context {
    pub const NEW: Self = Self { stack_limit: 1024, modules: 0, graph_bytes: 0, has_graphs: false };

    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        let stacks = ((self.stack_limit + OVERHEAD) * u64::from(PROCESSORS * THREADS_EACH)).next_multiple_of(PAGE);
        [BARE_BYTES, stacks, self.graph_bytes, PAGE * u64::from(self.has_graphs)]
            .into_iter()
            .chain((0..self.modules).map(|_| PAGE))
    }
}

fn change(ordinal: usize, change: impl FnOnce(&mut Context)) -> u32 {
    let mut driver = driver();
    change(&mut driver.contexts[ordinal]);
    driver.publish()
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut u32, name: u32) -> u32 {
    put(value, [(16, PROCESSORS), (39, THREADS_EACH)].iter().find(|known| known.0 == name).map_or(0, |known| known.1))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetLimit(value: &mut u64) -> u32 {
    put(value, driver().contexts[current_ordinal()].stack_limit)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetLimit(_: u32, value: u64) -> u32 {
    change(current_ordinal(), |context| context.stack_limit = value.next_multiple_of(16))
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernel(function: u64) -> u32 {
    change(current_ordinal(), |context| context.stack_limit = context.stack_limit.max(function))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData() -> u32 {
    change(current_ordinal(), |context| context.modules += 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: u64) -> u32 {
    change(current_ordinal(), |context| {
        (context.graph_bytes, context.has_graphs) = (context.graph_bytes.max(graph), true)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetGraphMemAttribute(ordinal: u32, _: u32, value: &mut u64) -> u32 {
    put(value, driver().contexts[ordinal as usize].graph_bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGraphMemTrim(ordinal: u32) -> u32 {
    change(ordinal as usize, |context| context.graph_bytes = 0)
}
