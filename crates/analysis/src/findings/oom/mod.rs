//! The verdict on an out-of-memory error. A pasted message, a probe and a snapshot each give figures, and all three
//! are judged here.

pub mod backoff;
pub mod collection;
mod fatal;
mod formats;
mod general;
pub mod live;
pub mod message;
pub mod neighbours;
mod paste;
pub mod refused;
pub mod situation;
pub mod stronger_rescue;
mod system;
mod text;
mod wording;

use vramscope_protocol::{
    MIB,
    advice::Tip,
    finding::{Cause, Finding, FindingKind},
    text::size,
};

use self::{collection::Collection, situation::Situation, system::System};
use super::Definition;
use crate::advice::advice_of;

pub const DEFINITION: Definition = Definition { title, line_intro: "The allocation failed", detect: None };

const GIB: u64 = 1024 * MIB;
/// No GPU has this much.
const BEYOND_ANY_GPU: u64 = 512 * GIB;
/// No GPU that is still in use has less.
const BELOW_ANY_GPU: u64 = 3 * GIB / 2;
/// What a context with its loaded code and library handles may take, where no figure says.
const CONTEXT_ALLOWANCE: u64 = 3 * GIB / 2;
/// An allocator rounds a request up to a segment, and the driver keeps its last few pages.
const ROUNDING: u64 = 64 * MIB;

/// In place of a library: RMM, where it was its pool that could not grow.
const RMM_POOL: &str = "rmm pool";

/// What is known of the moment at which a request failed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Figures {
    /// As an adapter names it.
    pub library: Option<String>,
    pub device: Option<u32>,
    pub requested: Option<u64>,
    /// The request that a probe saw the driver refuse, where that is known to have caused this error.
    pub refused: Option<refused::Refused>,
    /// The driver refused a call that a rescue could have held, or could have given host RAM.
    pub can_be_held: bool,
    pub can_spill: bool,
    pub capacity: Option<u64>,
    /// On the device.
    pub free: Option<u64>,
    /// The most that the library is allowed.
    pub limit: Option<u64>,
    /// The library's live bytes, and all that it took from the driver.
    pub in_use: Option<u64>,
    pub reserved: Option<u64>,
    /// All that the process holds on the device.
    pub own: Option<u64>,
    /// The largest of the other processes, by name.
    pub neighbour: Option<(String, u64)>,
    /// Free memory that the process's other libraries keep, and how to get it back.
    pub kept_elsewhere: Option<(u64, Tip)>,
    pub leak: Option<Finding>,
    pub situation: Situation,
    /// What the model was running on.
    pub input: Option<crate::peaks::log::Form>,
    pub collection: Option<Collection>,
    /// They were read from the process, so what is outside the library is known to be in use too.
    pub is_first_hand: bool,
    /// The process has a probe, even if that could read nothing.
    pub has_probe: bool,
    /// PyTorch refused it by its own count, without asking the driver or emptying its cache.
    pub is_rejected: bool,
    /// The message is from PyTorch's `cudaMallocAsync` back end.
    pub is_async: bool,
    /// The entry that knows the message, and its summary.
    pub known: Option<(&'static formats::Format, String)>,
    pub system: System,
}

struct Verdict(Cause, String, Vec<Tip>);

impl Figures {
    pub fn judge(&self) -> Finding {
        let Verdict(cause, why, advice) = self.known_verdict();
        let during = self.situation.words();
        let asked = match self.requested {
            // PyTorch gives no figure from there on.
            Some(bytes) if bytes >= 1 << 60 => format!("A request for an exbibyte or more was refused{during}. "),
            Some(bytes) => format!("A request for {} was refused{during}. ", size(bytes)),
            None if self.known.is_some() => String::new(),
            None => format!("A memory request was refused{during}. "),
        };
        Finding {
            kind: FindingKind::Oom,
            device: self.device,
            summary: asked + &why,
            library: self
                .known
                .as_ref()
                .map(|(format, _)| format.library)
                .filter(|library| !library.is_empty())
                .or(self.library.as_deref().map(library_name))
                .map(Into::into),
            advice: advice_of(advice),
            cause: Some(cause),
            requested_bytes: self.requested,
            ..Finding::default()
        }
    }

