//! Turns a holder's tree into the rows that people see, each with its id and its remedies.

use vramscope_protocol::{
    action_kind::ActionKind,
    holder::{Part, Remedy},
    text::clip,
};

use super::{
    parts::RemedyFinder,
    path::{Hop, MAX_PATH, in_full, render},
    tree::Row,
};

pub struct RowWriter<'a> {
    pub root: usize,
    pub id: &'a str,
    /// How the root is shown, and how it is typed.
    pub name: &'a str,
    pub typed: &'a str,
    pub finder: Option<&'a RemedyFinder<'a>>,
}

impl RowWriter<'_> {
    fn remedy(&self, action: ActionKind, path: &str) -> Option<Remedy> {
        self.finder?.remedy(action, self.root, self.typed, path)
    }

    /// The row's path after `above` hops is its own. An action takes the longest piece of that on which it works.
    pub fn part(&self, row: &Row, above: Option<usize>) -> Part {
        let path = (!row.hops.contains(&Hop::Skip)).then(|| in_full("", &row.hops));
        let ends = (above.map_or(0, |above| above + 1)..=row.hops.len()).rev();
        let ends = ends.filter(|end| *end == 0 || !row.hops[end - 1].is_silent());
        let paths: Vec<_> = ends.map(|end| in_full("", &row.hops[..end])).collect();
        let remedy = |action| paths.iter().find_map(|path| self.remedy(action, path));
        let mut parts: Vec<_> = row.rows.iter().map(|below| self.part(below, Some(row.hops.len()))).collect();
        parts.extend(row.rest.map(|(count, size_bytes)| Part {
            path: format!("{count} more"),
            size_bytes,
            count: 1,
            ..Part::default()
        }));
        Part {
            id: path.as_ref().map(|path| format!("{}{path}", self.id)),
            path: render(self.name, &row.hops),
            size_bytes: row.size_bytes,
            retained_bytes: path.and_then(|path| self.finder?.retained_bytes(self.root, &path)),
            remedies: ACTIONS.into_iter().filter_map(remedy).collect(),
            count: row.count,
            parts,
        }
    }

    /// One row for all of a model's weights or gradients. `ending` names them in a path.
    pub fn group(&self, what: &str, ending: &str, model: &[Hop], row: &Row) -> Part {
        let path = format!("{}{ending}", in_full("", model));
        let mut top = self.part(row, Some(model.len()));
        let leaves_a_model = |remedy: &Remedy| remedy.keeps_weights || remedy.action == ActionKind::Offload;
        let is_same_place = render(self.name, model) == top.path;
        Part {
            id: Some(format!("{}{path}", self.id)),
            path: clip(&format!("{what} of {}", render(self.name, model)), MAX_PATH - 1),
            size_bytes: row.size_bytes,
            retained_bytes: self.finder.and_then(|finder| finder.retained_bytes(self.root, &path)),
            remedies: ACTIONS
                .into_iter()
                .filter_map(|action| self.remedy(action, &path))
                .filter(leaves_a_model)
                .collect(),
            count: 1,
            parts: if is_same_place { std::mem::take(&mut top.parts) } else { vec![top] },
        }
    }
}

/// The least loss first.
const ACTIONS: [ActionKind; 3] = [ActionKind::Clear, ActionKind::Drop, ActionKind::Offload];

/// The remedy that frees the most and takes no weights. Of equals, it is the first and the nearest to the holder.
pub fn best_remedy<'a>(own: &'a [Remedy], parts: &'a [Part]) -> Option<&'a Remedy> {
    let here = own.iter().filter(|remedy| remedy.keeps_weights && remedy.action != ActionKind::Offload);
    let below = parts.iter().filter_map(|part| best_remedy(&part.remedies, &part.parts));
    here.chain(below).min_by_key(|remedy| std::cmp::Reverse(remedy.size_bytes))
}
