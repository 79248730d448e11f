//! What a search found, and the questions that actions ask of it.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{
    advice::{Tip, View},
    holder::{Holder, HolderKind},
    problem::{Problem, Result},
    text,
};

use super::allocations::Allocation;

/// What is remembered of a root beside its `Holder`.
#[derive(Clone, Debug, Default)]
pub struct Binding {
    /// It has an object that the question did not show.
    pub is_changed: bool,
    /// Whether `reset` drops it.
    pub resettable: bool,
    /// Whether it is in code that the user wrote, and so can change.
    pub is_users: bool,
    /// Whether code that goes on running after the action loads its name.
    pub is_in_use: bool,
    pub removal: Removal,
}

/// How a root lets go.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Removal {
    /// Its name is deleted, or it is forgotten or cleared, as its kind says.
    #[default]
    Whole,
    /// Code uses its name. So the name stays, and what holds memory is taken out of its value. The text says what.
    InPlace(String),
    /// It is a part of a holder, which a request named. The text says what becomes of it.
    Part(String),
    /// Its library is asked to let go. The text says what that costs.
    Resource(String),
    /// No way is known that leaves the code which uses it working.
    Unsafe,
}

#[derive(Clone, Debug, Default)]
pub struct SearchResult {
    /// The roots, then the joint entries.
    pub holders: Vec<Holder>,
    /// One for each root.
    pub bindings: Vec<Binding>,
    /// In address order.
    pub allocations: Vec<Allocation>,
    /// Sets of roots, each in order.
    pub(super) sets: Vec<Vec<usize>>,
    /// For each text of the request that is not just a holder's name: the root that stands for that part.
    pub parts: FxHashMap<String, Result<usize>>,
    /// What was left out of those parts, and why.
    pub notes: Vec<String>,
    /// Some memory is in a dictionary with weak keys, which lets go of it when a key dies.
    pub has_weak_keys: bool,
    /// A thread, other than the main one, that is in code which may use a tensor.
    pub other_thread: Option<String>,
    pub incomplete: Option<String>,
    pub seconds: f64,
}

/// Some of the roots, as indexes into `SearchResult::holders`.
pub type Roots = FxHashSet<usize>;

impl SearchResult {
    pub fn roots(&self, wanted: impl Fn(&Holder, &Binding) -> bool) -> Roots {
        let holding = |at: &usize| self.holders[*at].reachable_bytes > 0;
        (0..self.bindings.len()).filter(holding).filter(|at| wanted(&self.holders[*at], &self.bindings[*at])).collect()
    }

    pub fn of_kind(&self, kind: HolderKind) -> Roots {
        self.roots(|holder, _| holder.kind == kind)
    }

    /// The roots that `typed` names: by id, by name or as a part. A joint entry names all of its members.
    pub fn named(&self, typed: &str) -> Result<Roots> {
        let typed = typed.trim();
        let holding = || self.holders.iter().filter(|holder| holder.reachable_bytes > 0);
        let found = match self.parts.get(typed) {
            Some(Ok(root)) => return Ok(Roots::from_iter([*root])),
            // A path that goes through a function, or names several, is its holder's name in a list.
            Some(Err(problem)) => holding()
                .find(|holder| holder.path == typed && (typed.contains(" → ") || typed.contains(" + ")))
                .filter(|holder| holder.droppable || holder.offloadable)
                .ok_or_else(|| self.explain_missing(typed, problem))?,
            None => (holding().find(|holder| holder.kind == HolderKind::Variable && holder.name == typed))
                .or_else(|| holding().find(|holder| holder.id == typed))
                .or_else(|| holding().find(|holder| holder.name == typed || holder.path == typed))
                .ok_or_else(|| self.explain_missing(typed, &holds_nothing(typed)))?,
        };
        Ok(self.roots(|holder, _| holder.id == found.id || found.shared_by.contains(&holder.id)))
    }

    fn explain_missing(&self, typed: &str, problem: &Problem) -> Problem {
        let stopped = |why| {
            Problem::not_found(format!("The search stopped short before it found {:?}. {why}", text::clip(typed, 80)))
        };
        self.incomplete.as_ref().filter(|_| problem.is_not_found()).map_or_else(|| problem.clone(), stopped)
    }

    /// The allocations that go when `roots` let go.
    pub fn freed_by<'a>(&'a self, roots: &Roots) -> impl Iterator<Item = &'a Allocation> + use<'a> {
        let gone: Vec<bool> = self.sets.iter().map(|set| set.iter().all(|root| roots.contains(root))).collect();
        self.allocations.iter().filter(move |allocation| gone[allocation.set])
    }

    /// The allocations that `roots` reach, each with whether it can be offloaded. One cannot if an array outside
    /// `roots` is on it, because the two would silently stop sharing their values.
    pub fn reached_by(&self, roots: &Roots) -> Vec<(&Allocation, bool)> {
        let touches = |set: usize| self.sets[set].iter().any(|root| roots.contains(root));
        let is_garbage = |set: usize| self.sets[set].iter().all(|root| self.holders[*root].kind == HolderKind::Garbage);
        let whole = |a: &Allocation| a.movable && a.array_sets.iter().all(|set| touches(*set) || is_garbage(*set));
        self.allocations.iter().filter(|a| touches(a.set)).map(|a| (a, whole(a))).collect()
    }

    /// The start and the end of each piece of memory that one of `roots` reaches, in order.
    pub fn ranges_held_by(&self, roots: &Roots) -> Vec<(u64, u64)> {
        let held = self.allocations.iter().filter(|allocation| self.is_held_by(allocation, roots));
        let mut ranges: Vec<_> = held.flat_map(|one| one.addresses().map(|at| (at, at + one.piece_bytes()))).collect();
        ranges.sort_unstable();
        ranges
    }

    /// Whether one of `roots` reaches the allocation.
    pub fn is_held_by(&self, allocation: &Allocation, roots: &Roots) -> bool {
        self.sets[allocation.set].iter().any(|root| roots.contains(root))
    }

    pub fn in_use_bytes(&self) -> u64 {
        self.holders.iter().map(|holder| holder.retained_bytes - holder.outside_bytes).sum()
    }

    /// The holders of anything, largest first.
    pub fn ranked(&self) -> Vec<Holder> {
        let mut holders: Vec<_> = self.holders.iter().filter(|holder| holder.reachable_bytes > 0).cloned().collect();
        holders.sort_by(|a, b| {
            (b.retained_bytes, b.reachable_bytes, &a.id).cmp(&(a.retained_bytes, a.reachable_bytes, &b.id))
        });
        holders
    }
}

pub(super) fn holds_nothing(typed: &str) -> Problem {
    let typed = text::clip(typed, 80);
    Problem::not_found(format!("{typed:?} holds no memory on this device."))
        .with_tip(Tip::show(View::Holders, "lists those that do."))
}