    /// Whether the verdict names something that has gathered, so that the parts of one step do not matter.
    pub fn has_gathered(&self) -> bool {
        self.collection.is_some() || self.situation.is_gathering_outputs
    }

    pub fn is_gpu_memory(&self) -> bool {
        self.known.as_ref().and_then(|(format, _)| format.cause).is_none_or(Cause::is_gpu_memory)
    }

    /// What a probe has read settles more than a message's words do. A server's own advice holds unless the fault is not its own.
    fn known_verdict(&self) -> Verdict {
        let Verdict(cause, why, advice) = self.verdict();
        let Some((format, summary)) = &self.known else { return Verdict(cause, why, advice) };
        let others = format.blames_others.then(|| self.system.list_processes("shows what else is on the GPU."));
        let ram = format.blames_ram.then(|| self.system.show_ram());
        let own_advice = [Tip::say(format.advice)].into_iter().chain(others).chain(ram);
        match format.cause {
            _ if cause == Cause::Neighbour
                || (cause == Cause::TooLarge && format.cause.is_none_or(Cause::is_gpu_memory)) =>
            {
                Verdict(cause, why, [advice, vec![Tip::say(format.advice)]].concat())
            }
            _ if !self.is_first_hand && self.should_have_fitted().is_some() => Verdict(cause, why, advice),
            Some(own) if !self.is_first_hand => Verdict(own, summary.clone(), own_advice.collect()),
            _ => Verdict(cause, why, own_advice.collect()),
        }
    }

    fn how_to_settle(&self) -> Vec<Tip> {
        let next = self.system.next_run(
            "Start the program with `vramscope run`, so that the next error saves the figures that show the cause.",
        );
        let now = self.system.list_processes("shows which processes use the GPU now.");
        [now].into_iter().chain(next.filter(|_| !self.has_probe)).collect()
    }

    fn is(&self, library: &str) -> bool {
        self.library.as_deref() == Some(library)
    }

    fn reserved(&self) -> u64 {
        self.reserved.max(self.in_use).unwrap_or(0)
    }

    /// The limit, where it and not the device refused the request, or would have with any amount of free memory.
    fn binding_limit(&self) -> Option<u64> {
        let is_below_device = |limit: &u64| self.capacity.is_none_or(|capacity| *limit < capacity);
        let needed = self.in_use.zip(self.requested).map_or(0, |(in_use, requested)| in_use.saturating_add(requested));
        let binds = |limit: &u64| *limit < needed || self.free.is_none_or(|free| *limit < self.reserved() + free);
        self.limit.filter(is_below_device).filter(binds)
    }

    /// What the library could still have taken from the driver.
    fn available(&self) -> Option<u64> {
        self.binding_limit().map(|limit| limit.saturating_sub(self.reserved())).or(self.free)
    }

    /// What other processes hold. Where the process's own figure is missing, that is a lower bound.
    fn others(&self) -> u64 {
        // A small GPU has fewer cores, and so a smaller context.
        let context = CONTEXT_ALLOWANCE.min(self.capacity.unwrap_or(0) / 10 * 3);
        let own = self.own.unwrap_or(self.reserved() + context);
        let used = self.capacity.zip(self.free).map_or(0, |(capacity, free)| capacity.saturating_sub(free));
        used.saturating_sub(own)
    }

