//! The last refusal that a rescue could have held, and that reached the program. A verdict takes from it what the
//! error's message leaves out.

use std::time::{Duration, Instant};

use vramscope_analysis::findings::oom::{Figures, refused::Refused};
use vramscope_gpu::{Attempt, CachingLibrary, Refusal, allocations_version, watched_allocations};

/// A library may tidy up for this long between a refusal and the error that it causes.
const ERROR_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct LastRefusal {
    refusal: Refusal,
    time: Instant,
    thread: i32,
    /// Later allocations have higher numbers.
    number: u64,
    /// Another thread has just been refused another size, so an error could be either's.
    is_ambiguous: bool,
}

impl LastRefusal {
    pub fn new(refusal: &Refusal) -> Self {
        let thread = rustix::thread::gettid().as_raw_pid();
        Self {
            refusal: refusal.clone(),
            time: Instant::now(),
            thread,
            number: allocations_version(),
            is_ambiguous: false,
        }
    }

    pub fn after(self, earlier: Option<Self>) -> Self {
        let is_rival = |it: &Self| it.thread != self.thread && it.refusal.size_bytes != self.refusal.size_bytes;
        let is_ambiguous = earlier.is_some_and(|it| it.is_recent() && (it.is_ambiguous || is_rival(&it)));
        Self { is_ambiguous, ..self }
    }

    fn is_recent(&self) -> bool {
        self.time.elapsed() < ERROR_DELAY
    }

    /// A program that has taken memory since has got over the refusal.
    fn is_overcome(&self) -> bool {
        watched_allocations().is_none_or(|all| all.live.iter().any(|it| it.number > self.number && !it.is_on_host))
    }

    pub fn add_to(self, told: Figures) -> Figures {
        if !self.is_recent() {
            return told;
        }
        // PyTorch's allocator tells its own size and GPU.
        let is_pytorchs = self.refusal.attempt == Attempt::Second(CachingLibrary::PyTorch);
        let is_the_cause = !(is_pytorchs || self.refusal.is_page || self.is_ambiguous || self.is_overcome());
        let Refusal { size_bytes, uuid, is_new_context, .. } = self.refusal;
        let refused = is_the_cause.then_some(Refused { size_bytes, uuid, is_new_context });
        Figures { can_be_held: true, can_spill: is_pytorchs && !told.is_async, refused, ..told }
    }
}

#[cfg(test)]
mod tests {
    use vramscope_analysis::findings::oom::message;

    use super::*;

    #[test]
    fn the_asynchronous_back_end_can_be_held_but_cannot_spill() {
        let last = LastRefusal::new(&Refusal {
            size_bytes: 1 << 30,
            uuid: None,
            attempt: Attempt::Second(CachingLibrary::PyTorch),
            has_other_library: false,
            context: None,
            is_page: false,
            is_new_context: false,
            is_drivers_own: false,
        });
        let judge = |text| last.clone().add_to(message::figures(text).unwrap());
        let errors = [
            "CUDA out of memory. Tried to allocate 1.00 GiB.",
            "Allocation on device 0 would exceed allowed memory. (out of memory)\nRequested: 1.00 GiB",
        ];
        assert_eq!(errors.map(judge).map(|it| (it.can_be_held, it.can_spill)), [(true, true), (true, false)]);
    }
}
