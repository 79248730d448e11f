//! Turns each backtrace into a library, a purpose and a line, once.

use std::{collections::HashMap, sync::Arc};

use vramscope_analysis::owners::{
    Claim, DRIVER, identify,
    origin::{Frame, SourceFiles, is_cell},
};
use vramscope_gpu::{
    Allocation, Allocations, CallStack, Caller, CodePlace, Gpu, ScriptFrame, describe_call, loaded_driver, locate,
    watched_allocations,
};
use vramscope_protocol::owner::{Origin, Purpose};

use crate::program::Program;

struct Name {
    /// It keeps the stack's address, which is this entry's key, from being used again.
    stack: Arc<CallStack>,
    library: String,
    purpose: Option<Purpose>,
    origin: Option<Origin>,
}

#[derive(Default)]
pub struct Names {
    by_stack: HashMap<usize, Name>,
    files: Option<SourceFiles>,
}

fn key(stack: &Arc<CallStack>) -> usize {
    Arc::as_ptr(stack) as usize
}

/// Looking an address up goes through all of its library's symbols, so none is looked up twice.
fn cached_locate() -> impl FnMut(usize) -> Option<CodePlace> {
    let mut places = HashMap::new();
    move |address| places.entry(address).or_insert_with(|| locate(address)).clone()
}

fn library_of(stack: &CallStack, caller: &Caller) -> (String, Option<Purpose>) {
    let first = caller.frames.first();
    // The probe takes buffers only for PyTorch's allocator, when it swaps.
    let is_for_pytorch = caller.purpose == Some(Purpose::Buffers)
        && first.is_some_and(|place| place.file.contains("/vramscope/_native"));
    let native =
        first.map(|place| (if is_for_pytorch { "/libc10_cuda.so" } else { &*place.file }, place.symbol.as_deref()));
    let (library, purpose) =
        identify(native, stack.script.iter().map(|frame| &*frame.file), caller.purpose.unwrap_or_default());
    (library, caller.purpose.map(|_| purpose))
}

/// With one GPU, nothing has to tell which it is.
pub fn on_gpu<'a>(
    seen: &'a Allocations,
    gpu: &'a Gpu,
    in_use: &[Gpu],
) -> impl Iterator<Item = &'a Allocation> + use<'a> {
    let is_only = in_use.len() == 1;
    seen.live.iter().filter(move |one| !one.is_on_host && (is_only || is_uuid_of(gpu, one.uuid.as_deref())))
}

pub fn is_uuid_of(gpu: &Gpu, uuid: Option<&str>) -> bool {
    uuid.is_some_and(|uuid| gpu.uuid.ends_with(uuid))
}

impl Names {
    pub fn learn(&mut self, program: &dyn Program, seen: &Allocations, may_ask: bool) {
        let scripts = || seen.live.iter().flat_map(|one| &one.stack.script);
        let lacks = |files: &SourceFiles| {
            scripts().any(|it| is_cell(&it.file) && files.cells.iter().all(|cell| cell.0 != it.file))
        };
        let is_asked = may_ask && self.files.as_ref().is_none_or(lacks);
        if is_asked {
            self.files = Some(program.source_files());
        }
        let files = self.files.clone().unwrap_or_default();
        let script_origin = |stack: &CallStack| {
            let frame = |frame| {
                let &ScriptFrame { ref file, line, is_module, is_importing } = frame;
                Frame { file, line, is_module, is_importing }
            };
            files.origin(&stack.script.iter().map(frame).collect::<Vec<_>>())
        };
        let (mut known, mut locate) = (std::mem::take(&mut self.by_stack), cached_locate());
        for Allocation { stack, .. } in &seen.live {
            self.by_stack.entry(key(stack)).or_insert_with(|| {
                known.remove(&key(stack)).unwrap_or_else(|| {
                    let caller = describe_call(stack, &mut locate);
                    let (library, purpose) = library_of(stack, &caller);
                    let native =
                        || Some(Origin { line: program.native_line(&caller.frames)?, import: None, size_bytes: 0 });
                    Name { stack: stack.clone(), library, purpose, origin: script_origin(stack).or_else(native) }
                })
            });
        }
        for name in self.by_stack.values_mut().filter(|name| is_asked && !name.stack.script.is_empty()) {
            name.origin = script_origin(&name.stack);
        }
    }

    /// `None` for what the driver allocated again by itself, for a caller that was never seen.
    pub fn claim(&self, allocation: &Allocation) -> Option<Claim<'_>> {
        let Name { library, purpose, origin, .. } = self.by_stack.get(&key(&allocation.stack))?;
        Some(Claim { library, purpose: (*purpose)?, size_bytes: allocation.size_bytes, origin: origin.as_ref() })
    }

    pub fn pinned_claim(&self, allocation: &Allocation) -> Claim<'_> {
        let asked =
            self.claim(allocation).filter(|claim| matches!(claim.purpose, Purpose::Buffers | Purpose::Allocator));
        let drivers =
            Claim { library: DRIVER, purpose: Purpose::Pinned, size_bytes: allocation.size_bytes, origin: None };
        Claim { purpose: Purpose::Pinned, ..asked.unwrap_or(drivers) }
    }
}

/// What `library` has taken on a GPU for `purpose`, leaving out what another caller than `through` had it take.
/// `None` where the driver's calls are not watched. It takes the dynamic loader's lock.
pub fn seen_bytes(ordinal: u32, library: Option<&str>, purpose: Purpose, through: &str) -> Option<u64> {
    let seen = watched_allocations().filter(|seen| seen.is_confirmed)?;
    let gpus: Vec<_> = loaded_driver()?.gpus().into_iter().filter(|gpu| gpu.has_context).collect();
    let (mut verdicts, mut locate) = (HashMap::new(), cached_locate());
    let is_wanted = |one: &&Allocation| {
        *verdicts.entry(key(&one.stack)).or_insert_with(|| {
            let caller = describe_call(&one.stack, &mut locate);
            let (name, found) = library_of(&one.stack, &caller);
            // A library's own threads have no caller to tell.
            let is_through = one.stack.script.is_empty()
                || one
                    .stack
                    .script
                    .iter()
                    .map(|it| &it.file)
                    .chain(caller.frames.iter().map(|it| &it.file))
                    .any(|file| file.contains(through));
            found == Some(purpose) && library.is_none_or(|library| library == name) && is_through
        })
    };
    Some(
        on_gpu(&seen, gpus.iter().find(|gpu| gpu.ordinal == ordinal)?, &gpus)
            .filter(is_wanted)
            .map(|one| one.size_bytes)
            .sum(),
    )
}