    fn verdict(&self) -> Verdict {
        if let Some(verdict) = self.beyond_the_gpu() {
            return verdict;
        }
        if let Some(verdict) = self.too_large() {
            return self.squeezed_out().unwrap_or(verdict);
        }
        if self.is_rejected && self.in_use.is_none() {
            return Verdict(
                Cause::Unknown,
                "PyTorch rejected the request without trying, because the request plus all reserved memory, \
                 including the cache, would exceed PyTorch's limit."
                    .into(),
                vec![Tip::say(format!(
                    "Take `throw_on_cudamalloc_oom` out of PYTORCH_{}_ALLOC_CONF, so that PyTorch empties its cache \
                     and tries again, or raise `per_process_memory_fraction`.",
                    self.system.platform()
                ))],
            );
        }
        if let Some(verdict) = self.should_have_fitted() {
            return verdict;
        }
        let (Some(in_use), Some(available)) = (self.in_use, self.available()) else { return self.unsettled() };
        let capacity = self.capacity.or(self.limit).unwrap_or(self.reserved() + available);
        // With the request unknown, only a device that is all but full says anything.
        let Some(requested) = self.requested.or((available < capacity / 20).then_some(available + 1)) else {
            return self.unsettled();
        };
        let spare = self.reserved() - in_use;
        let on_device = |bytes: u64| if self.binding_limit().is_some() { 0 } else { bytes };
        let others = on_device(self.others());
        let elsewhere = on_device(self.kept_elsewhere.as_ref().map_or(0, |kept| kept.0));
        let would_fit = |more: u64| available + more >= requested;
        // Every full allocator has some small holes. They are the cause only if they are a real share of it.
        let is_fragmented = would_fit(spare) && (spare >= self.reserved() / 10 || spare >= requested.max(GIB));
        let is_crowded = would_fit(others + spare) && others >= (capacity / 10).max(GIB.min(capacity / 4));
        let outside = on_device(self.own.unwrap_or(0).saturating_sub(self.reserved() + elsewhere));
        let leak = self.leak.as_ref().filter(|_| !self.situation.grows_by_design());
        let has_gathered = leak.is_some() || self.has_gathered();
        match &self.kept_elsewhere {
            Some((_, remedy)) if would_fit(elsewhere) && elsewhere > spare.max(capacity / 20) => Verdict(
                Cause::Fragmentation,
                format!("Other libraries in this process keep {} of free memory in their own pools.", size(elsewhere)),
                vec![remedy.clone()],
            ),
            // What goes on gathering would soon fill the holes too.
            _ if has_gathered
                && (self.situation.is_gathering_outputs || !is_fragmented || spare <= in_use)
                && others <= in_use =>
            {
                self.gathered(in_use, leak)
            }
            _ if is_crowded && !(is_fragmented && spare >= others) => self.crowded(others, capacity),
            _ if is_fragmented && spare >= outside / 2 => self.fragmented(in_use, spare, available),
            _ if outside >= (capacity / 4).max(2 * GIB) && !self.is_first_hand => Verdict(
                Cause::Unknown,
                format!(
                    "The process holds {} outside this library, and the message does not say for what.",
                    size(outside)
                ),
                [Tip::say("JAX and TensorFlow take most of a GPU when they start, and NCCL and cuDNN keep buffers.")]
                    .into_iter()
                    .chain(self.system.next_run(
                        "Start the program with `vramscope run`. Then `vramscope ps` shows what \
                                          that memory is used for.",
                    ))
                    .collect(),
            ),
            _ if !self.is_first_hand
                && self.binding_limit().is_none()
                && self.reserved() + outside + requested < capacity / 2 =>
            {
                Verdict(
                    Cause::Unknown,
                    format!(
                        "The library held only {} of {}, and the message does not say what held the rest.",
                        size(self.reserved()),
                        size(capacity)
                    ),
                    self.how_to_settle(),
                )
            }
            _ => self.squeezed_out().unwrap_or_else(|| self.full(in_use, outside, available)),
        }
    }

    fn should_have_fitted(&self) -> Option<Verdict> {
        // With no figure for what is in use, all that is known of a limit is its size.
        let available = self.available().filter(|_| self.in_use.is_some() || self.limit.is_none())?;
        if available < self.requested?.saturating_add(ROUNDING) {
            return None;
        }
        let doubt = "Another process may have held the memory for a moment, or a limit applies that is not shown, as \
                     under Windows, WSL or MIG.";
        let record = self.system.next_run("Run `vramscope record` during another run to find the cause.");
        Some(Verdict(
            Cause::Unknown,
            format!("By these figures the request should have fitted, because {} was free.", size(available)),
            [Tip::say(doubt)].into_iter().chain(record).collect(),
        ))
    }

