//! Round numbers for a chart's axes.

use vramscope_protocol::Time;

/// The height of a size axis that holds `peak`, and the step between its lines.
pub fn size_axis(peak: u64) -> (u64, u64) {
    let peak = (peak + peak / 25).max(4 << 20);
    let step = peak.div_ceil(5).next_power_of_two();
    (peak.next_multiple_of(step / 2), step)
}

/// Round times from `start` to `end`, at most about `most` of them. `offset` is the time zone's, in seconds.
pub fn time_ticks(start: Time, end: Time, most: f64, offset: f64) -> (f64, Vec<Time>) {
    const STEPS: [f64; 15] = [1., 2., 5., 10., 15., 30., 60., 120., 300., 600., 1800., 3600., 10800., 21600., 86400.];
    let least = (end - start) / most;
    let step = STEPS.into_iter().find(|step| *step >= least).unwrap_or((least / 86400.0).ceil() * 86400.0);
    let first = ((start + offset) / step).ceil() * step - offset;
    (step, (0..).map(|count| first + f64::from(count) * step).take_while(|time| *time <= end).collect())
}

/// The least of 1, 2 and 5 times a power of ten that is at least `least`.
pub fn round_step(least: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power).find(|step| *step >= least).unwrap_or(10.0 * power)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_are_round() {
        assert_eq!(size_axis(37 << 30), (40 << 30, 8 << 30));
        assert_eq!(time_ticks(95.0, 215.0, 5.0, 0.0), (30.0, vec![120.0, 150.0, 180.0, 210.0]));
    }
}
