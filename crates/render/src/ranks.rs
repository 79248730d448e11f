//! A job's ranks side by side, for the terminal and for a page.

use maud::{Markup, html};
use vramscope_analysis::advice::ANY_SHELL;
use vramscope_analysis::ranks::{has_run_out, is_rank};
use vramscope_protocol::{
    ranks::{Difference, JobReport, PassedOver, RankReport},
    text::{bounded, change, clip, count, maybe_size},
};

use crate::{
    columns,
    finding::{self, FindingText},
    html::{FAINT, code, prose, section},
};

const NAMED: usize = 3;
/// `--json` has all.
const PASSED_OVER_SHOWN: usize = 10;
const HEADS: [&str; 5] = ["Rank", "Peak", "At the end", "From", "What happened"];

/// Whether the text is a report of vramscope's, in any form. It quotes errors, and is no rank's log.
pub fn is_own_output(text: &str) -> bool {
    crate::report::is_page(text)
        || text.contains("\"first_failure\":")
        || text.lines().any(|line| line.trim_start().starts_with("RANK ") && line.ends_with("WHAT HAPPENED"))
}

fn source(rank: &RankReport) -> String {
    let process = rank.host.as_ref().zip(rank.pid).map(|(host, pid)| format!("{host}, PID {pid}"));
    let more = if rank.files.len() > 1 { format!(" +{}", rank.files.len() - 1) } else { String::new() };
    process.or_else(|| Some(rank.files.first()?.clone() + &more)).unwrap_or_default()
}

fn name(rank: &RankReport) -> String {
    rank.rank.map_or_else(|| format!("The process of {}", source(rank)), |number| format!("Rank {number}"))
}

fn cause_of(Difference { what, what_change_bytes, .. }: &Difference) -> String {
    match (what, what_change_bytes) {
        (Some(what), Some(bytes)) => format!(", with {} at `{what}`", change(*bytes)),
        (Some(what), None) => format!(", and most of its memory is in `{what}`"),
        _ => String::new(),
    }
}

fn remarks(report: &JobReport, at: usize) -> String {
    let rank = &report.ranks[at];
    let first = if report.first_failure == Some(at) && report.whole_size.is_none() { "Failed first. " } else { "" };
    let failure = rank
        .failure
        .as_ref()
        .map(|it| if has_run_out(rank) { format!("{first}{}.", it.title()) } else { it.summary.clone() });
    let leak = rank.leak.as_ref().map(|_| "Has a leak.".into());
    let differs = rank
        .difference
        .as_ref()
        .map(|it| format!("{} compared with the median{}.", change(it.change_bytes), cause_of(it)));
    let cut = rank.is_cut_short.then(|| "The recording ends early.".into());
    [failure, leak, differs, cut, rank.problem.as_ref().map(|why| clip(why, 160))]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ")
}

/// A few sentences.
pub fn summary(report: &JobReport) -> Vec<String> {
    // Beside numbered ranks, a log that names none is one of theirs.
    let is_counted =
        |rank: &&RankReport| is_rank(rank) || rank.peak_bytes.is_some() || !report.ranks.iter().any(is_rank);
    let total = count(report.ranks.iter().filter(is_counted).count(), "rank");
    let failed = report.ranks.iter().filter(|rank| has_run_out(rank)).count();
    let head = match report.first_failure.map(|at| name(&report.ranks[at])) {
        Some(first) if report.ranks.len() == 1 => format!("{first} ran out of memory."),
        Some(first) if failed == 1 => format!("{first} ran out of memory, and is the only one of {total} that did."),
        Some(first) => format!("{first} ran out of memory first, and {failed} of {total} did in total."),
        None if failed > 0 => {
            format!("{failed} of {total} ran out of memory. The files have no timestamps that show which was first.")
        }
        None => format!("The files of {total} show no GPU out-of-memory error."),
    };
    let missing =
        report.whole_size.map(|size| format!("The job has at least {size} ranks, but some have no figures here."));
    let cut = report.ranks.iter().filter(|rank| rank.is_cut_short).count();
    let cut = (cut > 0).then(|| {
        let why = "the recorder was killed, or is still running";
        format!("The recording of {} ends early, so later peaks and errors may be missing: {why}.", count(cut, "rank"))
    });
    let unread = report.passed_over.iter().filter(|one| one.may_matter).count();
    let unread = (unread > 0).then(|| format!("{} could not be read, and may show more.", count(unread, "file")));
    let mut odd: Vec<_> = report.ranks.iter().filter_map(|rank| Some((rank, rank.difference.as_ref()?))).collect();
    odd.sort_by_key(|(_, it)| std::cmp::Reverse(it.change_bytes.unsigned_abs()));
    let odd = odd
        .into_iter()
        .take(NAMED)
        .map(|(rank, it)| format!("{} peaks {} from the median{}.", name(rank), change(it.change_bytes), cause_of(it)));
    let leaks = report
        .ranks
        .iter()
        .filter_map(|rank| Some(format!("{}: {}", name(rank), rank.leak.as_ref()?.account())))
        .take(1);
    [head].into_iter().chain(missing).chain(cut).chain(unread).chain(odd).chain(leaks).collect()
}

