//! Turns a request into steps, each with the bytes that it will free. Nothing here touches the process.
//!
//! A prediction plays the step through on the map: its blocks are marked free, and the allocator's rule says what
//! could then be returned.

use rustc_hash::FxHashSet;

use crate::{
    action::{ActionKind, Loss, Step, StepKind},
    heap::{AUTOGRAD_CYCLES, Allocation, Removal, Roots, SearchResult},
    holder::{Holder, HolderKind},
    ledger::Unknown,
    map::{Block, Segment},
    problem::{Problem, Result},
    repack::repack,
    text,
};

/// The id of what `compact` loses.
pub const POINTERS: &str = "pointers";

/// Why a step is skipped. None names a variable, since events quote them to those who may only look.
pub const CHANGED: &str = "It is new or has changed since the question. Ask again.";
pub const GONE: &str = "It no longer holds memory.";
pub const NOT_FOUND: &str = "The search stopped short before it found it.";
const SHARED: &str = "Other holders have the same container or memory. Drop them together.";
/// A row names so many of the things that its drop takes.
const MAX_LOSSES_NAMED: usize = 12;

/// What the libraries say about themselves, beside their memory.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    /// A CUDA graph exists. It may point at any storage or workspace.
    pub graphs: bool,
    pub process_group: bool,
    /// Some library has a cache whose size it does not tell.
    pub hidden_caches: bool,
    /// The sizes that cuBLAS workspaces have.
    pub workspace_sizes: Vec<u64>,
    /// The addresses of proven orphans, in order.
    pub orphans: Vec<u64>,
    /// Why `cached` may promise too much.
    pub cache_doubts: Vec<String>,
    /// Why no call may be made that waits for PyTorch's allocator while it holds the GIL.
    pub lock_hazard: Option<String>,
}

/// The state of the devices that an action is for.
#[derive(Default)]
pub struct MemoryState {
    /// One list for each device. The `cpu` device has none.
    pub segments: Vec<Vec<Segment>>,
    pub cached_bytes: u64,
    /// Rows that could not be read. There are no segments then.
    pub unknown: Option<Unknown>,
    pub search: SearchResult,
    pub conditions: Conditions,
}

/// A step, with what it applies to.
pub struct Task {
    pub step: Step,
    /// The ids of the holders to let go of.
    pub holders: Vec<String>,
    /// The allocations to move or free. Of a container that stays, only the entries that lead to these go.
    pub addresses: Vec<u64>,
}

#[derive(Default)]
pub struct Plan {
    pub tasks: Vec<Task>,
    pub losses: Vec<Loss>,
    pub notes: Vec<String>,
}

impl Plan {
    pub fn predicted_bytes(&self) -> u64 {
        self.tasks.iter().filter(|task| task.step.skipped.is_none()).filter_map(|task| task.step.predicted_bytes).sum()
    }

    /// Gives each step the prediction that was agreed to, and keeps in sight a step that has nothing left to take.
    pub fn keep_predictions(&mut self, agreed: &[Step], search: &SearchResult) {
        for task in &mut self.tasks {
            let same = agreed.iter().find(|step| step.step == task.step.step);
            task.step.predicted_bytes = same.map_or(Some(0), |step| step.predicted_bytes);
        }
        for (at, step) in agreed.iter().enumerate() {
            if self.tasks.iter().all(|task| task.step.step != step.step) {
                let step = Step { skipped: Some(why_missing(search).into()), ..step.clone() };
                self.tasks.insert(at.min(self.tasks.len()), Task { step, holders: Vec::new(), addresses: Vec::new() });
            }
        }
    }
}

fn why_missing(search: &SearchResult) -> &'static str {
    if search.incomplete.is_some() { NOT_FOUND } else { GONE }
}

/// The holders of which `action` may take something.
pub fn concerned(action: ActionKind, named: Roots, search: &SearchResult) -> Roots {
    match action {
        ActionKind::Reclaim => search.roots(|holder, _| holder.kind.is_history()),
        ActionKind::Reset => search.roots(|holder, binding| holder.kind.is_history() || binding.resettable),
        _ => named,
    }
}

