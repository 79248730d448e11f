//! Names the memory that libraries count as theirs, and that is not on the GPU in that amount.

use vramscope_protocol::{MIB, ledger::Excess, text::size};

/// Less may be small allocations that the scan missed.
const LEAST_BYTES: u64 = 2 * MIB;

/// What a library says that it took from the driver directly.
pub struct Claim<'a> {
    pub library: &'a str,
    pub size_bytes: u64,
    /// It takes only whole pages, which the scan never misses.
    pub has_whole_pages: bool,
}

/// What the driver says of the same moment.
#[derive(Clone, Copy, Default)]
pub struct DriverView {
    /// The device allocations outside pools that the scan found.
    pub found_bytes: u64,
    pub managed_bytes: u64,
    /// In use in the driver's pools, by no library that says so.
    pub pooled_bytes: u64,
    /// NVML's figure, less what the pools have.
    pub room_bytes: Option<u64>,
    /// Nothing was allocated or freed during the scan.
    pub is_still: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Managed,
    DriverPool,
    Unmapped,
}

pub struct FoundExcess {
    pub cause: Cause,
    pub excess: Excess,
}

/// A scan can miss allocations, so a shortfall counts only where something else bears it out.
pub fn find_excess(claims: &[Claim], view: DriverView) -> Option<FoundExcess> {
    let claimed: u64 = claims.iter().map(|claim| claim.size_bytes).sum();
    let in_pages: u64 = claims.iter().filter(|claim| claim.has_whole_pages).map(|claim| claim.size_bytes).sum();
    let missing = claimed.saturating_sub(view.found_bytes);
    let is_over = view.room_bytes.is_some_and(|room| claimed > room);
    let (size_bytes, cause) = if view.managed_bytes > 0 {
        (if is_over { missing } else { missing.min(view.managed_bytes) }, Cause::Managed)
    } else if view.pooled_bytes >= missing {
        (missing, Cause::DriverPool)
    } else if is_over {
        (missing, Cause::Unmapped)
    } else if view.is_still && view.found_bytes > 0 {
        (in_pages.saturating_sub(view.found_bytes), Cause::Unmapped)
    } else {
        return None;
    };
    let what = match cause {
        Cause::Managed => "is managed memory, which NVML does not count",
        Cause::DriverPool => "comes from a driver pool, and so is counted twice",
        Cause::Unmapped => "is not on the GPU. It may have been unmapped, as vLLM's sleep mode does",
    };
    let owners: Vec<_> = claims.iter().filter(|claim| claim.size_bytes >= size_bytes).collect();
    let who = if let [only] = &owners[..] { format!("{} counts", only.library) } else { "the libraries count".into() };
    let reason = format!("The rows add up to more than the total: {} that {who} {what}.", size(size_bytes));
    (size_bytes >= LEAST_BYTES).then_some(FoundExcess { cause, excess: Excess { size_bytes, reason } })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excess(has_whole_pages: bool, view: DriverView) -> Option<u64> {
        let claim = Claim { library: "lib", size_bytes: 100 * MIB, has_whole_pages };
        find_excess(&[claim], view).map(|found| found.excess.size_bytes / MIB)
    }

    #[test]
    fn what_a_scan_may_have_missed_is_no_excess() {
        let view =
            DriverView { found_bytes: 60 * MIB, room_bytes: Some(600 * MIB), is_still: true, ..DriverView::default() };
        assert_eq!(excess(true, view), Some(40));
        assert_eq!(excess(false, view), None);
        assert_eq!(excess(true, DriverView { is_still: false, ..view }), None);
        assert_eq!(excess(true, DriverView { found_bytes: 0, ..view }), None);
        assert_eq!(excess(false, DriverView { room_bytes: Some(90 * MIB), ..view }), Some(40));
        assert_eq!(excess(false, DriverView { managed_bytes: 30 * MIB, ..view }), Some(30));
    }
}
