//! Decides how a whole holder lets go.
//!
//! A name of the user's is deleted, unless live code could still look it up. A library's name always stays. Its value may
//! have a call of its own that frees the memory: an error, a function's cache, a figure.

use pyo3::{exceptions::PyBaseException, prelude::*, types::PyDict};
use rustc_hash::FxHashSet;
use vramscope_analysis::{
    heap::{
        Removal, Root,
        graph::Node,
        path::{Hop, render},
        still_looked_up,
    },
    lookups::Name,
};
use vramscope_probe::Activity;
use vramscope_protocol::holder_id::HolderId;

use super::{
    changes::{Change, Changes, Cut, Effect, Entry, Way},
    containers::{self, Container},
    edits::ITERATED,
    raw::{self, Getter, Object},
    roots::{Rooted, Slot},
    walk::Walk,
};

const FIGURES: &str = "matplotlib._pylab_helpers.Gcf.figs";
/// Of tables inside a table.
const MAX_DEPTH: usize = 8;
const IN_LIBRARY: &str =
    "A library may still need this, so it was kept. To remove a single entry, give that entry's name.";
const IMPLICIT: &str = "This is a method, or an attribute that a base class may use without naming it.";

/// Sets what a request could do to the root, which has these slots.
pub fn judge<'py>(walk: &Walk<'_, 'py>, rooted: &Rooted<'py>, root: &mut Root, slots: &[Slot<'py>]) {
    let Some(slot) = slots.first() else { return };
    let binding = &mut root.binding;
    if let HolderId::Cache(function) = &root.id {
        let name = function.rsplit('.').next().unwrap_or_default();
        binding.removal = Removal::InPlace(root.name.clone());
        binding.looked_up_by = (binding.is_users && walk.is_running())
            .then(|| rooted.lookups(walk).user_of_global(name))
            .flatten()
            .map(Into::into);
        return;
    }
    let (HolderId::Variable(_) | HolderId::Global(_), Some(namespace)) = (&root.id, walk.namespaces.get(&slot.parent))
    else {
        return;
    };
    let is_variable = matches!(root.id, HolderId::Variable(_));
    binding.is_users = is_variable || namespace.is_users(walk.context);
    let is_notebooks = is_variable || namespace.module.as_ref().is_none_or(|own| own.is(&walk.context.variables));
    let name = slot.key.as_ref().and_then(raw::text).unwrap_or_default();
    if binding.is_users && (walk.is_running() || !is_notebooks) {
        let lookups = rooted.lookups(walk);
        let user = match &namespace.class {
            _ if is_variable => lookups.user_of(Name::Variable(&name, raw::address(&walk.context.variables))),
            Some(_) => lookups.user_of(Name::Attribute(&name)),
            None => lookups.user_of_global(&name),
        };
        binding.looked_up_by = user.map(Into::into);
    }
    if walk.query.activity == Activity::Interrupted {
        let library = (!binding.is_users).then_some("its library");
        binding.offload_refusal = binding.looked_up_by.as_deref().or(library).map(still_looked_up);
    }
    binding.removal = if cut_error(walk, rooted, slot.value).is_some() {
        Removal::InPlace(format!("the traceback of {}", root.name))
    } else if root.id.key() == Some(FIGURES) {
        Removal::InPlace("the open figures that hold memory, as by plt.close()".into())
    } else if binding.is_users {
        if is_variable || is_plain_data(walk, slot) { Removal::Whole } else { Removal::Refused(IMPLICIT.into()) }
    } else {
        match only_entry(walk, rooted, slot.value).filter(|_| !walk.is_running()) {
            Some((_, change)) if walk.node(&change.target).is_some_and(|table| rooted.is_iterated(walk, table)) => {
                Removal::Refused(ITERATED.into())
            }
            Some((hops, _)) => Removal::LibraryEntry(format!("{}, which is removed", render(&root.name, &hops))),
            None => Removal::Refused(IN_LIBRARY.into()),
        }
    };
}