/// Plans `action`. `named` are the holders that the request names. Only holders that are `agreed` to are touched.
pub fn plan(action: ActionKind, named: &Roots, agreed: &dyn Fn(usize) -> bool, now: &MemoryState) -> Result<Plan> {
    let (plan, let_go, gone) = Default::default();
    let mut planner = Planner { now, agreed, plan, forgets_history: action == ActionKind::Reset, let_go, gone };
    let first = planner.add(StepKind::EmptyCache, now.unknown.is_none().then_some(now.cached_bytes));
    let doubts = now.unknown.iter().map(|unknown| &unknown.reason).chain(&now.conditions.cache_doubts);
    first.step.note = doubts.cloned().reduce(|before, doubt| format!("{before} {doubt}"));
    if action != ActionKind::EmptyCache {
        let garbage = now.search.of_kind(HolderKind::Garbage);
        let cycles = garbage.iter().map(|at| now.search.holders[*at].id.clone()).filter(|id| id == AUTOGRAD_CYCLES);
        planner.release(StepKind::Collect, garbage.clone()).holders = cycles.collect();
    }
    match action {
        ActionKind::EmptyCache => {}
        ActionKind::Reclaim => planner.reclaim(),
        ActionKind::Reset => {
            planner.lose(StepKind::Reset, &now.search.roots(|_, binding| binding.resettable));
            planner.reclaim();
        }
        ActionKind::Drop => {
            if let Some(holder) = named.iter().map(|at| &now.search.holders[*at]).find(|holder| !holder.droppable) {
                return Err(Problem::refused(format!("`{}` cannot be dropped. {}", holder.name, remedy(holder, ""))));
            }
            planner.lose(StepKind::Drop, named);
            planner.name_sharers(named);
        }
        ActionKind::Offload => planner.offload(named)?,
        ActionKind::Compact => planner.compact()?,
        ActionKind::Park | ActionKind::Wake | ActionKind::Kill => {
            return Err(Problem::invalid(format!("That is done from outside. Run `vramscope {}`.", action.command())));
        }
    }
    for task in planner.plan.tasks.iter_mut().filter(|task| matches!(task.step.step, StepKind::Drop | StepKind::Reset))
    {
        task.addresses = planner.gone.iter().copied().collect();
        task.addresses.sort_unstable();
    }
    if now.conditions.graphs && matches!(action, ActionKind::Drop | ActionKind::Offload | ActionKind::Reset) {
        planner.plan.notes.push("A CUDA graph exists. Do not replay it if it uses one of these tensors.".into());
    }
    if let Some(thread) = now.search.other_thread.as_ref().filter(|_| action == ActionKind::Offload) {
        planner
            .plan
            .notes
            .push(format!("The {thread} is running. What it writes to these tensors during the move is lost."));
    }
    planner.plan.notes.extend(now.search.incomplete.iter().map(|why| format!("The search stopped short. {why}")));
    Ok(planner.plan)
}

/// The command that frees a holder's memory. `how` goes before an action's name, as `%vram `.
pub fn remedy(holder: &Holder, how: &str) -> String {
    match holder.kind {
        HolderKind::Garbage | HolderKind::Workspace | HolderKind::Orphan => format!("`{how}reclaim` frees it."),
        HolderKind::NoObject => format!("`{how}reclaim` frees it if it is in a library's cache."),
        _ if holder.droppable => {
            format!("`{how}drop {}` frees it.{}", holder.id, drop_warning(holder).unwrap_or_default())
        }
        _ if holder.offloadable => format!("`{how}offload {}` moves its tensors to host RAM.", holder.id),
        _ => holder.prevention.as_ref().map_or("Only its owner can free it.".into(), |line| format!("Run: {line}")),
    }
}

/// What a holder's drop takes, where that is not just what its row shows. It starts with a space.
pub fn drop_warning(holder: &Holder) -> Option<String> {
    let losses = &holder.drop_losses;
    let is_plain = |loss: &Loss| holder.kind.is_history() || (loss.what == holder.path && holder.shared_by.is_empty());
    let describe = |loss: &Loss| format!("{} ({})", loss.what, text::maybe_size(loss.size_bytes));
    let more = losses.len().checked_sub(MAX_LOSSES_NAMED).filter(|more| *more > 0);
    let more = more.map(|more| format!("and {more} more, which a dry run lists"));
    let named: Vec<_> = losses.iter().take(MAX_LOSSES_NAMED).map(describe).chain(more).collect();
    (!losses.iter().all(is_plain)).then(|| format!(" You would lose {}.", named.join(", ")))
}

struct Planner<'a> {
    now: &'a MemoryState,
    agreed: &'a dyn Fn(usize) -> bool,
    plan: Plan,
    /// Whether stored errors and outputs will let go too, in a later step.
    forgets_history: bool,
    /// The roots that have let go, and the allocations that are gone, after the steps so far.
    let_go: Roots,
    gone: FxHashSet<u64>,
}

