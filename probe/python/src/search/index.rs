//! Numbers the objects of a walk, and finds an object's number by its address in about ten bytes for each.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use vramscope_analysis::heap::graph::Node;

use super::raw::{self, Object};

pub struct Index(HashTable<Node>);

/// Objects that were made one after another lie side by side, and a walk meets them in that order. This keeps their
/// entries side by side too, which saves most cache misses. The table takes its tags from the highest bits.
fn hash(address: usize) -> u64 {
    const TAG: u64 = 0xff << 56;
    let place = FxBuildHasher.hash_one(address >> 12).wrapping_add((address as u64 & 0xfff) >> 4);
    (place & !TAG) | ((address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) & TAG)
}

impl Index {
    pub fn with_capacity(count: usize) -> Self {
        Self(HashTable::with_capacity(count))
    }

    pub fn find(&self, objects: &[Object], address: usize) -> Option<Node> {
        self.0.find(hash(address), |node| raw::address(&objects[*node as usize]) == address).copied()
    }

    /// The object's number. It is added to `objects` if it is new.
    pub fn add<'py>(&mut self, objects: &mut Vec<Object<'py>>, object: &Object<'py>) -> Node {
        let address = raw::address(object);
        self.find(objects, address).unwrap_or_else(|| {
            objects.push(object.clone());
            let node = (objects.len() - 1) as Node;
            self.0.insert_unique(hash(address), node, |node| hash(raw::address(&objects[*node as usize])));
            node
        })
    }
}
