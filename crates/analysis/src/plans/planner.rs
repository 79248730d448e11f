//! The steps from which actions build their plans.
//!
//! A prediction plays the step through on the map: its blocks are marked free, and the allocator's rule says what
//! could then be returned.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;
use vramscope_protocol::{
    action::{Step, StepKind},
    advice::Tip,
    holder::{HolderKind, Loss},
    holder_id::HolderId,
    text,
};

use super::{Agreed, CHANGED, HAS_FINALIZER, IN_USE, MemoryState, Moment, Plan, Task, why_missing};
use crate::{
    heap::{Allocation, Removal, Roots, SearchResult},
    ledger::segments::AllocatorRules,
};

const SHARED: &str = "Other holders share the same container or memory. Drop them together.";
const CANNOT_TELL: &str = "The program is still running, and vramscope cannot tell whether it needs this.";
const FINALIZERS_WAIT: &str = "If the main thread is blocked, objects with a finalizer are kept.";

pub struct Planner<'a> {
    pub(crate) now: &'a MemoryState,
    moment: Moment,
    pub(crate) agreed: Agreed<'a>,
    pub(crate) plan: Plan,
    /// Whether stored errors and outputs will let go too, in a later step.
    pub(crate) forgets_history: bool,
    /// The roots that have let go, and the allocations that are gone, after the steps so far.
    let_go: Roots,
    pub(crate) gone: FxHashSet<u64>,
    /// What the step that is being planned has added to those and to the losses. It is taken back if that step is skipped.
    draft: Draft,
}

#[derive(Default)]
struct Draft {
    roots: Vec<usize>,
    allocations: Vec<usize>,
    losses: Vec<Loss>,
}

impl<'a> Planner<'a> {
    /// Every plan starts by returning what is cached already.
    pub(crate) fn new(now: &'a MemoryState, moment: Moment, agreed: Agreed<'a>) -> Self {
        let mut planner = Self {
            now,
            moment,
            agreed,
            plan: Plan::default(),
            forgets_history: false,
            let_go: Roots::default(),
            gone: FxHashSet::default(),
            draft: Draft::default(),
        };
        let first = planner.add(StepKind::EmptyCache, now.unknown.is_none().then_some(now.cached_bytes));
        let doubts = now.unknown.iter().map(|unknown| &unknown.reason).chain(&now.conditions.cache_doubts);
        let is_estimate =
            now.conditions.no_segments.as_ref().map(|why| format!("{why} So the predictions are estimates."));
        let doubts = doubts.chain(&is_estimate);
        first.step.note = doubts.cloned().reduce(|before, doubt| format!("{before} {doubt}"));
        planner
    }

    /// Unless `always`, the collector runs only if some garbage refers to an array, since it takes as long as a search.
    pub(crate) fn collect_garbage(&mut self, always: bool) {
        let search = &self.now.search;
        let collects = always || search.has_garbage;
        if search.may_miss_finalizers && self.moment == Moment::Blocked {
            self.add_unless(StepKind::Collect, Some(0), Some(HAS_FINALIZER.into()));
            return;
        }
        let mut going = search.of_kind(HolderKind::Garbage);
        if let Some(root) = search.root(&HolderId::GarbageWithFinalizers).filter(|_| collects) {
            let own = Roots::from_iter([root]);
            match (search.holders[root].reachable_bytes, self.moment) {
                (0, Moment::Blocked | Moment::Aside) => {}
                // The next collection would run these anyway, so they need no confirmation of their own.
                (0, _) => {
                    let finalizers = search.bindings[root].aftermath.describe().join(", ");
                    self.plan.notes.push(format!("Collecting garbage runs {finalizers}."));
                    going.insert(root);
                }
                _ => {
                    let allowed = self.spare_finalizers(&own);
                    if self.list(&allowed, |_| {}).is_empty() {
                        going.remove(&root);
                    }
                }
            }
        }
        let ids = going.iter().map(|at| search.holders[*at].id.clone()).collect();
        let task = self.release(StepKind::Collect, going);
        (task.holders, task.collects) = (ids, collects);
    }