/// The calls that make the root let go, as `judge` chose.
pub fn changes<'py>(
    walk: &Walk<'_, 'py>,
    rooted: &Rooted<'py>,
    id: &HolderId,
    removal: &Removal,
    slots: &[Slot<'py>],
) -> Changes<'py> {
    let change = |slot: &Slot<'py>| {
        let value = &walk.objects[slot.value as usize];
        let all_references = |node: Node| walk.successors(node).map(move |to| (node, to));
        let by_name = |way| {
            let entry =
                Entry { key: slot.key.clone()?, value: Some(value.clone()), cut: Cut::one(slot.parent, slot.value) };
            Some(vec![Change { way, effect: Effect::Deleted, target: slot.container.clone(), entries: vec![entry] }])
        };
        match (id, removal) {
            (HolderId::Output(_), _) => by_name(Way::ForgetOutput),
            (HolderId::Traceback, _) => by_name(Way::ForgetError),
            (HolderId::Task(_), _) => {
                let chain = rooted.task_chains.get(&slot.value)?;
                Some(vec![Change::whole(Way::Cancel, &slot.container, chain.iter().copied().flat_map(all_references))])
            }
            (HolderId::Cache(_), _) => {
                Some(vec![Change::whole(Container::of(walk, value)?.way(), value, all_references(slot.value))])
            }
            (_, Removal::Whole) => by_name(Way::Unbind),
            (_, Removal::LibraryEntry(_)) => Some(vec![only_entry(walk, rooted, slot.value)?.1]),
            _ if id.key() == Some(FIGURES) => {
                let entries = holding_entries(walk, rooted, value).into_iter().map(|(_, entry)| entry).collect();
                Some(vec![Change { way: Way::CloseFigures, effect: Effect::Removed, target: value.clone(), entries }])
            }
            _ => cut_error(walk, rooted, slot.value),
        }
    };
    // IPython's copies of a variable all have one value.
    let has_several = *removal == Removal::Whole || matches!(id, HolderId::Cache(_));
    Changes(slots.iter().take(if has_several { usize::MAX } else { 1 }).filter_map(change).flatten().collect())
}

/// False for what is used without its name being loaded: a method, or an attribute that a base class may read.
fn is_plain_data<'py>(walk: &Walk<'_, 'py>, slot: &Slot<'py>) -> bool {
    let bases = walk.classes.mro.get(&slot.container).filter(|_| !slot.container.is_instance_of::<PyDict>());
    bases.is_none_or(|bases| raw::items(&bases).count() <= 2)
        && walk.classes.definition(&walk.objects[slot.value as usize], "__get__").is_none()
}

/// Each with its place.
fn holding_entries<'py>(walk: &Walk<'_, 'py>, rooted: &Rooted, table: &Object<'py>) -> Vec<(usize, Entry<'py>)> {
    let holds = |(_, entry): &(usize, Entry)| entry.cut.targets().any(|to| rooted.holds[to as usize]);
    containers::entries(walk, table).into_iter().enumerate().filter(holds).collect()
}

/// The one entry that has all of a table's memory, in the innermost table that has only one such, and the way there.
fn only_entry<'py>(walk: &Walk<'_, 'py>, rooted: &Rooted, node: Node) -> Option<(Vec<Hop>, Change<'py>)> {
    let (mut hops, mut found, mut object) = (Vec::new(), None, walk.objects[node as usize].clone());
    let is_table = |kind: &Container| {
        matches!(kind, Container::Mapping | Container::Wrapper | Container::Sequence | Container::Set)
    };
    while let Some(kind) = Container::of(walk, &object).filter(is_table) {
        let table = kind.tables(&object).pop()?;
        let [(at, entry)] = <[_; 1]>::try_from(holding_entries(walk, rooted, &table)).ok()?;
        let is_wanted: Vec<_> = (0..=at).map(|place| place == at).collect();
        hops.extend(containers::hops(walk, &table, &is_wanted).pop().map(|(_, hop)| hop));
        object = entry.value.clone().unwrap_or_else(|| entry.key.clone());
        found = Some(Change { way: kind.way(), effect: Effect::Removed, target: table, entries: vec![entry] });
        // A table that has itself.
        if hops.len() > MAX_DEPTH {
            return None;
        }
    }
    Some((hops, found?))
}

/// `None` unless it is an error that holds memory only through its traceback, and those of the errors before it.
fn cut_error<'py>(walk: &Walk<'_, 'py>, rooted: &Rooted, node: Node) -> Option<Vec<Change<'py>>> {
    if !walk.objects[node as usize].is_instance_of::<PyBaseException>() {
        return None;
    }
    let class = walk.context.modules.py().get_type::<PyBaseException>();
    let (mut changes, mut open, mut seen) = (Vec::new(), vec![node], FxHashSet::from_iter([node]));
    while let Some(node) = open.pop() {
        let error = &walk.objects[node as usize];
        let part = |name| walk.node(&Getter::new(&class, name).ok()?.get(error)?);
        let (traceback, linked) = (part("__traceback__"), ["__context__", "__cause__"].map(part));
        let is_expected =
            |held: Node| !rooted.holds[held as usize] || traceback == Some(held) || linked.contains(&Some(held));
        if !walk.successors(node).all(is_expected) {
            return None;
        }
        changes.push(Change::whole(Way::CutTraceback, error, traceback.map(|to| (node, to))));
        open.extend(linked.into_iter().flatten().filter(|other| rooted.holds[*other as usize] && seen.insert(*other)));
    }
    Some(changes)
}
