//! The roots that have no name in the program: stored errors' variables, garbage, and what native code holds.

use pyo3::prelude::*;
use rustc_hash::FxHashSet;
use vramscope_analysis::heap::{
    graph::{Graph, Node},
    path::Hop,
};
use vramscope_protocol::holder_id::HolderId;

use super::Rooted;
use crate::search::{context::Identity, cycles, errors::FinishedFrame, kinds::Role, names, raw, walk::Walk};

const STORED_ERRORS: &str = "the local variables inside stored errors. The errors and their messages stay";

impl<'py> Rooted<'py> {
    /// Adds the root for the frames that are to be cleared. With `spares_finalizers`, those whose variables have one stay.
    /// It returns whether any did.
    pub fn add_stored_errors(&mut self, spares_finalizers: bool) -> bool {
        let count = self.error_frames.len();
        let variables =
            |frames: &[FinishedFrame]| frames.iter().flat_map(|frame| frame.variables.clone()).collect::<Vec<_>>();
        if spares_finalizers && !self.error_frames.is_empty() {
            let survivors = self.lifetimes.survivors(&variables(&self.error_frames));
            let owners =
                self.lifetimes.owners_of(self.lifetimes.dying_finalizers(&survivors), |node| !survivors.has(node));
            self.error_frames.retain(|frame| !owners.contains(&frame.node));
        }
        self.heap.error_variables = variables(&self.error_frames);
        self.heap.error_variables.retain(|(_, value)| self.holds[*value as usize]);
        if !self.error_frames.is_empty() {
            let at = self.root(Identity { id: HolderId::StoredErrors, name: STORED_ERRORS.into() });
            self.heap.roots[at].weak = true;
        }
        self.error_frames.len() < count
    }

    pub(super) fn add_finalized_garbage(&mut self, walk: &Walk<'_, 'py>) {
        let finalizers = self.lifetimes.dead_finalizers();
        if finalizers.is_empty() {
            return;
        }
        let name = "uncollected garbage with finalizers".into();
        let at = self.root(Identity { id: HolderId::GarbageWithFinalizers, name });
        self.heap.roots[at].binding.aftermath = self.lifetimes.describe(walk, finalizers.iter().copied());
        self.finalized_garbage = self.lifetimes.dead_owners_of(finalizers);
        // An object's own dictionary is named through that object.
        let dictionaries: FxHashSet<_> = self
            .finalized_garbage
            .iter()
            .filter_map(|node| walk.node(raw::attributes(&walk.objects[*node as usize])?.as_any()))
            .collect();
        let holding =
            self.finalized_garbage.iter().filter(|it| self.holds[**it as usize] && !dictionaries.contains(it));
        self.heap.roots[at].entries =
            holding.map(|node| (names::entry(walk, &walk.objects[*node as usize]), *node)).collect();
    }

    /// An object that no root reaches, and that has more references than the walk saw, is held from native code.
    /// It returns whether each object is garbage that leads to an array.
    pub(super) fn add_native(&mut self, walk: &Walk<'_, 'py>, holds: &[bool]) -> Vec<bool> {
        let mut unreached = holds.to_vec();
        let graph = Graph::new(holds.len(), self.heap.edges.iter().copied());
        let entries = self.heap.roots.iter().flat_map(|root| &root.entries).map(|(_, node)| *node);
        // A cache is a root that is not in `holds`, so the flood starts behind each entry as well.
        let starts: Vec<Node> = entries.flat_map(|node| graph.successors(node).iter().copied().chain([node])).collect();
        graph.flood(starts, |node| std::mem::take(&mut unreached[node as usize]));
        let mut native = Vec::new();
        for node in (0..holds.len() as Node).filter(|node| unreached[*node as usize]) {
            let object = &walk.objects[node as usize];
            // From 3.12 on, a running frame tells the value of a shared variable, and not its cell.
            let is_frames_cell = object.get_type().is(&walk.context.types.cell)
                && graph.successors(node).iter().any(|value| walk.locals.iter().any(|local| local.node == *value));
            if !is_frames_cell && walk.is_held_natively(node) {
                self.add_native_root(walk, node);
                native.push(node);
            }
        }
        graph.flood(native, |node| std::mem::take(&mut unreached[node as usize]));
        let (loose, held): (Vec<_>, _) =
            cycles::tensors(walk, &self.heap.edges, &unreached).into_iter().partition(|(_, is_loose)| *is_loose);
        for (node, _) in &held {
            self.add_native_root(walk, *node);
        }
        graph.flood(held.iter().map(|(node, _)| *node), |node| std::mem::take(&mut unreached[node as usize]));
        for (node, _) in loose.into_iter().filter(|(node, _)| unreached[*node as usize]) {
            let name = "cycles through autograd graphs".into();
            let function = walk.successors(node).find(|next| walk.autograd_nodes.contains(next));
            let hop = function.map_or(Hop::Hidden, |function| names::entry(walk, &walk.objects[function as usize]));
            self.add(Identity { id: HolderId::AutogradCycles, name }, hop, node);
            self.autograd_cycles.push(node);
        }
        self.has_garbage = unreached.contains(&true);
        unreached
    }

    fn add_native_root(&mut self, walk: &Walk<'_, 'py>, node: Node) {
        let object = &walk.objects[node as usize];
        let id = HolderId::Native(names::title(walk, object));
        let identity = Identity { id, name: "held from native code".into() };
        let at = self.add(identity, names::entry(walk, object), node);
        self.heap.roots[at].weak = !matches!(walk.role(node), Role::Plain | Role::Class);
    }
}
