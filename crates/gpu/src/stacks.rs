//! Kernel stacks: the driver reserves one for every thread that the GPU can run at once, and grows them all for a kernel
//! that needs more.

use vramscope_protocol::MIB;

use crate::allocations::StackHistory;

pub const DEFAULT_LIMIT_BYTES: u64 = 1024;
/// The driver rounds a limit up to a multiple of this, and the allocation to whole pages.
const LIMIT_STEP_BYTES: u64 = 16;
const PAGE_BYTES: u64 = 2 * MIB;
/// It adds less than this to each thread's stack for its own use: 576 bytes on an H100, and 512 more for `malloc`.
const MAX_OVERHEAD_BYTES: u64 = 2048;

#[derive(Clone, Copy, Debug)]
pub struct KernelStacks {
    /// For each thread.
    pub limit_bytes: u64,
    pub threads: u64,
}

impl KernelStacks {
    /// Whether an allocation of the driver's has the size that the stacks must have.
    pub fn could_be(self, size_bytes: u64) -> bool {
        let least = self.limit_bytes * self.threads;
        (least..=least + MAX_OVERHEAD_BYTES * self.threads + PAGE_BYTES).contains(&size_bytes)
    }

    /// Whether an allocation of a new context is large enough to be its stacks.
    pub fn could_be_initial(self, size_bytes: u64) -> bool {
        size_bytes >= DEFAULT_LIMIT_BYTES * self.threads
    }

    /// The default limit, or one that is no lower than any which the program set.
    pub fn needed_limit(self, history: Option<StackHistory>) -> u64 {
        let StackHistory { initial_bytes, chosen_bytes } = history.unwrap_or_default();
        match chosen_bytes.saturating_sub(initial_bytes) {
            0 => DEFAULT_LIMIT_BYTES,
            more => {
                DEFAULT_LIMIT_BYTES + (more + PAGE_BYTES) / self.threads.max(1) / LIMIT_STEP_BYTES * LIMIT_STEP_BYTES
            }
        }
    }

    /// What lowering the limit to that returns.
    pub fn bytes_above(self, limit_bytes: u64) -> u64 {
        self.limit_bytes.saturating_sub(limit_bytes) * self.threads / PAGE_BYTES * PAGE_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_that_a_program_set_is_never_underestimated() {
        for threads in [40 * 1024, 84 * 1536, 132 * 2048] {
            let size = |limit: u64| ((limit + 576) * threads).next_multiple_of(PAGE_BYTES);
            for chosen in (1120..40_000).step_by(16) {
                let history = StackHistory { initial_bytes: size(1024), chosen_bytes: size(chosen) };
                let needed = KernelStacks { limit_bytes: 65_536, threads }.needed_limit(Some(history));
                assert!((chosen..=chosen + 2 * PAGE_BYTES / threads).contains(&needed), "{chosen} {needed}");
            }
        }
    }
}
