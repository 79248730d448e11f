//! What a search found, and the questions that actions ask of it.

use std::collections::BTreeSet;

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{
    advice::{Tip, View},
    holder::{Holder, HolderKind, Loss},
    holder_id::HolderId,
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
    /// Live code that could still look its name up, as in `finish()`.
    pub looked_up_by: Option<String>,
    pub removal: Removal,
    /// Why `offload` is refused. A program that asks for it itself means to use the name afterwards.
    pub offload_refusal: Option<String>,
    /// The holder that it is a part of, if a request named it as a part.
    pub part_of: Option<HolderId>,
    /// It is known only for the roots that an action concerns.
    pub aftermath: Aftermath,
}

/// What else happens when a root lets go.
#[derive(Clone, Debug, Default)]
pub struct Aftermath {
    pub layers: usize,
    pub parameters: usize,
    pub queued_items: usize,
    /// The types of the objects whose finalizers would run, each with their number.
    pub finalizers: BTreeMap<String, usize>,
    /// Reference counts alone would not free all of it.
    pub has_cycle: bool,
}

/// So many types of finalizer are named.
const MAX_FINALIZERS: usize = 12;

impl Aftermath {
    /// As a confirmation lists it.
    pub fn describe(&self) -> Vec<String> {
        let counted = [(self.layers, "layer"), (self.parameters, "parameter"), (self.queued_items, "queued item")];
        let counted = counted.into_iter().filter(|(count, _)| *count > 0).map(|(count, noun)| text::count(count, noun));
        let finalizers = self.finalizers.iter().take(MAX_FINALIZERS).map(|(kind, count)| match count {
            1 => format!("the finalizer of a {kind}"),
            _ => format!("the finalizers of {count} {kind} objects"),
        });
        let more = self.finalizers.len().checked_sub(MAX_FINALIZERS).filter(|more| *more > 0);
        counted.chain(finalizers).chain(more.map(|more| format!("finalizers of {more} more types"))).collect()
    }
}

/// How a root lets go.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Removal {
    /// Its name is deleted, or it is forgotten or cancelled, as its kind says.
    #[default]
    Whole,
    /// Its name stays, and its value's own call takes out what holds memory. The text says what.
    InPlace(String),
    /// It is a library's table, of which one entry holds memory. A typed `drop` removes that entry, and none is offered.
    LibraryEntry(String),
    /// It is a part of a holder, which a request named. The text says what becomes of it.
    Part(String),
    /// Its library is asked to let go. The text says what that costs.
    Resource(String),
    /// The text says why it cannot let go.
    Refused(String),
}

impl Binding {
    /// Why `drop` of this holder is refused.
    pub fn refusal(&self, kind: HolderKind) -> Option<String> {
        match (&self.removal, &self.looked_up_by) {
            (Removal::Refused(why), _) => Some(why.clone()),
            _ if !kind.droppable() => Some("This holder has no name that could be deleted.".into()),
            (Removal::Whole, Some(code)) => Some(still_looked_up(code)),
            _ => None,
        }
    }

    /// What the holder's drop takes.
    pub fn loss(&self, holder: &Holder) -> Loss {
        let what = match &self.removal {
            Removal::InPlace(what) | Removal::LibraryEntry(what) | Removal::Part(what) | Removal::Resource(what) => {
                what.clone()
            }
            _ if holder.kind == HolderKind::Task => format!("{}, which is cancelled", holder.name),
            _ if holder.kind == HolderKind::Traceback => "%debug on the last error".into(),
            _ => holder.name.clone(),
        };
        let Aftermath { layers, parameters, queued_items, finalizers, .. } = &self.aftermath;
        // A model's layers are what its name means. Those that leave a model which stays are not.
        let changes_model = self.part_of.is_some() && layers + parameters > 0;
        Loss {
            id: holder.id.clone(),
            part_of: self.part_of.clone(),
            what,
            size_bytes: Some(holder.reachable_bytes + holder.swapped_bytes),
            includes: self.aftermath.describe(),
            is_beyond_request: changes_model
                || *queued_items > 0
                || !finalizers.is_empty()
                || matches!(self.removal, Removal::Resource(_) | Removal::LibraryEntry(_)),
        }
    }
}

