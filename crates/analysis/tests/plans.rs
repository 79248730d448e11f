//! The planner on random heaps: what it lists, and what it predicts, against brute force.

mod random_heap;

use random_heap::{Numbered, RandomHeap, address_of, id_of, size_of};
use vramscope_analysis::{
    actions::plan_action,
    heap::{self, Root, Roots},
    ledger::segments::AllocatorRules,
    offers,
    plans::{Agreed, CHANGED, Conditions, MemoryState, Moment},
};
use vramscope_protocol::{
    MIB, action::StepKind, action_kind::ActionKind, holder::HolderKind, holder_id::HolderId, map::Segment,
};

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
            let plan = plan_action(
                action,
                &named,
                Agreed { root: &|at| at != refused, stale_pointers: true },
                &now,
                Moment::Chosen,
            )
            .unwrap();
            let mut listed: Vec<_> = plan.losses.iter().map(|loss| loss.id.clone()).collect();
            let mut touched: Vec<_> = plan.tasks.iter().flat_map(|task| task.holders.clone()).collect();
            touched.retain(|id| *id != HolderId::Garbage);
            listed.sort();
            touched.sort();
            let mut expected: Vec<_> =
                (0..heap.roots.len()).filter(|at| goes(*at)).map(|at| id_of(kind(at), at)).collect();
            expected.sort();
            assert_eq!(listed, expected);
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
    let plan = plan_action(
        ActionKind::Drop,
        &Roots::from_iter([0]),
        Agreed { root: &|_| false, stale_pointers: false },
        &one_holder(HolderKind::Variable),
        Moment::Chosen,
    )
    .unwrap();
    let drop = &plan.tasks.last().unwrap().step;
    assert_eq!((drop.step, drop.skipped.as_deref()), (StepKind::Drop, Some(CHANGED)));
}

#[test]
fn what_would_not_be_safe_is_refused_and_names_the_way_forward() {
    let refusal = |action, now: &MemoryState| {
        plan_action(action, &Roots::from_iter([0]), Agreed::EVERYTHING, now, Moment::Chosen).err().unwrap().detail
    };
    assert!(refusal(ActionKind::Drop, &one_holder(HolderKind::SignalHandler)).contains("cannot be dropped"));
    assert!(refusal(ActionKind::Kill, &one_holder(HolderKind::Variable)).contains("`vramscope kill`"));
    let conditions = Conditions { graphs: true, ..Conditions::default() };
    let beside_graph = MemoryState { conditions, ..one_holder(HolderKind::Variable) };
    assert!(refusal(ActionKind::Compact, &beside_graph).contains("Delete the graph first"));
}

#[test]
fn clearing_stored_errors_is_predicted_to_free_what_nothing_else_reaches() {
    let (mut random, mut freed_any) = (fastrand::Rng::with_seed(3), 0);
    for _ in 0..3000 {
        let mut heap = RandomHeap::new(&mut random);
        heap.roots.iter_mut().for_each(|root| root.0 = HolderKind::Variable);
        let (cut, kept): (Vec<_>, Vec<_>) = heap.edges.iter().partition(|_| random.u8(..4) == 0);
        let mut input = heap::Heap { error_variables: cut, ..heap.heap() };
        input.roots.push(Root { id: HolderId::StoredErrors, weak: true, ..Root::default() });
        let now = MemoryState { search: heap::attribute(input, &[], 0, &Numbered), ..MemoryState::default() };
        let before = heap.reached(|_| true);
        heap.edges = kept;
        let expected: u64 = before.difference(&heap.reached(|_| true)).map(|one| size_of(*one)).sum();
        let mut holders = now.search.ranked();
        offers::advise(&mut holders, &now, Moment::Chosen);
        let live = holders.iter().filter(|holder| holder.kind != HolderKind::Garbage);
        assert_eq!(live.flat_map(|it| &it.best_remedy).map(|remedy| remedy.size_bytes).sum::<u64>(), expected);
        freed_any += usize::from(expected > 0);
    }
    assert!(freed_any > 100);
}

#[test]
fn what_a_moment_would_skip_is_neither_lost_nor_advised() {
    let mut now = one_holder(HolderKind::Output);
    now.search.bindings[0].aftermath.finalizers.insert("Run".into(), 1);
    for (moment, is_freed) in [(Moment::Chosen, true), (Moment::Blocked, false), (Moment::Aside, false)] {
        let plan = plan_action(ActionKind::Reclaim, &Roots::default(), Agreed::EVERYTHING, &now, moment).unwrap();
        let mut holders = now.search.ranked();
        offers::advise(&mut holders, &now, moment);
        let includes: Vec<_> = plan.losses.iter().flat_map(|loss| loss.includes.clone()).collect();
        assert_eq!(includes, Vec::from_iter(is_freed.then_some("the finalizer of a Run")));
        assert_eq!(holders[0].best_remedy.is_some(), is_freed);
    }
}

#[test]
fn a_name_that_live_code_has_is_refused_by_drop_and_left_by_reset() {
    let mut now = one_holder(HolderKind::Variable);
    now.search.bindings[0].looked_up_by = Some("finish()".into());
    let plan = |action| plan_action(action, &Roots::from_iter([0]), Agreed::EVERYTHING, &now, Moment::Chosen);
    assert!(plan(ActionKind::Drop).err().unwrap().detail.contains("finish() may still use"));
    assert_eq!(plan(ActionKind::Reset).unwrap().losses, []);
}
