//! Holders' figures and paths on random heaps, against brute force.

mod random_heap;

use std::collections::BTreeSet;

use random_heap::{RandomHeap, size_of};

fn bytes<'a>(allocations: impl IntoIterator<Item = &'a u64>) -> u64 {
    allocations.into_iter().map(|allocation| size_of(*allocation)).sum()
}

fn heaps() -> impl Iterator<Item = RandomHeap> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(move || RandomHeap::new(&mut random)).take(3000)
}

#[test]
fn a_holder_retains_what_is_unreachable_without_it_and_all_add_up() {
    for heap in heaps() {
        let search = heap.search();
        let alive = heap.reached(|_| true);
        for (at, holder) in search.holders.iter().enumerate().take(heap.roots.len()) {
            assert_eq!(holder.reachable_bytes, bytes(&heap.reached(|root| root == at)));
            assert_eq!(holder.retained_bytes, bytes(alive.difference(&heap.reached(|root| root != at))));
        }
        let all: BTreeSet<u64> = heap.arrays.iter().map(|array| array.1).collect();
        assert_eq!(search.in_use_bytes(), bytes(&all));
    }
}

#[test]
fn a_path_follows_real_references_by_a_shortest_way_towards_the_memory() {
    let mut longest = 0;
    for heap in heaps() {
        for (at, holder) in heap.search().holders.iter().enumerate().take(heap.roots.len()) {
            let distances = heap.distances(|root| root == at);
            let mut node = heap.roots[at].1;
            // A number past the last object is an allocation, where a path ends.
            let objects = holder.path.split(".n").skip(1).map(|number| number.parse().unwrap());
            for (steps, next) in (1..).zip(objects.take_while(|next: &u32| *next < heap.node_count)) {
                assert!(heap.edges.contains(&(node, next)), "{}: {:?}", holder.path, heap.edges);
                assert_eq!(distances[&next], steps, "{}: {:?}", holder.path, heap.edges);
                node = next;
                longest = longest.max(steps);
            }
            let from_end = RandomHeap {
                roots: vec![(holder.kind, node)],
                edges: heap.edges.clone(),
                arrays: heap.arrays.clone(),
                ..heap
            };
            assert!(bytes(&from_end.reached(|_| true)) >= holder.retained_bytes.div_ceil(2));
        }
    }
    assert!(longest >= 3);
}