/// `code` is the title of the code that has the name.
pub fn still_looked_up(code: &str) -> String {
    format!("The program is running, and {code} may still use that name.")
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
    /// For each set, the holder that retains its memory.
    pub(super) retainers: Vec<Option<usize>>,
    /// See `Linked::roots_with_weights`.
    pub(super) with_weights: Roots,
    /// By the name of each row that offers `swap`, the places of the allocations that would be chosen.
    pub swappable_parts: FxHashMap<String, Vec<usize>>,
    /// The root that stands for the variables in stored errors. Those errors' own holders are the ones that are listed.
    pub stored_errors: Option<usize>,
    /// Whether some garbage refers to an array.
    pub has_garbage: bool,
    /// Some stored errors' variables are not to be cleared, because of their finalizers.
    pub has_spared_frames: bool,
    /// The walk ended early, so an `aftermath` may lack finalizers.
    pub may_miss_finalizers: bool,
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

    pub fn root(&self, id: &HolderId) -> Option<usize> {
        self.holders[..self.bindings.len()].iter().position(|holder| holder.id == *id)
    }

    /// The holder or the joint entry whose figure has this allocation.
    pub fn retainer(&self, allocation: &Allocation) -> Option<&Holder> {
        Some(&self.holders[self.retainers[allocation.set]?])
    }

    /// What only the variables in stored errors keep alive.
    pub fn stored_error_bytes(&self) -> Option<u64> {
        Some(self.freed_by(&Roots::from_iter([self.stored_errors?])).map(|allocation| allocation.size_bytes).sum())
    }

    pub fn of_kind(&self, kind: HolderKind) -> Roots {
        self.roots(|holder, _| holder.kind == kind)
    }

    /// The roots that `typed` names: by id, by name or as a part. A joint entry names all of its members.
    pub fn named(&self, typed: &str) -> Result<Roots> {
        let typed = typed.trim();
        let swapped = self.roots_with_swapped_memory();
        let holds = |(at, holder): &(usize, &Holder)| {
            holder.reachable_bytes > 0 || holder.swapped_bytes > 0 || swapped.contains(at)
        };
        let holding = || self.holders.iter().enumerate().filter(holds).map(|(_, holder)| holder);
        let id = HolderId::from(typed);
        let found = match self.parts.get(typed) {
            Some(Ok(root)) => return Ok(Roots::from_iter([*root])),
            Some(Err(problem)) => holding()
                .find(|holder| holder.kind == HolderKind::Joint && (holder.name == typed || holder.path == typed))
                .filter(|_| typed.contains(" + "))
                .ok_or_else(|| self.explain_missing(typed, problem))?,
            None => (holding().find(|holder| holder.kind == HolderKind::Variable && holder.name == typed))
                .or_else(|| holding().find(|holder| holder.id == id))
                .or_else(|| holding().find(|holder| holder.name == typed))
                .ok_or_else(|| self.explain_missing(typed, &not_found(typed)))?,
        };
        let is_named = |(_, holder): &(usize, &Holder)| holder.id == found.id || found.shared_by.contains(&holder.id);
        let roots = self.holders[..self.bindings.len()].iter().enumerate();
        Ok(roots.filter(holds).filter(is_named).map(|(at, _)| at).collect())
    }

    fn roots_with_swapped_memory(&self) -> Roots {
        let swapped = self.allocations.iter().filter(|allocation| allocation.swapped_bytes > 0);
        let sets: FxHashSet<_> = swapped.map(|allocation| allocation.set).collect();
        sets.into_iter().flat_map(|set| &self.sets[set]).copied().collect()
    }

    /// The places of the allocations that `swap` takes for these roots. A kept loss reaches its model's weights through
    /// its graph, and those are left out.
    pub fn to_swap(&self, roots: &Roots) -> Vec<usize> {
        let takes_weights = !roots.is_disjoint(&self.with_weights);
        let reach = |set: &Vec<usize>| {
            (set.iter().any(|root| roots.contains(root)), set.iter().all(|root| roots.contains(root)))
        };
        let by_set: Vec<_> = self.sets.iter().map(reach).collect();
        let is_taken = |one: &Allocation| {
            let (is_reached, is_retained) = by_set[one.set];
            is_reached && (takes_weights || is_retained || !one.is_weight_or_gradient())
        };
        (0..self.allocations.len()).filter(|at| is_taken(&self.allocations[*at])).collect()
    }

    fn explain_missing(&self, typed: &str, problem: &Problem) -> Problem {
        let stopped = |why| {
            Problem::not_found(format!("The search ended early before it found {:?}. {why}", text::clip(typed, 80)))
        };
        self.incomplete.as_ref().filter(|_| problem.is_not_found()).map_or_else(|| problem.clone(), stopped)
    }

    /// The allocations that go when `roots` let go.
    pub fn freed_by<'a>(&'a self, roots: &Roots) -> impl Iterator<Item = &'a Allocation> + use<'a> {
        let gone: Vec<bool> = self.sets.iter().map(|set| set.iter().all(|root| roots.contains(root))).collect();
        let cuts_errors = self.stored_errors.is_some_and(|root| roots.contains(&root));
        let is_gone = move |one: &&Allocation| gone[one.set] || (cuts_errors && gone[one.set_without_errors]);
        self.allocations.iter().filter(is_gone)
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
        let mut ranges: Vec<_> =
            held.flat_map(|one| one.addresses().map(|at| (at, at + one.piece_bytes() + one.swapped_bytes))).collect();
        ranges.sort_unstable();
        ranges
    }

    /// Whether one of `roots` reaches the allocation.
    pub fn is_held_by(&self, allocation: &Allocation, roots: &Roots) -> bool {
        self.sets[allocation.set].iter().any(|root| roots.contains(root))
    }

    /// In order, the roots that reach any of these.
    pub fn holders_of<'a>(&self, allocations: impl Iterator<Item = &'a Allocation>) -> Vec<usize> {
        let roots: BTreeSet<_> = allocations.flat_map(|one| &self.sets[one.set]).copied().collect();
        roots.into_iter().collect()
    }

    pub fn in_use_bytes(&self) -> u64 {
        self.holders.iter().map(|holder| holder.retained_bytes - holder.outside_bytes).sum()
    }

    /// The holders of anything, largest first.
    pub fn ranked(&self) -> Vec<Holder> {
        let holding = self.holders.iter().filter(|holder| holder.reachable_bytes > 0 || holder.swapped_bytes > 0);
        let mut holders: Vec<_> = holding.cloned().collect();
        holders.sort_by(|a, b| {
            let size = |holder: &Holder| (holder.retained_bytes, holder.swapped_bytes, holder.reachable_bytes);
            (size(b), &a.id).cmp(&(size(a), &b.id))
        });
        holders
    }
}

/// For a name that is not known to exist.
pub fn not_found(typed: &str) -> Problem {
    missing(&format!("{:?} was not found among the holders on this device.", text::clip(typed, 80)))
}

pub fn missing(why: &str) -> Problem {
    Problem::not_found(why).with_tip(Tip::show(View::Holders, "lists the holders."))
}
