//! The steps from which actions build their plans.
//!
//! A prediction plays the step through on the map: its blocks are marked free, and the allocator's rule says what
//! could then be returned.

use rustc_hash::FxHashSet;
use vramscope_protocol::{
    action::{Step, StepKind},
    holder::{Holder, HolderKind, Loss},
    text,
};

use super::{CHANGED, IN_USE, MemoryState, Plan, Task, why_missing};
use crate::{
    heap::{AUTOGRAD_CYCLES, Allocation, Removal, Roots},
    ledger::segments::AllocatorRules,
};

const SHARED: &str = "Other holders have the same container or memory. Drop them together.";

pub struct Planner<'a> {
    pub(crate) now: &'a MemoryState,
    agreed: &'a dyn Fn(usize) -> bool,
    pub(crate) plan: Plan,
    /// Whether stored errors and outputs will let go too, in a later step.
    pub(crate) forgets_history: bool,
    /// The roots that have let go, and the allocations that are gone, after the steps so far.
    let_go: Roots,
    pub(crate) gone: FxHashSet<u64>,
}

impl<'a> Planner<'a> {
    /// Every plan starts by returning what is cached already. Only holders that are `agreed` to are touched.
    pub(crate) fn new(now: &'a MemoryState, agreed: &'a dyn Fn(usize) -> bool) -> Self {
        let mut planner = Self {
            now,
            agreed,
            plan: Plan::default(),
            forgets_history: false,
            let_go: Roots::default(),
            gone: FxHashSet::default(),
        };
        let first = planner.add(StepKind::EmptyCache, now.unknown.is_none().then_some(now.cached_bytes));
        let doubts = now.unknown.iter().map(|unknown| &unknown.reason).chain(&now.conditions.cache_doubts);
        let is_estimate =
            now.conditions.no_segments.as_ref().map(|why| format!("{why} So the predictions are estimates."));
        let doubts = doubts.chain(&is_estimate);
        first.step.note = doubts.cloned().reduce(|before, doubt| format!("{before} {doubt}"));
        planner
    }

    pub(crate) fn collect_garbage(&mut self) {
        let search = &self.now.search;
        let garbage = search.of_kind(HolderKind::Garbage);
        let cycles =
            garbage.iter().map(|at| search.holders[*at].id.clone()).filter(|id| id == AUTOGRAD_CYCLES).collect();
        self.release(StepKind::Collect, garbage).holders = cycles;
    }

    pub(crate) fn warn_about_graphs(&mut self) {
        if self.now.conditions.graphs {
            self.plan.notes.push("A CUDA graph exists. Do not replay it if it uses one of these tensors.".into());
        }
    }

    pub(crate) fn finish(mut self) -> Plan {
        let gone = self.now.search.allocations.iter().filter(|allocation| self.gone.contains(&allocation.address));
        for task in self.plan.tasks.iter_mut().filter(|task| matches!(task.step.step, StepKind::Drop | StepKind::Reset))
        {
            task.addresses = gone.clone().flat_map(Allocation::addresses).collect();
        }
        self.plan.notes.extend(self.now.search.notes.clone());
        if let Some(why) = &self.now.search.incomplete {
            self.plan.notes.push(format!("The search stopped short. {why}"));
        }
        self.plan
    }

    pub(crate) fn add(&mut self, kind: StepKind, predicted: Option<u64>) -> &mut Task {
        self.plan.tasks.push(Task { step: Step::new(kind, predicted), holders: Vec::new(), addresses: Vec::new() });
        self.plan.tasks.last_mut().expect("just pushed")
    }

    /// Marks allocations as gone, and returns how much more can then be given to the driver.
    pub(crate) fn free(&mut self, allocations: impl Iterator<Item = &'a Allocation>) -> u64 {
        let segments = || self.now.segments.iter().flatten();
        let returnable = |gone: &FxHashSet<u64>| -> u64 {
            segments().map(|segment| segment.returnable_bytes(|block| gone.contains(&block.address))).sum()
        };
        let mapped: FxHashSet<u64> = segments().flat_map(|s| &s.blocks).map(|block| block.address).collect();
        let arenas: Vec<&str> =
            segments().filter(|s| s.address == 0 && s.pinned).map(|segment| &*segment.library).collect();
        // A library that has no memory of its own takes it from another, as PyTorch and CuPy can from RMM.
        let own: FxHashSet<&str> = segments().map(|segment| &*segment.library).collect();
        let is_in_arena = |library: &str| arenas.contains(&library) || (!arenas.is_empty() && !own.contains(library));
        let before = returnable(&self.gone);
        let fresh = allocations.filter(|allocation| self.gone.insert(allocation.address));
        let unmapped = fresh.filter(|a| !mapped.contains(&a.address) && !is_in_arena(&a.library));
        let direct: u64 = unmapped.map(|allocation| allocation.size_bytes).sum();
        direct + returnable(&self.gone) - before
    }

    pub(crate) fn release(&mut self, kind: StepKind, roots: Roots) -> &mut Task {
        self.let_go.extend(roots);
        let predicted = self.free(self.now.search.freed_by(&self.let_go));
        // Without segments, nothing tells whether a freed block can be returned.
        self.add(kind, (self.now.unknown.is_none() || predicted == 0).then_some(predicted))
    }

