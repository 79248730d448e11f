//! What each verdict says and advises, once its cause is chosen.

use vramscope_protocol::{
    advice::Tip,
    finding::{Cause, Finding},
    text::size,
};

use super::{CONTEXT_ALLOWANCE, Figures, RMM_POOL, Verdict, collection::GATHERED_OUTPUTS, system::System};

impl Figures {
    pub(super) fn how_to_raise_limit(&self) -> &'static str {
        match self.library.as_deref() {
            Some("pytorch") => "`torch.cuda.set_per_process_memory_fraction` sets the limit.",
            Some("cupy") => "`CUPY_GPU_MEMORY_LIMIT` or the pool's `set_limit` sets the limit.",
            Some("jax") => {
                "JAX takes 75% of the GPU unless `XLA_CLIENT_MEM_FRACTION` says otherwise. Unset its older name, \
                 `XLA_PYTHON_CLIENT_MEM_FRACTION`, because JAX refuses both together."
            }
            Some("CUDA.jl") => "`JULIA_CUDA_HARD_MEMORY_LIMIT` sets the limit.",
            _ => "The limit is what was free when the library started, unless the program set one.",
        }
    }

    pub(super) fn unsettled(&self) -> Verdict {
        let missing = match (self.in_use, self.free) {
            _ if self.is(RMM_POOL) => "RMM's pool could not grow: it is at its maximum, or the GPU is full.".into(),
            (None, Some(free)) if self.requested.is_some() => {
                format!("Only {} was free, and the message does not say what held the rest.", size(free))
            }
            (Some(bytes), None) => {
                format!("The library held {}, but the message does not say what else was on the GPU.", size(bytes))
            }
            (_, Some(free)) => {
                format!("{} was free, but the message does not say how much was needed, or for what.", size(free))
            }
            (None, None) => "The message does not say what was in use, or by which process.".into(),
        };
        let more = match self.library.as_deref() {
            Some("jax" | "tensorflow") => {
                "If no other process holds the memory, use a smaller batch. The allocator's `Limit` and `InUse` lines, \
                 earlier in the log, may also show the cause."
            }
            Some(RMM_POOL) => {
                "If the GPU has free memory, raise the pool's `maximum_pool_size`. If not, keep less \
                               data on the GPU at a time."
            }
            Some("cupy") => {
                "If no other process holds the memory, work on smaller arrays, or keep fewer alive at once."
            }
            Some("paddle") => "If no other process holds the memory, use a smaller batch.",
            _ => "",
        };
        let cure = if self.situation.is_gathering_outputs { Some(GATHERED_OUTPUTS) } else { self.situation.cure() };
        let advice = cure.map(Tip::say).into_iter().chain(self.how_to_settle()).chain([Tip::say(more)]);
        Verdict(Cause::Unknown, missing, advice.collect())
    }

    pub(super) fn crowded(&self, others: u64, capacity: u64) -> Verdict {
        let own = size(self.own.unwrap_or(self.reserved()));
        let largest = self
            .neighbour
            .as_ref()
            .map(|(name, bytes)| format!(" The largest other process is {name}, with {}.", size(*bytes)));
        let cleanup = (self.system == System::Linux).then(super::neighbours::cleanup_tip);
        let (who, doubt) = match self.own {
            Some(_) => ("Other processes hold", ""),
            None => ("Others hold at least", " If there are none, another library in this process holds the memory."),
        };
        Verdict(
            Cause::Neighbour,
            format!(
                "{who} {} of {}, and this process holds {own}.{}",
                size(others),
                size(capacity),
                largest.unwrap_or_default()
            ),
            [self.system.list_processes(&format!("lists the other processes.{doubt}"))]
                .into_iter()
                .chain(cleanup)
                .chain([Tip::say(format!(
                    "Free their memory, or choose another GPU with {}_VISIBLE_DEVICES.",
                    self.system.platform()
                ))])
                .collect(),
        )
    }

    pub(super) fn fragmented(&self, in_use: u64, spare: u64, available: u64) -> Verdict {
        let or_shapes =
            "prevents fragmentation, if it is set before the program starts. Keeping shapes the same also prevents it.";
        let advice = match self.library.as_deref() {
            Some("pytorch") => self.system.against_fragmentation(),
            Some("jax") => Tip::set("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async", or_shapes),
            Some("tensorflow") => Tip::set("TF_GPU_ALLOCATOR", "cuda_malloc_async", or_shapes),
            Some("CUDA.jl") => {
                Tip::code("GC.gc(); CUDA.reclaim()", "frees memory. Call it before the large allocation.")
            }
            _ => Tip::say(
                "Allocate long-lived arrays first and the largest early, so that they do not keep freed blocks from \
                 being returned.",
            ),
        };
        let available = if available == 0 { "nothing".into() } else { format!("only {}", size(available)) };
        let (in_use, spare) = (size(in_use), size(spare));
        let why = format!(
            "{in_use} is in use. The allocator has {spare} free, but no single block is large enough, and \
             {available} more could be reserved."
        );
        Verdict(Cause::Fragmentation, why, vec![advice])
    }

    fn of_how_much(&self) -> String {
        match (self.binding_limit(), self.capacity) {
            (Some(limit), _) => format!(" of the {} allowed", size(limit)),
            (None, Some(capacity)) => format!(" of {}", size(capacity)),
            (None, None) => String::new(),
        }
    }

    pub(super) fn gathered(&self, in_use: u64, leak: Option<&Finding>) -> Verdict {
        let growth = leak.map_or(String::new(), |leak| {
            let rate =
                leak.growth_per_minute_bytes.map_or("steadily".into(), |rate| format!("{} a minute", size(rate)));
            let at = leak.line.as_ref().map_or(String::new(), |line| format!(", at `{line}`"));
            format!(", and memory had been growing {rate}{at}")
        });
        let account = self.collection.as_ref().map_or(String::new(), |found| format!(" {}", found.account));
        let advice = match &self.collection {
            _ if self.situation.is_gathering_outputs => vec![Tip::say(GATHERED_OUTPUTS)],
            Some(found) => vec![Tip::say(&found.cure)],
            None => leak.map(|leak| leak.advice.to_tips()).unwrap_or_default(),
        };
        let is_leak = leak.is_some() || self.collection.as_ref().is_some_and(|found| found.is_leak);
        Verdict(
            if is_leak { Cause::Leak } else { Cause::LiveData },
            format!("{}{} is in use{growth}.{account}", size(in_use), self.of_how_much()),
            advice.into_iter().chain(self.binding_limit().map(|_| Tip::say(self.how_to_raise_limit()))).collect(),
        )
    }

    pub(super) fn full(&self, in_use: u64, outside: u64, available: u64) -> Verdict {
        let of = self.of_how_much();
        let rest = if outside > CONTEXT_ALLOWANCE {
            format!(", {} more outside this library", size(outside))
        } else {
            String::new()
        };
        let why = format!("{}{of} is in use{rest}, and {} is left.", size(in_use), size(available));
        Verdict(Cause::LiveData, why, self.use_less())
    }

    pub(super) fn use_less(&self) -> Vec<Tip> {
        let means = match self.is("pytorch") {
            true => "a smaller batch, mixed precision, checkpointing, or `torch.no_grad()` for inference",
            false => "a smaller batch, a smaller data type, or fewer arrays alive at once",
        };
        let limit = self.binding_limit().map(|_| Tip::say(self.how_to_raise_limit()));
        let hint = self.system.next_run(
            "If the program ran for a long time before it failed, the cause may be a leak. Start it with \
             `vramscope run` to find out.",
        );
        let advice =
            [Tip::say(self.situation.cure().map_or(format!("Use less memory at a time: {means}."), Into::into))];
        advice.into_iter().chain(limit).chain(hint.filter(|_| !self.is_first_hand)).collect()
    }
}