    pub(crate) fn name_spared_frames(&mut self) {
        if self.now.search.has_spared_frames {
            self.plan.notes.push(format!("Left alone: some variables in stored errors. {HAS_FINALIZER}"));
        }
    }

    pub(crate) fn warn_about_graphs(&mut self) {
        if self.now.conditions.graphs {
            self.plan.notes.push("A CUDA graph exists. Do not replay it if it uses one of these tensors.".into());
        }
    }

    pub(crate) fn finish(mut self, is_deleting: bool) -> Plan {
        if is_deleting && self.now.is_running && !self.plan.losses.is_empty() {
            self.plan.warnings.push(Tip::say(CANNOT_TELL));
        }
        if self.plan.wants_main_thread && self.moment == Moment::Interrupted {
            self.plan.warnings.push(Tip::say(FINALIZERS_WAIT));
        }
        self.plan.notes.extend(self.now.search.notes.clone());
        if let Some(why) = &self.now.search.incomplete {
            self.plan.notes.push(format!("The search ended early. {why}"));
        }
        self.plan
    }

    /// Ends the step that is being planned. It is skipped if this is no moment for it.
    pub(crate) fn add(&mut self, kind: StepKind, predicted: Option<u64>) -> &mut Task {
        self.add_unless(kind, predicted, None)
    }

    /// The same, where there may be another reason to skip it.
    pub(crate) fn add_unless(&mut self, kind: StepKind, predicted: Option<u64>, reason: Option<String>) -> &mut Task {
        let Draft { roots, allocations, losses } = std::mem::take(&mut self.draft);
        let skipped = self.moment.forbids(kind, &self.now.conditions).or(reason);
        let mut task = Task::new(Step { skipped, ..Step::new(kind, predicted) });
        if task.step.skipped.is_some() {
            roots.iter().for_each(|root| _ = self.let_go.remove(root));
            allocations.iter().for_each(|at| _ = self.gone.remove(&self.now.search.allocations[*at].address));
        } else {
            task.frees = allocations;
            self.plan.losses.extend(losses);
        }
        self.plan.tasks.push(task);
        self.plan.tasks.last_mut().expect("just pushed")
    }

    /// Lists a loss of the step that is being planned.
    pub(crate) fn add_loss(&mut self, loss: Loss) {
        self.draft.losses.push(loss);
    }

    /// Marks allocations as gone, and returns how much more can then be given to the driver.
    pub(crate) fn free(&mut self, allocations: impl Iterator<Item = &'a Allocation>) -> u64 {
        let segments = || self.now.segments.iter().flatten();
        let returnable = |gone: &FxHashSet<u64>| -> u64 {
            segments().map(|segment| segment.returnable_bytes(|block| gone.contains(&block.address))).sum()
        };
        let mapped: FxHashSet<u64> = segments().flat_map(|s| &s.blocks).map(|block| block.address).collect();
        let is_in_arena = self.now.arena_test();
        let before = returnable(&self.gone);
        let fresh: Vec<_> = allocations.filter(|one| one.swapped_bytes == 0 && self.gone.insert(one.address)).collect();
        let place = |one: &&Allocation| self.now.search.allocations.partition_point(|it| it.address < one.address);
        self.draft.allocations.extend(fresh.iter().map(place));
        let unmapped = fresh.into_iter().filter(|a| !mapped.contains(&a.address) && !is_in_arena(&a.library));
        let direct: u64 = unmapped.map(|allocation| allocation.size_bytes).sum();
        direct + returnable(&self.gone) - before
    }

    pub(crate) fn release(&mut self, kind: StepKind, roots: Roots) -> &mut Task {
        self.draft.roots.extend(roots.into_iter().filter(|root| self.let_go.insert(*root)));
        let predicted = self.free(self.now.search.freed_by(&self.let_go));
        // Without segments, nothing tells whether a freed block can be returned.
        self.add(kind, (self.now.unknown.is_none() || predicted == 0).then_some(predicted))
    }