impl<'a> Planner<'a> {
    fn add(&mut self, kind: StepKind, predicted: Option<u64>) -> &mut Task {
        self.plan.tasks.push(Task { step: Step::new(kind, predicted), holders: Vec::new(), addresses: Vec::new() });
        self.plan.tasks.last_mut().expect("just pushed")
    }

    /// Marks allocations as gone, and returns how much more can then be given to the driver.
    fn free(&mut self, allocations: impl Iterator<Item = &'a Allocation>) -> u64 {
        let segments = || self.now.segments.iter().flatten();
        let returnable = |gone: &FxHashSet<u64>| -> u64 {
            segments().map(|segment| segment.returnable_bytes(|block| gone.contains(&block.address))).sum()
        };
        let mapped: FxHashSet<u64> = segments().flat_map(|s| &s.blocks).map(|block| block.address).collect();
        let arenas: Vec<&str> =
            segments().filter(|s| s.address == 0 && s.pinned).map(|segment| &*segment.library).collect();
        let before = returnable(&self.gone);
        let fresh = allocations.filter(|allocation| self.gone.insert(allocation.address));
        let unmapped = fresh.filter(|a| !mapped.contains(&a.address) && !arenas.contains(&&*a.library));
        let direct: u64 = unmapped.map(|allocation| allocation.size_bytes).sum();
        direct + returnable(&self.gone) - before
    }

    fn release(&mut self, kind: StepKind, roots: Roots) -> &mut Task {
        self.let_go.extend(roots);
        let predicted = self.free(self.now.search.freed_by(&self.let_go));
        // Without segments, nothing tells whether a freed block can be returned.
        self.add(kind, (self.now.unknown.is_none() || predicted == 0).then_some(predicted))
    }

    /// Puts on the list of losses those of `roots` that were agreed to, and returns them.
    fn list(&mut self, roots: &Roots, what: impl Fn(&Holder) -> String) -> Vec<usize> {
        let holders = &self.now.search.holders;
        let mut roots: Vec<usize> = roots.iter().copied().collect();
        roots.sort_by_key(|at| (std::cmp::Reverse(holders[*at].reachable_bytes), *at));
        let (listed, spared): (Vec<usize>, _) = roots.iter().partition(|at| (self.agreed)(**at));
        self.plan.losses.extend(listed.iter().map(|at| &holders[*at]).map(|holder| Loss {
            id: holder.id.clone(),
            what: what(holder),
            size_bytes: Some(holder.reachable_bytes),
        }));
        if !spared.is_empty() {
            let names = self.names(spared.into_iter());
            self.plan.notes.push(format!("Left alone, as new or changed since the question: {names}. Ask again."));
        }
        listed
    }