    /// A message whose figures add up to more than the GPU has.
    fn beyond_the_gpu(&self) -> Option<Verdict> {
        let capacity = self.capacity.filter(|_| !self.is_first_hand)?;
        // A message rounds each figure to two decimals.
        let exceeds = |bytes: u64, bound: u64| bytes > bound.saturating_add(bound / 50 + ROUNDING);
        let (in_use, free) = (self.in_use.unwrap_or(0), self.free.unwrap_or(0));
        if self.reserved.is_some_and(|reserved| exceeds(in_use, reserved)) {
            let why = format!("The figures contradict each other: {} is in use, but less is reserved.", size(in_use));
            return Some(Verdict(Cause::Unknown, why, self.how_to_settle()));
        }
        let spilled = "Only Windows and WSL allow that, by moving the rest to the host's RAM";
        if exceeds(in_use, capacity) && free < capacity / 20 {
            let why = format!("{} is in use, on a GPU of {}. {spilled}.", size(in_use), size(capacity));
            return Some(Verdict(Cause::LiveData, why, self.use_less()));
        }
        let sum = self.reserved().saturating_add(free);
        exceeds(sum, capacity).then(|| {
            let why = format!(
                "The reserved and the free memory add up to {}, on a GPU of {}. {spilled}, so these figures do not \
                 show the cause.",
                size(sum),
                size(capacity)
            );
            Verdict(Cause::Unknown, why, self.how_to_settle())
        })
    }

    /// Where the GPU's size is not known, and yet the program plainly had little of it.
    fn squeezed_out(&self) -> Option<Verdict> {
        let reach = self.reserved() + self.free.filter(|_| self.capacity.or(self.limit).is_none())?;
        (self.is_first_hand && reach < BELOW_ANY_GPU && self.requested? <= BEYOND_ANY_GPU).then(|| {
            let why = format!(
                "Only {} of the GPU was available to the library, so something else held the rest.",
                size(reach)
            );
            let doubt = Tip::say("That may be another process, or another library in this process.");
            Verdict(Cause::Unknown, why, vec![doubt, self.system.list_processes("shows which processes use the GPU.")])
        })
    }

    fn too_large(&self) -> Option<Verdict> {
        let requested = self.requested?;
        let limit = self.limit.filter(|limit| self.capacity.is_none_or(|capacity| *limit < capacity));
        // A context takes some of the device, whatever else is freed.
        let outside = self.own.filter(|_| self.is_first_hand).map_or(0, |own| own.saturating_sub(self.reserved()));
        let usable = self.capacity.map(|all| all.saturating_sub((all / 100).max(outside).min(GIB)));
        let (why, advice) = match (usable, limit) {
            (Some(usable), _) if requested > usable => {
                let context = if requested <= self.capacity? { ", and a CUDA context takes some of that" } else { "" };
                (format!("The GPU has {} in total{context}.", size(self.capacity?)), String::new())
            }
            (None, _) if requested > BEYOND_ANY_GPU => ("That is more than any GPU has.".into(), String::new()),
            (None, None) if self.is_first_hand && requested > self.reserved() + self.free? => (
                format!(
                    "Even with all of its own memory freed, the library would have had only {}.",
                    size(self.reserved() + self.free?)
                ),
                String::new(),
            ),
            (_, Some(limit)) if requested > limit => {
                (format!("The process is limited to {}.", size(limit)), format!(" {}", self.how_to_raise_limit()))
            }
            _ => return None,
        };
        let advice = format!(
            "Freeing memory cannot help. Look at the failing line for a shape that broadcasts by mistake, or work in \
             chunks.{advice}"
        );
        Some(Verdict(Cause::TooLarge, why, vec![Tip::say(advice)]))
    }
}

fn library_name(library: &str) -> &str {
    let names = ["PyTorch", "CuPy", "JAX", "TensorFlow", "Numba", "PyCUDA", "RMM", "Paddle"];
    names.into_iter().find(|name| library.starts_with(&name.to_lowercase())).unwrap_or(library)
}

fn title(finding: &Finding) -> &'static str {
    title_of(finding.cause.unwrap_or(Cause::Unknown))
}

fn title_of(cause: Cause) -> &'static str {
    match cause {
        Cause::Fragmentation => "Out of memory: fragmentation",
        Cause::Neighbour => "Out of memory: other processes hold the memory",
        Cause::Leak => "Out of memory: a leak",
        Cause::LiveData => "Out of memory: full of live data",
        Cause::TooLarge => "Out of memory: the request is too large",
        Cause::Setting => "Out of memory: a setting requests too much",
        Cause::HostMemory => "Not the GPU: the host's memory ran out",
        Cause::KernelResources => "Not the GPU's memory: one kernel is too large",
        Cause::NotMemory => "Not a lack of memory",
        Cause::Warning => "Only a warning",
        Cause::Unknown => "Out of memory: cause unknown",
    }
}
