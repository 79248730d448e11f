//! Fills in what an error's message leaves out, from the request that a probe saw the driver refuse.

use vramscope_protocol::{device::Device, record::State};

use super::{CONTEXT_ALLOWANCE, Figures};
use crate::ledger::join_ledger;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Refused {
    /// For a context or a library's handle, this is only a part of the need.
    pub size_bytes: u64,
    /// With no prefix. `None` before the process has memory on that GPU.
    pub uuid: Option<String>,
    pub is_new_context: bool,
}

impl Refused {
    /// Its GPU's whole UUID. The state's first process gets an empty ledger there, if it has none.
    pub fn locate(&self, state: &mut State, visible: &[String]) -> Option<String> {
        let own = &mut state.processes.first_mut()?.memory;
        let is_used = |device: &Device| own.iter().any(|ledger| ledger.uuid == device.uuid);
        let is_full = |device: &Device| device.free_bytes.is_some_and(|free| free < CONTEXT_ALLOWANCE);
        let could_be = |device: &&Device| match &self.uuid {
            Some(uuid) => device.uuid.ends_with(uuid),
            None if self.is_new_context || own.is_empty() => {
                visible.contains(&device.uuid) && !is_used(device) && is_full(device)
            }
            None => false,
        };
        let [device] = state.devices.iter().filter(could_be).collect::<Vec<_>>()[..] else { return None };
        if !is_used(device) {
            own.push(join_ledger(device.device, &device.uuid, Some(0), None));
        }
        Some(device.uuid.clone())
    }
}

/// Where a message has no size, as Numba's, the request is what the driver refused. PyTorch's allocator always gives a
/// size, so PyTorch's other errors are about no tensor, and advice on tensors would not help.
pub fn with_request(figures: Figures) -> Figures {
    let is_array = |it: &&Refused| !it.is_new_context && figures.own > Some(0) && !figures.is("pytorch");
    let refused = figures.refused.as_ref().filter(is_array).map(|it| it.size_bytes);
    let refused = refused.filter(|bytes| figures.free.is_some_and(|free| free < *bytes));
    Figures { requested: figures.requested.or(refused), ..figures }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::{MIB, process::Process};

    use super::*;

    #[test]
    fn a_refused_context_is_on_the_only_visible_gpu_that_is_full() {
        let device =
            |(uuid, mib): (&str, u64)| Device { uuid: uuid.into(), free_bytes: Some(mib * MIB), ..Device::default() };
        let found = |visible: [&str; 2]| {
            let devices = [("a", 100), ("b", 100), ("c", 9000)].map(device).into();
            let mut state = State { time: 0.0, devices, processes: vec![Process::default()] };
            Refused::default().locate(&mut state, &visible.map(String::from))
        };
        assert_eq!([["b", "c"], ["a", "b"], ["c", "d"]].map(found), [Some("b".into()), None, None]);
    }

    #[test]
    fn a_refusal_gives_the_size_of_an_array_that_did_not_fit() {
        let requested = |(library, own, free): (&str, u64, u64)| {
            let (library, own, free) = (Some(library.into()), Some(own), Some(free));
            let refused = Some(Refused { size_bytes: 8, ..Refused::default() });
            with_request(Figures { library, own, free, refused, ..Figures::default() }).requested
        };
        let cases = [("numba", 5, 7), ("numba", 5, 9), ("numba", 0, 7), ("pytorch", 5, 7)];
        assert_eq!(cases.map(requested), [Some(8), None, None, None]);
    }
}