fn cells(report: &JobReport, at: usize) -> Vec<String> {
    let rank = &report.ranks[at];
    let number = rank.rank.map_or("?".into(), |number| number.to_string());
    let peak = rank.peak_bytes.map_or(maybe_size(None), |bytes| bounded(bytes, rank.peak_ceiling_bytes));
    vec![number, peak, maybe_size(rank.in_use_bytes), source(rank), remarks(report, at)]
}

/// Each file with its reason. Those that may matter come first.
fn passed_over(report: &JobReport) -> Vec<(String, String)> {
    let mut files: Vec<_> = report.passed_over.iter().collect();
    files.sort_by_key(|one| !one.may_matter);
    let rest = files.len().checked_sub(PASSED_OVER_SHOWN).filter(|rest| *rest > 0);
    let row = |PassedOver { file, reason, .. }: &PassedOver| (file.clone(), clip(reason, 160));
    let more = rest.map(|rest| (count(rest, "more file"), "are listed by --json.".into()));
    files.into_iter().take(PASSED_OVER_SHOWN).map(row).chain(more).collect()
}

pub fn lines(report: &JobReport) -> Vec<String> {
    let verdict = report
        .first_failure
        .and_then(|at| report.ranks[at].failure.as_ref())
        .map(|it| finding::lines(it, &[], &ANY_SHELL));
    let rows =
        [HEADS.map(str::to_uppercase).into()].into_iter().chain((0..report.ranks.len()).map(|at| cells(report, at)));
    let files = passed_over(report).into_iter().map(|(file, reason)| format!("  {file} {reason}"));
    let files = report.passed_over.first().map(|_| ["Passed over:".into()].into_iter().chain(files).collect());
    let blocks = [Some(summary(report)), verdict, Some(columns(rows, &[0, 1, 2])), files];
    blocks.into_iter().flatten().collect::<Vec<_>>().join(&String::new())
}

pub fn markup(report: &JobReport) -> Markup {
    let (sentences, highest) =
        (summary(report), report.ranks.iter().filter_map(|rank| rank.peak_bytes).max().unwrap_or(0).max(1));
    // A row wraps where the screen is narrow, which a table's row cannot do.
    let row = "display:flex;flex-wrap:wrap;gap:0 10px;padding:5px 6px";
    let cell = |at: usize| {
        let width = ["0 0 34px", "1 0 62px;max-width:200px", "0 0 72px", "2 1 180px", "3 1 220px"][at];
        format!("min-width:0;overflow-wrap:anywhere;flex:{width}")
    };
    html! {
        div style="font-size:1.4em;font-weight:600" { (sentences[0]) }
        @for sentence in &sentences[1..] { div { (prose(sentence)) } }
        @if let Some(failure) = report.first_failure.and_then(|at| report.ranks[at].failure.as_ref()) { (finding::markup(failure, &[], &ANY_SHELL)) }
        div role="table" style="margin-top:12px" {
            div role="row" style={ (row) ";" (FAINT) } { @for (at, head) in HEADS.iter().enumerate() { div role="columnheader" style=(cell(at)) { (head) } } }
            @for (place, rank) in report.ranks.iter().enumerate() {
                div role="row" style={ (row) ";border-top:1px solid rgba(128,128,128,.2)" @if report.first_failure == Some(place) { ";background:rgba(230,159,0,.14)" } } {
                    @for (at, text) in cells(report, place).iter().enumerate() {
                        div role="cell" style=(cell(at)) {
                            @match (at, &rank.snapshot) {
                                (3, Some(checksum)) => a href={ "#snapshot=" (checksum) } { (text) },
                                (3, None) => (code(text)),
                                (4, _) => (prose(text)),
                                _ => (text),
                            }
                            @if let Some(peak) = rank.peak_bytes.filter(|_| at == 1) {
                                div style={ "height:4px;border-radius:2px;background:#2b7fd0;width:" (100 * peak / highest) "%" } {}
                            }
                        }
                    }
                }
            }
        }
        @if !report.passed_over.is_empty() {
            (section("Passed over"))
            @for (file, reason) in passed_over(report) { div { (code(&file)) " " span style=(FAINT) { (prose(&reason)) } } }
        }
    }
}
