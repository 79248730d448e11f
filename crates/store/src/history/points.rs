//! Timelines in tiers. Each tier keeps the lowest, the highest and the last point of every step, for a while.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, Row, params};
use vramscope_protocol::{
    Time,
    timeline::{Point, thin},
};

use super::{milliseconds, seconds};

const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;
/// Each tier's step, and for how long it is kept. The last is kept until the size limit, so a clock that jumps ahead
/// cannot wipe it.
pub const TIERS: [(f64, f64); 4] = [(1.0, HOUR / 2.0), (30.0, DAY), (300.0, 8.0 * DAY), (HOUR, f64::INFINITY)];
/// A view has about this many steps, each of up to three points.
const VIEW_STEPS: f64 = 500.0;

const SELECT: &str = "SELECT time, total, in_use, cached, stranded, unclaimed, context, swapped FROM points";

fn point(row: &Row) -> rusqlite::Result<Point> {
    let bytes = |at| row.get::<_, Option<i64>>(at).map(|bytes| bytes.map(|bytes| bytes as u64));
    Ok(Point {
        time: seconds(row.get(0)?),
        total_bytes: bytes(1)?,
        in_use_bytes: bytes(2)?,
        cached_bytes: bytes(3)?,
        stranded_bytes: bytes(4)?,
        unclaimed_bytes: bytes(5)?,
        context_bytes: bytes(6)?,
        swapped_bytes: bytes(7)?,
    })
}

pub fn insert(connection: &Connection, tier: usize, series: i64, points: &[Point]) -> Result<()> {
    let mut insert =
        connection.prepare_cached("INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
    for point in thin(points, TIERS[tier].0) {
        let signed = |bytes: Option<u64>| bytes.map(|bytes| bytes as i64);
        let ([a, b, c, d, e], total) = (point.rows().map(signed), signed(point.total_bytes));
        let swapped = signed(point.swapped_bytes);
        insert.execute(params![tier as i64, series, milliseconds(point.time), total, a, b, c, d, e, swapped])?;
    }
    Ok(())
}

/// From `start` up to, but without, `end`.
pub fn between(connection: &Connection, tier: usize, series: i64, start: i64, end: i64) -> Result<Vec<Point>> {
    let mut select =
        connection.prepare_cached(&format!("{SELECT} WHERE tier = ? AND series = ? AND time >= ? AND time < ?"))?;
    Ok(select.query_map([tier as i64, series, start, end], point)?.collect::<Result<_, _>>()?)
}

/// Of each tier, the one point that `clause` picks.
fn of_each_tier(connection: &Connection, series: i64, time: i64, clause: &str) -> Result<Vec<Point>> {
    let mut select =
        connection.prepare_cached(&format!("{SELECT} WHERE tier = ? AND series = ? AND {clause} LIMIT 1"))?;
    let found = (0..TIERS.len() as i64).map(|tier| select.query_row([tier, series, time], point).optional());
    Ok(found.filter_map(Result::transpose).collect::<Result<_, _>>()?)
}

/// Each tier's `kept_from` and `rolled_to`.
pub fn marks(connection: &Connection) -> Result<Vec<(i64, i64)>> {
    let mut select = connection.prepare_cached("SELECT kept_from, rolled_to FROM tiers ORDER BY tier")?;
    Ok(select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<_, _>>()?)
}

/// The points that hold at some moment from `since` to `until`, as finely as a chart can show them.
pub fn view(connection: &Connection, series: i64, since: Time, until: Time) -> Result<Vec<Point>> {
    let by_time = |a: &Point, b: &Point| a.time.total_cmp(&b.time);
    let (mut start, end) = (milliseconds(since), milliseconds(until));
    let before = of_each_tier(connection, series, start, "time < ? ORDER BY time DESC")?.into_iter().max_by(by_time);
    if before.is_none() {
        let first = of_each_tier(connection, series, start, "time >= ? ORDER BY time")?.into_iter().min_by(by_time);
        start = first.map_or(end, |first| milliseconds(first.time));
    }
    let step = seconds(end.saturating_sub(start)) / VIEW_STEPS;
    let marks = marks(connection)?;
    let fine_enough = TIERS.iter().rposition(|tier| tier.0 <= step).unwrap_or(0);
    let old_enough = marks.iter().position(|(kept_from, _)| *kept_from <= start).unwrap_or(TIERS.len() - 1);
    let mut points = Vec::new();
    // What has not been rolled up yet comes from the tiers below.
    for tier in (0..=fine_enough.max(old_enough)).rev() {
        points.extend(between(connection, tier, series, start, end)?);
        start = points.last().map_or(start, |last| milliseconds(last.time) + 1);
    }
    Ok(before.into_iter().chain(thin(&points, step)).collect())
}
