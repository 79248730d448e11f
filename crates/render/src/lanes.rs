//! Lays named spans out over a timeline: an outer span above those inside it, and a crowd of thin ones as one bar.

use vramscope_protocol::Time;

/// Spans that are nested deeper would cover the chart, and are left out.
const MAX_LANES: usize = 4;
/// Thinner spans cannot be told apart or pointed at.
const THIN_PIXELS: f64 = 6.0;

/// One span, or several thin ones that follow each other.
#[derive(Clone, Debug, PartialEq)]
pub struct Bar {
    pub lane: usize,
    pub start: Time,
    pub end: Time,
    /// The first span's place among those that were given.
    pub first: usize,
    pub count: usize,
    /// Null where the spans' names differ.
    name: Option<String>,
}

impl Bar {
    pub fn label(&self) -> String {
        match (&self.name, self.count) {
            (Some(name), 1) => name.clone(),
            (Some(name), count) => format!("{name}, {count} times"),
            (None, count) => format!("{count} phases"),
        }
    }
}

pub fn bars<'a>(spans: impl IntoIterator<Item = (&'a str, Time, Time)>, pixel_seconds: f64) -> Vec<Bar> {
    let mut spans: Vec<_> = spans.into_iter().enumerate().collect();
    spans.sort_by(|(_, a), (_, b)| a.1.total_cmp(&b.1).then(b.2.total_cmp(&a.2)));
    let thin = THIN_PIXELS * pixel_seconds;
    let mut lanes: [Vec<Bar>; MAX_LANES] = Default::default();
    for (first, (name, start, end)) in spans {
        let is_thin = |bar: &Bar| bar.count > 1 || bar.end - bar.start < thin;
        // Ends are rounded down to a millisecond, so a last inner span may seem to start after its outer span's end.
        let is_past = |last: &Bar| last.end <= start && (last.end < end || is_thin(last));
        let Some(lane) = lanes.iter().position(|bars| bars.last().is_none_or(is_past)) else { continue };
        let joins = |last: &&mut Bar| end - start < thin && start - last.end < thin && is_thin(last);
        match lanes[lane].last_mut().filter(joins) {
            Some(last) => {
                last.name.take_if(|own| own != name);
                (last.end, last.count) = (end, last.count + 1);
            }
            None => lanes[lane].push(Bar { lane, start, end, first, count: 1, name: Some(name.into()) }),
        }
    }
    lanes.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inner_span_in_the_outer_spans_last_millisecond_stays_inside() {
        let laid = bars([("step", 9.0002, 9.0), ("epoch", 0.0, 9.0), ("test", 9.0009, 12.0)], 0.01);
        let lanes: Vec<_> = laid.iter().map(|bar| (bar.label(), bar.lane)).collect();
        assert_eq!(lanes, [("epoch".into(), 0), ("test".into(), 0), ("step".into(), 1)]);
    }

    #[test]
    fn an_outer_span_lies_above_its_inner_ones_which_are_joined_only_while_they_are_thin() {
        let steps = (0..400).map(|at| ("step", f64::from(at), f64::from(at) + 0.9));
        let spans: Vec<_> = steps.chain([("test", 400.0, 500.0), ("epoch", 0.0, 500.0)]).collect();
        let shown = |pixel_seconds| -> Vec<_> {
            bars(spans.clone(), pixel_seconds).iter().map(|bar| (bar.lane, bar.label())).collect()
        };
        assert_eq!(shown(1.0), [(0, "epoch".into()), (1, "step, 400 times".into()), (1, "test".into())]);
        assert_eq!(shown(0.01).len(), 402);
    }
}