    /// Puts on the list of losses those of `roots` that were agreed to, and returns them. `amend` may reword each.
    pub(crate) fn list(&mut self, roots: &Roots, amend: impl Fn(&mut Loss)) -> Vec<usize> {
        let SearchResult { holders, bindings, .. } = &self.now.search;
        let mut roots: Vec<usize> = roots.iter().copied().collect();
        roots.sort_by_key(|at| (std::cmp::Reverse(holders[*at].reachable_bytes), *at));
        let (listed, spared): (Vec<usize>, _) = roots.iter().partition(|at| (self.agreed.root)(**at));
        for at in &listed {
            let mut loss = bindings[*at].loss(&holders[*at]);
            amend(&mut loss);
            self.add_loss(loss);
        }
        if !spared.is_empty() {
            let names = self.names(spared.into_iter());
            self.plan.notes.push(format!(
                "Left alone, because they are new or have changed since the confirmation: {names}. Try again."
            ));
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
        let going: Roots = roots.iter().copied().filter(|at| (self.agreed.root)(*at)).chain(history).collect();
        let going: Roots = going.union(&self.let_go).copied().collect();
        let is_shared = |at: &usize| {
            let own = Roots::from_iter([*at]);
            matches!(search.bindings[*at].removal, Removal::InPlace(_) | Removal::LibraryEntry(_))
                && search.holders[*at].kind != HolderKind::Cache
                && !search.freed_by(&going).any(|freed| search.is_held_by(freed, &own))
        };
        roots.iter().copied().filter(|at| (self.agreed.root)(*at)).filter(is_shared).collect()
    }

    /// Returns those of `roots` that are not `spared`, and says why the others were.
    fn spare(&mut self, roots: &Roots, why: &str, is_spared: impl Fn(usize) -> bool) -> Roots {
        let (mut spared, rest): (Vec<usize>, Vec<usize>) = roots.iter().partition(|at| is_spared(**at));
        if !spared.is_empty() {
            spared.sort_unstable();
            self.plan.notes.push(format!("Left alone: {}. {why}", self.names(spared.into_iter())));
        }
        rest.into_iter().collect()
    }

    /// Off the main thread, a finalizer could fail or be lost, as a SQLite commit is. PyCUDA leaks a buffer that dies there.
    fn spare_finalizers(&mut self, roots: &Roots) -> Roots {
        let (search, is_blocked) = (&self.now.search, self.moment == Moment::Blocked);
        let is_bound = |at: usize| {
            let own = Roots::from_iter([at]);
            search.allocations.iter().any(|one| one.library == "pycuda" && search.is_held_by(one, &own))
        };
        let may_be_bound = self.now.conditions.thread_bound.is_some();
        // A task ends on its own event loop.
        let has_finalizer = |at: usize| {
            search.holders[at].kind != HolderKind::Task
                && (!search.bindings[at].aftermath.finalizers.is_empty()
                    || search.may_miss_finalizers
                    || (may_be_bound && (is_bound(at) || search.stored_errors == Some(at))))
        };
        self.plan.wants_main_thread |= roots.iter().any(|at| has_finalizer(*at));
        let kinds: BTreeSet<_> = roots.iter().flat_map(|at| search.bindings[*at].aftermath.finalizers.keys()).collect();
        let kinds = kinds.into_iter().cloned().reduce(|before, kind| format!("{before}, {kind}"));
        let kinds = kinds.map(|kinds| format!(" Finalizers: {}.", text::clip(&kinds, 200))).unwrap_or_default();
        self.spare(roots, &format!("{HAS_FINALIZER}{kinds}"), |at| is_blocked && has_finalizer(at))
    }

    /// The variables in stored errors, if clearing them frees more than `history` does by letting go.
    pub(crate) fn stored_errors(&self, history: &Roots) -> Option<usize> {
        let search = &self.now.search;
        let mut going: Roots = self.let_go.union(history).copied().collect();
        let without = search.freed_by(&going).count();
        going.insert(search.stored_errors?);
        search.stored_errors.filter(|_| search.freed_by(&going).count() > without)
    }

    /// Has `roots` let go, as far as they may. `is_named` says which of them the request's own words mean.
    pub(crate) fn lose(&mut self, kind: StepKind, roots: &Roots, is_named: impl Fn(&HolderId) -> bool) {
        let search = &self.now.search;
        let is_checked = kind == StepKind::Reset;
        let unused = self.spare(roots, IN_USE, |at| is_checked && search.bindings[at].looked_up_by.is_some());
        let allowed = self.spare_finalizers(&unused);
        let shared = self.shared(&allowed);
        let free = self.spare(&allowed, SHARED, |at| shared.contains(&at));
        let listed = self.list(&free, |loss| {
            loss.is_beyond_request |= !is_named(&loss.id);
            if loss.id == HolderId::StoredErrors {
                loss.size_bytes = search.stored_error_bytes();
            }
        });
        if listed.is_empty() && (matches!(kind, StepKind::Drop | StepKind::Clear) || !roots.is_empty()) {
            let stages = [(roots, why_missing(search)), (&unused, IN_USE), (&allowed, HAS_FINALIZER), (&free, SHARED)];
            let why = stages.into_iter().find(|(left, _)| left.is_empty()).map_or(CHANGED, |(_, why)| why);
            self.add_unless(kind, Some(0), Some(why.into()));
        } else if !listed.is_empty() {
            let unexplained = self.now.unexplained_bytes();
            let doubt = match (unexplained, search.has_weak_keys) {
                (0, false) => None,
                (0, true) => Some("a dictionary with weak keys may release more".into()),
                _ => Some(format!("up to {} that has no Python object may also be freed", text::size(unexplained))),
            };
            let task = self.release(kind, listed.iter().copied().collect());
            task.holders = listed.iter().map(|at| search.holders[*at].id.clone()).collect();
            task.collects = listed.iter().any(|at| search.bindings[*at].aftermath.has_cycle);
            task.step.note = doubt.map(|doubt| format!("The exact size is unknown: {doubt}."));
        }
    }

    pub(crate) fn name_sharers(&mut self, named: &Roots) {
        let search = &self.now.search;
        let ids: Vec<&HolderId> = named.iter().map(|at| &search.holders[*at].id).collect();
        let joint = search.holders.iter().filter(|holder| holder.shared_by.iter().any(|id| ids.contains(&id)));
        let mut others: FxHashSet<&HolderId> =
            joint.flat_map(|holder| &holder.shared_by).filter(|id| !ids.contains(id)).collect();
        // A part's own holder says nothing, unless no other has that memory.
        let is_owner = |id: &&HolderId| named.iter().any(|at| search.bindings[*at].part_of.as_ref() == Some(*id));
        if !others.iter().all(is_owner) {
            others.retain(|id| !is_owner(id));
        }
        if !others.is_empty() {
            let names = self.names(search.roots(|holder, _| others.contains(&holder.id)).into_iter());
            self.plan.notes.push(format!("Some memory stays, because it is shared with: {names}."));
        }
    }

    pub(crate) fn clear_workspaces(&mut self) {
        let workspaces = self.now.search.of_kind(HolderKind::Workspace);
        if self.now.conditions.graphs {
            self.add_unless(StepKind::ClearWorkspaces, Some(0), Some("A CUDA graph may point at this memory.".into()));
        } else if let Some(hazard) = &self.now.conditions.lock_hazard {
            self.add_unless(StepKind::ClearWorkspaces, Some(0), Some(hazard.clone()));
        } else if !self.now.conditions.workspace_sizes.is_empty() {
            self.release(StepKind::ClearWorkspaces, workspaces);
        }
    }
}
