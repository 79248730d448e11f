//! The planner on random heaps: what it lists, and what it predicts, against brute force.

mod random_heap;

use random_heap::{RandomHeap, address_of, size_of};
use vramscope_analysis::{
    actions::plan_action,
    heap::Roots,
    ledger::segments::AllocatorRules,
    plans::{CHANGED, Conditions, MemoryState},
};
use vramscope_protocol::{MIB, action::StepKind, action_kind::ActionKind, holder::HolderKind, map::Segment};

const SEGMENT_BYTES: u64 = 32 * MIB;
const SEGMENTS: u64 = 4;

/// Allocations 0 and 1 share a segment, as do 2 and 3, and so on.
fn memory_of(heap: &RandomHeap) -> MemoryState {
    let segment = |number: u64| {
        let live =
            [2 * number, 2 * number + 1].into_iter().filter(|one| heap.arrays.iter().any(|array| array.1 == *one));
        let blank = Segment {
            address: address_of(2 * number),
            size_bytes: SEGMENT_BYTES,
            ..Segment::of_pytorch(false, None, false)
        };
        blank.with_live(live.map(|one| (address_of(one), size_of(one))))
    };
    let segments: Vec<_> = (0..SEGMENTS).map(segment).collect();
    let cached_bytes = segments.iter().map(|segment| segment.returnable_bytes(|_| false)).sum();
    MemoryState { segments: vec![segments], cached_bytes, search: heap.search(), ..MemoryState::default() }
}

#[test]
fn it_takes_only_what_was_asked_and_agreed_and_predicts_the_segments_that_empty() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..3000 {
        let heap = RandomHeap::new(&mut random);
        let now = memory_of(&heap);
        let holding = |at: &usize| !heap.reached(|root| root == *at).is_empty();
        let kind = |at: usize| heap.roots[at].0;
        let named: Roots =
            (0..heap.roots.len()).filter(holding).filter(|at| kind(*at).droppable() && random.bool()).collect();
        let refused = random.usize(..2 * heap.roots.len());
        for action in [ActionKind::Reclaim, ActionKind::Reset, ActionKind::Drop] {
            let is_asked = |at: usize| match action {
                ActionKind::Drop => named.contains(&at),
                _ => {
                    kind(at) == HolderKind::Output || (action == ActionKind::Reset && kind(at) == HolderKind::Variable)
                }
            };
            let goes = |at: usize| is_asked(at) && at != refused && holding(&at);
            let plan = plan_action(action, &named, &|at| at != refused, &now).unwrap();
            let mut listed: Vec<_> = plan.losses.iter().map(|loss| loss.id.clone()).collect();
            let mut touched: Vec<_> = plan.tasks.iter().flat_map(|task| task.holders.clone()).collect();
            listed.sort();
            touched.sort();
            assert_eq!(
                listed,
                (0..heap.roots.len()).filter(|at| goes(*at)).map(|at| format!("r{at}")).collect::<Vec<_>>()
            );
            assert_eq!(touched, listed);
            let staying = heap.reached(|at| !goes(at));
            let emptied = (0..SEGMENTS).filter(|number| staying.iter().all(|one| one / 2 != *number)).count();
            assert_eq!(plan.predicted_bytes(), emptied as u64 * SEGMENT_BYTES, "{action:?}");
        }
    }
}

fn one_holder(kind: HolderKind) -> MemoryState {
    memory_of(&RandomHeap { node_count: 1, edges: Vec::new(), roots: vec![(kind, 0)], arrays: vec![(0, 0)] })
}

#[test]
fn a_drop_of_what_has_changed_is_skipped_with_the_reason() {
    let plan =
        plan_action(ActionKind::Drop, &Roots::from_iter([0]), &|_| false, &one_holder(HolderKind::Variable)).unwrap();
    let drop = &plan.tasks.last().unwrap().step;
    assert_eq!((drop.step, drop.skipped.as_deref()), (StepKind::Drop, Some(CHANGED)));
}

#[test]
fn what_would_not_be_safe_is_refused_and_names_the_way_forward() {
    let refusal =
        |action, now: &MemoryState| plan_action(action, &Roots::from_iter([0]), &|_| true, now).err().unwrap().detail;
    assert!(refusal(ActionKind::Drop, &one_holder(HolderKind::SignalHandler)).contains("`offload r0`"));
    assert!(refusal(ActionKind::Kill, &one_holder(HolderKind::Variable)).contains("`vramscope kill`"));
    let conditions = Conditions { graphs: true, ..Conditions::default() };
    let beside_graph = MemoryState { conditions, ..one_holder(HolderKind::Variable) };
    assert!(refusal(ActionKind::Compact, &beside_graph).contains("Delete the graph first"));
}