    fn names(&self, roots: impl Iterator<Item = usize>) -> String {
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

    fn lose(&mut self, kind: StepKind, roots: &Roots) {
        let shared = self.shared(roots);
        let free: Roots = roots.difference(&shared).copied().collect();
        let listed = self.list(&free, |holder| holder.drop_losses.first().map_or("", |loss| &loss.what).into());
        if !shared.is_empty() {
            self.plan.notes.push(format!("Left alone: {}. {SHARED}", self.names(shared.iter().copied())));
        }
        if listed.is_empty() && (kind == StepKind::Drop || !roots.is_empty()) {
            let why = match (roots.is_empty(), free.is_empty()) {
                (true, _) => why_missing(&self.now.search),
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

    fn unexplained_bytes(&self) -> u64 {
        let search = &self.now.search;
        search.of_kind(HolderKind::NoObject).iter().map(|at| search.holders[*at].retained_bytes).sum()
    }

    fn name_sharers(&mut self, named: &Roots) {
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

    fn clear_workspaces(&mut self) {
        let workspaces = self.now.search.of_kind(HolderKind::Workspace);
        if self.now.conditions.graphs {
            self.add(StepKind::ClearWorkspaces, Some(0)).step.skipped = Some("A CUDA graph may point at them.".into());
        } else if let Some(hazard) = &self.now.conditions.lock_hazard {
            self.add(StepKind::ClearWorkspaces, Some(0)).step.skipped = Some(hazard.clone());
        } else if !self.now.conditions.workspace_sizes.is_empty() {
            self.release(StepKind::ClearWorkspaces, workspaces);
        }
    }

    fn reclaim(&mut self) {
        let MemoryState { search, conditions, segments, .. } = self.now;
        self.lose(StepKind::Forget, &search.roots(|holder, _| holder.kind.is_history()));
        if !segments.is_empty() {
            self.clear_workspaces();
            let unknown = conditions.hidden_caches || self.unexplained_bytes() > 0;
            let step = &mut self.add(StepKind::ClearCaches, (!unknown).then_some(0)).step;
            step.note = match conditions.graphs {
                true => Some("PyTorch's FFT plans and autocast cache stay, as a CUDA graph may use them.".into()),
                false if conditions.lock_hazard.is_some() => Some("PyTorch's caches stay, for the same reason.".into()),
                false => unknown.then(|| "The libraries do not tell the size of these caches.".into()),
            };
        }
        let listed = self.list(&search.of_kind(HolderKind::Orphan), |holder| holder.name.clone());
        if let Some(at) = listed.first() {
            let (task, orphans) = (self.release(StepKind::FreeOrphans, Roots::from_iter([*at])), &search.holders[*at]);
            (task.holders, task.addresses) = (vec![orphans.id.clone()], orphans.blocks.clone());
        }
    }

    fn offload(&mut self, named: &Roots) -> Result<()> {
        let MemoryState { search, conditions, unknown, .. } = self.now;
        if let Some((hazard, thread)) = conditions.lock_hazard.as_ref().zip(search.other_thread.as_ref()) {
            return Err(Problem::refused(format!("{hazard} The {thread} could be allocating. Let it finish first.")));
        }
        let listed = self.list(named, |holder| format!("{}: its tensors move to the CPU", holder.name));
        let (moving, staying): (Vec<_>, Vec<_>) =
            search.reached_by(&listed.iter().copied().collect()).into_iter().partition(|(_, whole)| *whole);
        let predicted = self.free(moving.iter().map(|(allocation, _)| *allocation));
        let skipped = match (named.is_empty(), listed.is_empty()) {
            _ if !moving.is_empty() => None,
            (true, _) => Some(why_missing(search)),
            (_, true) => Some(CHANGED),
            _ => Some("None of its memory can move: it is not PyTorch's alone, or another holder has a view of it."),
        };
        if skipped.is_some() {
            self.plan.losses.clear();
        }
        let task = self.add(StepKind::Offload, unknown.is_none().then_some(predicted));
        task.holders = listed.iter().map(|at| search.holders[*at].id.clone()).collect();
        task.addresses = moving.iter().map(|(allocation, _)| allocation.address).collect();
        task.step.skipped = skipped.map(Into::into);
        task.step.note = (!staying.is_empty()).then(|| {
            let bytes = text::size(staying.iter().map(|(allocation, _)| allocation.size_bytes).sum());
            format!(
                "{bytes} stay: they are not PyTorch's alone, or another holder has a view of them. Name that one too."
            )
        });
        Ok(())
    }

    fn compact(&mut self) -> Result<()> {
        let MemoryState { search, conditions, segments, .. } = self.now;
        if let Some(hazard) = &conditions.lock_hazard {
            return Err(Problem::refused(format!("{hazard} Use `drop` or `offload`.")));
        }
        if conditions.graphs || conditions.process_group {
            let (what, fix) = match conditions.graphs {
                true => ("A CUDA graph", "Delete the graph first"),
                false => ("A process group", "Call torch.distributed.destroy_process_group() first"),
            };
            return Err(Problem::refused(format!(
                "{what} exists, and may point at the tensors that would move. {fix}, or start the program with \
                 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )));
        }
        if let Some(thread) = &search.other_thread {
            return Err(Problem::refused(format!(
                "The {thread} is running, and may use a tensor while it moves. Let it finish first."
            )));
        }
        self.clear_workspaces();
        // Another thread may use its tensors at any moment.
        let busy = search.roots(|holder, _| holder.kind == HolderKind::Thread && holder.id != "thread:main");
        let movable = search.allocations.iter().filter(|a| a.movable && !search.is_held_by(a, &busy));
        let movable: FxHashSet<u64> = movable.map(|allocation| allocation.address).collect();
        let is_gone = |block: &Block| self.gone.contains(&block.address);
        let plans: Vec<_> = segments.iter().map(|s| repack(s, is_gone, |b| movable.contains(&b.address))).collect();

        let moved: u64 = plans.iter().map(|plan| plan.moved_bytes).sum();
        let task = self.add(StepKind::Compact, Some(plans.iter().map(|plan| plan.freed_bytes).sum()));
        task.holders = vec![POINTERS.into()];
        task.addresses = plans.into_iter().flat_map(|plan| plan.addresses).collect();
        if moved > 0 {
            let what = "Raw pointers, such as a saved data_ptr(), into the tensors that move".into();
            self.plan.losses.push(Loss { id: POINTERS.into(), what, size_bytes: Some(moved) });
        } else {
            task.step.skipped = Some("Moving what can be moved would free nothing.".into());
        }
        Ok(())
    }
}
