//! Turns a holder's tree into the rows that people see. A row's label, figure and remedies are about one object.

use vramscope_protocol::{
    action_kind::ActionKind,
    holder::{Part, Remedy},
    holder_id::HolderId,
    text::clip,
};

use super::{
    parts::RemedyFinder,
    path::{Hop, MAX_PATH, in_full, render},
    tree::Row,
};

const ACTIONS: [ActionKind; 4] = [ActionKind::Swap, ActionKind::Clear, ActionKind::Drop, ActionKind::Offload];

fn takes_away(remedy: &Remedy) -> bool {
    matches!(remedy.action, ActionKind::Clear | ActionKind::Drop)
}

#[derive(Clone, Copy)]
pub struct RowWriter<'a> {
    pub root: usize,
    pub id: &'a HolderId,
    /// How the root is shown, and how it is typed.
    pub name: &'a str,
    pub typed: &'a str,
    pub finder: Option<&'a RemedyFinder<'a>>,
    /// Whether the rows' figures have weights in them. If not, no row offers to take any.
    pub counts_weights: bool,
}

impl RowWriter<'_> {
    /// Those that take no more than a row's figure has.
    fn remedies(&self, actions: &[ActionKind], hops: &[Hop], size_bytes: u64) -> Vec<Remedy> {
        let remedy = |action: &ActionKind| {
            // Every item of a container is its contents.
            let of_container = hops.strip_suffix(&[Hop::Every]).filter(|_| *action == ActionKind::Clear);
            let at = |hops: &[Hop]| self.finder?.remedy(*action, self.root, self.typed, &in_full("", hops));
            at(hops).or_else(|| at(of_container?))
        };
        // A swap loses nothing, so it also moves what the part shares with other holders, which the figure leaves out.
        let is_within = |it: &Remedy| it.size_bytes <= size_bytes || it.action == ActionKind::Swap;
        let fits = |it: &Remedy| is_within(it) && (it.keeps_weights || self.counts_weights);
        actions.iter().filter_map(remedy).filter(fits).collect()
    }

    /// What works on the root's own value.
    pub fn of_root(&self, size_bytes: u64) -> Vec<Remedy> {
        self.remedies(&[ActionKind::Clear], &[], size_bytes)
    }

    /// Whether the row's path means its objects and no others.
    fn is_exact(&self, row: &Row) -> bool {
        let path = in_full("", &row.hops);
        row.only.as_ref().is_none_or(|only| self.finder.is_some_and(|it| it.names_exactly(self.root, &path, only)))
    }

    fn retained_bytes(&self, hops: &[Hop]) -> Option<u64> {
        self.finder?.retained_bytes(self.root, &in_full("", hops))
    }

    /// The hops with one index made `[*]`, where the memory goes only once that index's siblings let go too. Hooks that
    /// one call put on every layer are like that.
    pub fn widened(&self, row: &Row) -> Vec<Hop> {
        let is_shared = |_: &usize| self.retained_bytes(&row.hops).is_some_and(|bytes| bytes < row.size_bytes);
        let inner = &row.hops[..row.hops.len().saturating_sub(1)];
        let indexes = (0..inner.len()).filter(|at| matches!(inner[*at], Hop::Index(_)) && row.only.is_none());
        let mut wider =
            indexes.filter(is_shared).map(|at| [&row.hops[..at], &[Hop::Every], &row.hops[at + 1..]].concat());
        wider.find(|hops| self.retained_bytes(hops) == Some(row.size_bytes)).unwrap_or_else(|| row.hops.clone())
    }

    pub fn part(&self, row: &Row) -> Part {
        let (is_exact, hops) = (self.is_exact(row), self.widened(row));
        let shown = |hop: &Hop| if *hop == Hop::Every && !is_exact { Hop::Others } else { hop.clone() };
        let path = (is_exact && !hops.contains(&Hop::Skip)).then(|| in_full("", &hops));
        let mut parts = self.parts(&row.rows, row.hops.len());
        parts.extend(row.rest.map(|(count, size_bytes)| Part {
            path: format!("{count} more"),
            size_bytes,
            count: 1,
            ..Part::default()
        }));
        Part {
            id: path.as_ref().map(|path| format!("{}{path}", self.id)),
            path: render(self.name, &hops.iter().map(shown).collect::<Vec<_>>()),
            size_bytes: row.size_bytes,
            retained_bytes: path.as_ref().and_then(|_| self.retained_bytes(&hops)),
            remedies: path.map(|_| self.remedies(&ACTIONS, &hops, row.size_bytes)).unwrap_or_default(),
            count: row.count,
            parts,
        }
    }

    /// The rows under one whose path has `above` hops.
    pub fn parts(&self, rows: &[Row], above: usize) -> Vec<Part> {
        rows.iter().map(|row| self.under_nearest_editable(row, above)).collect()
    }

    /// Nothing can be taken out of a tuple or a closure. So such a row goes under one for the nearest object that can
    /// be deleted, if that object has all of the row's memory and no other.
    pub fn under_nearest_editable(&self, row: &Row, above: usize) -> Part {
        let part = self.part(row);
        let deletes = |remedies: &[Remedy]| remedies.iter().any(takes_away);
        if deletes(&part.remedies) || part.id.is_none() || row.only.is_some() {
            return part;
        }
        let ends = (above + 1..row.hops.len()).rev().filter(|end| !row.hops[end - 1].is_silent());
        let mut outer = ends.map(|end| (&row.hops[..end], self.remedies(&ACTIONS, &row.hops[..end], row.size_bytes)));
        let is_same_memory =
            |it: &Remedy| it.action == ActionKind::Swap || (it.size_bytes == row.size_bytes && it.keeps_weights);
        match outer.find(|(_, remedies)| deletes(remedies)).filter(|(_, all)| all.iter().all(is_same_memory)) {
            Some((hops, remedies)) => Part {
                id: Some(format!("{}{}", self.id, in_full("", hops))),
                path: render(self.name, hops),
                size_bytes: row.size_bytes,
                retained_bytes: Some(row.size_bytes),
                remedies,
                count: if hops.contains(&Hop::Every) { row.count } else { 1 },
                parts: vec![part],
            },
            None => part,
        }
    }

    /// One row for all of a model's weights or gradients. `ending` names them in a path.
    pub fn group(&self, what: &str, ending: &str, model: &[Hop], row: &Row) -> Part {
        let path = format!("{}{ending}", in_full("", model));
        let mut top = self.part(row);
        let remedy = |action| self.finder?.remedy(action, self.root, self.typed, &path);
        let leaves_a_model = |remedy: &Remedy| remedy.keeps_weights || !takes_away(remedy);
        let is_same_place = render(self.name, model) == top.path;
        Part {
            id: Some(format!("{}{path}", self.id)),
            path: clip(&format!("{what} of {}", render(self.name, model)), MAX_PATH - 1),
            size_bytes: row.size_bytes,
            retained_bytes: self.finder.and_then(|finder| finder.retained_bytes(self.root, &path)),
            remedies: ACTIONS.into_iter().filter_map(remedy).filter(leaves_a_model).collect(),
            count: 1,
            parts: if is_same_place { std::mem::take(&mut top.parts) } else { vec![top] },
        }
    }
}
