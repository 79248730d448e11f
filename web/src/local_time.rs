//! Times as the browser's time zone has them.

use vramscope_protocol::Time;

pub fn zone_offset() -> f64 {
    -60.0 * js_sys::Date::new_0().get_timezone_offset()
}

/// The local time, as exactly as `step` seconds call for.
pub fn clock(time: Time, step: f64) -> String {
    let date = js_sys::Date::new(&(time * 1000.0).into());
    match step {
        ..60.0 => format!("{:02}:{:02}:{:02}", date.get_hours(), date.get_minutes(), date.get_seconds()),
        ..86400.0 => format!("{:02}:{:02}", date.get_hours(), date.get_minutes()),
        _ => format!("{:02}-{:02}", date.get_month() + 1, date.get_date()),
    }
}

/// The local date and time, to the minute.
pub fn moment(time: Time) -> String {
    format!("{} {}", clock(time, 86400.0), clock(time, 60.0))
}