    /// Puts on the list of losses those of `roots` that were agreed to, and returns them.
    pub(crate) fn list(&mut self, roots: &Roots, what: impl Fn(&Holder) -> String) -> Vec<usize> {
        let holders = &self.now.search.holders;
        let mut roots: Vec<usize> = roots.iter().copied().collect();
        roots.sort_by_key(|at| (std::cmp::Reverse(holders[*at].reachable_bytes), *at));
        let (listed, spared): (Vec<usize>, _) = roots.iter().partition(|at| (self.agreed)(**at));
        self.plan.losses.extend(listed.iter().map(|at| &holders[*at]).map(|holder| Loss {
            id: holder.id.clone(),
            what: what(holder),
            size_bytes: Some(holder.reachable_bytes),
            is_beyond_request: !holder.kind.is_history(),
            ..Loss::default()
        }));
        if !spared.is_empty() {
            let names = self.names(spared.into_iter());
            self.plan.notes.push(format!("Left alone, as new or changed since the question: {names}. Ask again."));
        }
        listed
    }

    pub(crate) fn names(&self, roots: impl Iterator<Item = usize>) -> String {
        let names: Vec<_> = roots.map(|at| &*self.now.search.holders[at].name).collect();
        text::clip(&names.join(", "), 200)
    }

    /// Those of `roots` whose container would be emptied under a holder that stays, and so for no gain.
    fn shared(&self, roots: &Roots) -> Roots {
        let search = &self.now.search;
        let history = search.roots(|holder, _| holder.kind.is_history() && self.forgets_history);
        let going: Roots = roots.iter().copied().filter(|at| (self.agreed)(*at)).chain(history).collect();
        let going: Roots = going.union(&self.let_go).copied().collect();
        let is_shared = |at: &usize| {
            let own = Roots::from_iter([*at]);
            matches!(search.bindings[*at].removal, Removal::InPlace(_))
                && !search.freed_by(&going).any(|freed| search.is_held_by(freed, &own))
        };
        roots.iter().copied().filter(|at| (self.agreed)(*at)).filter(is_shared).collect()
    }

    /// Those of `roots` that running code needs. A container that it fills can lose its entries, if it is named.
    fn spare_in_use(&mut self, kind: StepKind, roots: &Roots) -> Roots {
        let search = &self.now.search;
        let is_needed = |at: &usize| {
            let binding = &search.bindings[*at];
            binding.is_in_use && (kind == StepKind::Reset || binding.removal == Removal::Unsafe)
        };
        let mut needed: Vec<usize> = roots.iter().copied().filter(is_needed).collect();
        needed.sort_unstable();
        if !needed.is_empty() {
            let names = self.names(needed.iter().copied());
            self.plan.notes.push(format!("Left alone, as running code still uses it: {names}."));
        }
        needed.into_iter().collect()
    }

    pub(crate) fn lose(&mut self, kind: StepKind, roots: &Roots) {
        let in_use = self.spare_in_use(kind, roots);
        let unused: Roots = roots.difference(&in_use).copied().collect();
        let shared = self.shared(&unused);
        let free: Roots = unused.difference(&shared).copied().collect();
        let listed = self.list(&free, |holder| holder.drop_losses.first().map_or("", |loss| &loss.what).into());
        if !shared.is_empty() {
            self.plan.notes.push(format!("Left alone: {}. {SHARED}", self.names(shared.iter().copied())));
        }
        if listed.is_empty() && (matches!(kind, StepKind::Drop | StepKind::Clear) || !roots.is_empty()) {
            let why = match (roots.is_empty(), free.is_empty()) {
                (true, _) => why_missing(&self.now.search),
                (false, true) if unused.is_empty() => IN_USE,
                (false, true) => SHARED,
                (false, false) => CHANGED,
            };
            self.add(kind, Some(0)).step.skipped = Some(why.into());
        } else if !listed.is_empty() {
            let ids = listed.iter().map(|at| self.now.search.holders[*at].id.clone()).collect();
            let unexplained = self.unexplained_bytes();
            let weakly = self
                .now
                .search
                .has_weak_keys
                .then(|| "It cannot be sized in full: a dictionary with weak keys may let go of more.".into());
            let task = self.release(kind, listed.into_iter().collect());
            task.holders = ids;
            task.step.note = (unexplained > 0)
                .then(|| {
                    format!(
                        "It cannot be sized in full: up to {} that has no Python object may go too.",
                        text::size(unexplained)
                    )
                })
                .or(weakly);
        }
    }

    pub(crate) fn name_sharers(&mut self, named: &Roots) {
        let search = &self.now.search;
        let ids: Vec<&String> = named.iter().map(|at| &search.holders[*at].id).collect();
        let joint = search.holders.iter().filter(|holder| holder.shared_by.iter().any(|id| ids.contains(&id)));
        let others: FxHashSet<&String> =
            joint.flat_map(|holder| &holder.shared_by).filter(|id| !ids.contains(id)).collect();
        if !others.is_empty() {
            let names = self.names(search.roots(|holder, _| others.contains(&holder.id)).into_iter());
            self.plan.notes.push(format!("Some of it stays, because it is shared with: {names}."));
        }
    }

    pub(crate) fn unexplained_bytes(&self) -> u64 {
        let search = &self.now.search;
        let unexplained = search.roots(|holder, _| matches!(holder.kind, HolderKind::NoObject | HolderKind::Shared));
        unexplained.iter().map(|at| search.holders[*at].retained_bytes).sum()
    }

    pub(crate) fn clear_workspaces(&mut self) {
        let workspaces = self.now.search.of_kind(HolderKind::Workspace);
        if self.now.conditions.graphs {
            self.add(StepKind::ClearWorkspaces, Some(0)).step.skipped = Some("A CUDA graph may point at them.".into());
        } else if let Some(hazard) = &self.now.conditions.lock_hazard {
            self.add(StepKind::ClearWorkspaces, Some(0)).step.skipped = Some(hazard.clone());
        } else if !self.now.conditions.workspace_sizes.is_empty() {
            self.release(StepKind::ClearWorkspaces, workspaces);
        }
    }
}
