//! Reads the figures out of an out-of-memory message, as people paste it.

use vramscope_protocol::{
    finding::{Cause, Finding},
    problem::{Problem, Result},
    text::size,
};

use super::{
    CONTEXT_ALLOWANCE, Figures, GIB, RMM_POOL, fatal,
    formats::Format,
    general::{self, XLA_ERRORS, XLA_WARNINGS, is_xla_on_host},
    paste::squeeze,
    situation::Situation,
    system::System,
    text::{Text, is_numeric, leading, leading_count},
};

pub const MAX_BYTES: usize = 16 << 20;
/// One message of PyTorch's, with a long list of processes, is shorter than this.
const LONGEST_MESSAGE: usize = 4000;
/// Of a log that repeats itself, only so many messages are compared.
const MAX_MESSAGES: usize = 64;
/// PyTorch prints an unknown figure as 2^64.
const NONSENSE: f64 = 1e18;

fn sane(bytes: Option<u64>) -> Option<u64> {
    bytes.filter(|bytes| (*bytes as f64) < NONSENSE)
}

/// The wording of 1.0 to 2.0 has its figures in brackets, and that of 2.1 and later in sentences.
fn pytorch(text: Text) -> Figures {
    let spare = sane(text.before(&["isreservedbypytorchbutunallocated", "cached)"]));
    let reserved = sane(text.before(&["reservedintotal"]));
    let capacity = sane(text.after(&["totalcapacityof", "totalcapactyof"]).or(text.before(&["totalcapacity"])));
    // Where the message is cut short or garbled there, the live bytes alone would hide fragmentation.
    let in_use = sane(text.before(&["alreadyallocated", "isallocatedbypytorch", "allocatedbypytorch"]));
    let is_full = |bytes: &u64| capacity.is_some_and(|all| *bytes >= all / 10 * 8);
    let in_use = in_use.filter(|bytes| spare.or(reserved).is_some() || is_full(bytes));
    let mut figures = Figures {
        library: Some("pytorch".into()),
        device: text
            .0
            .split_once("gpu")
            .and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()),
        requested: text.after(&["morethan"]).or(leading(text.0).map(|bytes| bytes as u64)),
        capacity,
        free: sane(text.before(&["isfree", "free;"])),
        limit: sane(text.before(&["allowed;"])),
        in_use,
        reserved: reserved.or(in_use.zip(spare).map(|(live, spare)| live + spare)),
        own: sane(text.after(&["thisprocesshas"])),
        ..Figures::default()
    };
    let entry = |piece: &str| {
        let (pid, rest) = piece.split_once("has")?;
        Some((sane(Some(leading(rest)? as u64))?, pid.parse::<u32>().ok()?))
    };
    let mut listed: Vec<_> = text.0.split("process").filter_map(entry).collect();
    listed.sort_unstable();
    if figures.own.is_none() && !text.has(&["thisprocesshas"]) {
        figures.own = itself(&figures, &listed).map(|at| listed.remove(at).0);
    }
    // NVML's figures for processes are sometimes 0, or another GPU's.
    let used = capacity.zip(figures.free).map_or(u64::MAX, |(all, free)| all.saturating_sub(free) + all / 50);
    let least = figures.reserved() - figures.reserved() / 50;
    figures.own = figures.own.filter(|own| (least..=used).contains(own));
    listed.retain(|(bytes, _)| *bytes <= used);
    figures.neighbour = listed.last().map(|(bytes, pid)| (format!("PID {pid}"), *bytes));
    figures
}

/// In a container NVML gives the host's PIDs, so PyTorch lists its own process as another. That is the smallest
/// which has room for what PyTorch reserved, unless the device's figure leaves room for it beside the list.
fn itself(figures: &Figures, listed: &[(u64, u32)]) -> Option<usize> {
    let reserved = figures.reserved();
    let at = listed.iter().position(|(bytes, _)| *bytes >= reserved - reserved / 100)?;
    let used = figures.capacity?.saturating_sub(figures.free?);
    let unlisted =
        used.saturating_sub(listed.iter().map(|(bytes, _)| bytes).fold(0, |sum, bytes| sum.saturating_add(*bytes)));
    let is_close = listed[at].0 <= reserved + CONTEXT_ALLOWANCE;
    (is_close || unlisted < reserved + GIB / 4).then_some(at)
}

fn pytorch_async(text: Text) -> Figures {
    Figures {
        library: Some("pytorch".into()),
        requested: text.after(&["requested:"]),
        capacity: sane(text.after(&["devicelimit:"])),
        free: sane(text.after(&["(accordingtocuda):"])),
        limit: sane(text.after(&["memoryfraction):"])),
        in_use: sane(text.after(&["currentlyallocated:"])),
        is_async: true,
        ..Figures::default()
    }
}

/// The error has only the request. A warning above it may have the limit.
fn pytorch_rejected(error: Text, whole: Text) -> Figures {
    let warning = whole.since_last(&["wouldexceedmemorylimit"]);
    Figures {
        library: Some("pytorch".into()),
        requested: error.after(&["requestedsize:"]),
        limit: warning.and_then(|warning| sane(warning.after(&["memorylimit("]))),
        capacity: warning.and_then(|warning| sane(warning.after(&["%of"]))),
        is_rejected: true,
        ..Figures::default()
    }
}

/// Before version 7, its `total` has the request in it.
fn cupy(text: Text) -> Figures {
    let requested = text.after(&["outofmemoryallocating", "outofmemorytoallocate"]);
    let earlier = text.after(&["(total"]).zip(requested).map(|(total, requested)| total.saturating_sub(requested));
    Figures {
        library: Some("cupy".into()),
        requested,
        limit: sane(text.after(&["limitsetto:", "limitsetto"])),
        in_use: sane(text.after(&["allocatedsofar:"]).or(earlier)),
        ..Figures::default()
    }
}

fn julia(text: Text) -> Figures {
    let usage = text.0.split_once("effectivegpumemoryusage:").map_or(Text(""), |(_, rest)| Text(rest));
    let (used, capacity) = (sane(usage.after(&["%("])), sane(usage.after(&["/"])));
    Figures {
        library: Some("CUDA.jl".into()),
        requested: text.after(&["outofgpumemorytryingtoallocate"]),
        capacity,
        free: capacity.zip(used).map(|(capacity, used)| capacity.saturating_sub(used)),
        limit: sane(text.after(&["hard=", "cappedat"])),
        in_use: sane(text.after(&["memorypoolusage:", "allocatorusage:", "cuarraysgpumemoryusage:"])),
        reserved: sane(text.before(&["reserved)"])),
        ..Figures::default()
    }
}

fn rmm(text: Text) -> Figures {
    let requested = text.after(&["failedtoallocate", "toallocate"]);
    let is_pool = text.has(&["maximumpoolsizeexceeded"]);
    Figures { library: Some(if is_pool { RMM_POOL } else { "rmm" }.into()), requested, ..Figures::default() }
}

/// Its "has been allocated" is the whole device's figure, and so says nothing of the process.
fn paddle(text: Text) -> Figures {
    Figures {
        library: Some("paddle".into()),
        device: text.0.split(|c: char| !c.is_ascii_digit()).find(|part| !part.is_empty()).and_then(|n| n.parse().ok()),
        requested: text.after(&["cannotallocate"]),
        free: sane(text.after(&["availablememoryisonly"])),
        ..Figures::default()
    }
}

/// `shape[32,512] and type half`. Older messages name no type, and most tensors are floats.
fn tensor_bytes(text: Text) -> Option<u64> {
    let (shape, rest) =
        text.0.split_once("tensorwithshape[").or(text.0.split_once("tensorofshape["))?.1.split_once(']')?;
    let widths =
        [("complex128", 16), ("complex64", 8), ("double", 8), ("64", 8), ("half", 2), ("16", 2), ("8", 1), ("bool", 1)];
    let kind = rest.strip_prefix("andtype").map_or("", |rest| &rest[..rest.len().min(10)]);
    let kind = kind.split_once("on").map_or(kind, |(kind, _)| kind);
    let width = widths.iter().find(|(name, _)| kind.contains(name)).map_or(4, |found| found.1);
    shape.split_terminator(',').try_fold(width, |bytes: u64, length| Some(bytes.saturating_mul(length.parse().ok()?)))
}

const PADDLE: [&str; 1] = ["outofmemoryerrorongpu"];

/// JAX and TensorFlow share an allocator, which takes one arena and may log its figures above the error.
fn xla(text: Text) -> Figures {
    let is_jax = text.has(&["jax", "xlaruntimeerror"]) || !text.has(&["tensorflow", "allocatingtensor"]);
    let asked = [
        "whiletryingtoallocate",
        "memorytryingtoallocate",
        "allocaterequestfor",
        "attemptingtoallocate",
        "failedtoallocate",
    ];
    // A log has other limits, and warnings of requests that were no failure.
    let is_stats =
        |rest: &&str| rest.trim_start_matches(is_numeric).get(..10).is_some_and(|next| next.contains("inuse:"));
    let stats = Text(text.0.split("limit:").skip(1).filter(is_stats).last().unwrap_or_default());
    let limit = sane(leading(stats.0).or(leading_count(stats.0)).map(|bytes| bytes as u64));
    let request = |text: Text| tensor_bytes(text).or(text.count_after(&asked));
    let fatal = [&XLA_ERRORS[..], &XLA_WARNINGS].into_iter().filter_map(|phrases| text.since_last(phrases));
    Figures {
        library: Some(if is_jax { "jax" } else { "tensorflow" }.into()),
        requested: fatal.chain([text]).find_map(request),
        limit,
        in_use: sane(stats.count_after(&["inuse:"]).or(stats.whole_last_line(limit))),
        reserved: limit,
        ..Figures::default()
    }
}

/// Messages that have no figures, each with its library.
const BARE: [(&str, Option<&str>); 19] = [
    ("hiperror:outofmemory", Some("pytorch")),
    ("hiperroroutofmemory", None),
    ("dsttensorisnotinitialized", Some("tensorflow")),
    ("cudadrivererror:outofmemory", Some("pytorch")),
    ("[cuda]:outofmemory", None),
    ("cudafailure2'outofmemory", None),
    ("cudafailure'outofmemory", None),
    ("outofgpumemory", Some("CUDA.jl")),
    (":allocationondevice", Some("pytorch")),
    ("resultsincuda_error_out_of_memory", Some("numba")),
    ("failed:outofmemory", Some("pycuda")),
    ("cudaoutofmemory", Some("pytorch")),
    ("cudaerror:outofmemory", None),
    ("error(2):outofmemory", None),
    ("cuda_error_out_of_memory", None),
    ("error_out_of_memory", None),
    ("cudaerrormemoryallocation", None),
    ("_status_alloc_failed", None),
    ("cufft_alloc_failed", None),
];

/// The figures of the error that ended the program, if a GPU's memory ran out.
pub fn figures(pasted: &str) -> Option<Figures> {
    read(pasted).ok().filter(Figures::is_gpu_memory)
}

fn read(pasted: &str) -> Result<Figures> {
    if pasted.len() > MAX_BYTES {
        return Err(Problem::invalid(format!(
            "The text is over {}. Give only the part around the error.",
            size(MAX_BYTES as u64)
        )));
    }
    let ranks: Vec<_> = squeeze(pasted).into_iter().map(general::without_own_words).collect();
    let whole = ranks.concat();
    match fatal::choose(&ranks, recognize).or_else(|| general::recognize(Text(&whole))) {
        Some(figures) => Ok(Figures { system: System::of(Text(&whole)), ..figures }),
        None if pasted.trim().is_empty() => {
            Err(Problem::invalid("The text is empty. Give the error's message, as in `vramscope explain < log`."))
        }
        None => Err(no_message()),
    }
}

/// What `explain` answers for a text with no memory error in it, such as the log of a rank that did not fail.
pub fn no_message() -> Problem {
    Problem::invalid(general::NO_MESSAGE)
}

/// The figures of the fullest message. Among equals it is the last, since those before it were caught.
fn fullest(squeezed: &str) -> Option<Figures> {
    let text = Text(squeezed);
    let on_host =
        |before: &str| before.get(before.len().saturating_sub(40)..).is_some_and(|end| end.contains("memory:you"));
    let pieces = |phrase| {
        let found = squeezed.rmatch_indices(phrase).filter(|(at, _)| !on_host(&squeezed[..*at])).take(MAX_MESSAGES);
        found.map(move |(at, phrase): (usize, &str)| {
            let rest = &text.0[at + phrase.len()..];
            let rest = &rest[..rest.len().min(LONGEST_MESSAGE)];
            Text(rest.split_once(phrase).map_or(rest, |(own, _)| own))
        })
    };
    // TensorFlow logs that it "tried to allocate 0 bytes", which is no failure.
    let mut found: Vec<_> = pieces("triedtoallocate").map(pytorch).filter(|found| found.requested > Some(0)).collect();
    found.extend(pieces("wouldexceedallowedmemory").map(pytorch_async));
    found.extend(pieces("waspreemptivelyrejected").map(|error| pytorch_rejected(error, text)));
    found.extend(
        text.since_last(&["outofmemoryallocating", "outofmemorytoallocate"])
            .map(cupy)
            .filter(|found| found.requested.is_some()),
    );
    found.extend(text.since_last(&["outofgpumemory"]).map(julia));
    let last_of_xla = text.since_last(&XLA_ERRORS).or(text.since_last(&XLA_WARNINGS[..1]));
    let is_xla = last_of_xla.is_some() && text.has(&["memory", "oomwhen", "allocat"])
        || text.has(&["fromdevice:cuda_error_out_of_memory"]);
    if is_xla && !is_xla_on_host(text) && !text.has(&PADDLE) {
        found.push(xla(text));
    }
    found.extend(text.since_last(&PADDLE).map(paddle));
    let of_rmm = text.since_last(&["bad_alloc:out_of_memory", "rmmfailureat"]);
    found.extend(of_rmm.filter(|last| last.has(&["out_of_memory", "exceeded"]) || text.has(&["bad_alloc"])).map(rmm));
    let bare = BARE.iter().find(|(phrase, _)| general::reports(text, phrase));
    found.extend(bare.map(|(_, library)| Figures { library: library.map(Into::into), ..Figures::default() }));
    let fullness = |f: &Figures| [f.requested, f.capacity.or(f.limit), f.in_use].iter().flatten().count();
    found.into_iter().min_by_key(|found| std::cmp::Reverse(fullness(found)))
}

/// A message that has figures of its own gives way only to an entry that is about the same request.
fn recognize(squeezed: &str) -> Option<Figures> {
    let text = Text(squeezed);
    let traceback = || text.since_last(&[fatal::TRACEBACK]).unwrap_or(text);
    let found = fullest(squeezed).map(|found| Figures { situation: Situation::in_traceback(traceback()), ..found });
    let requested = found.as_ref().and_then(|found| found.requested);
    let applies = |format: &&Format| match format.cause {
        None => found.is_some(),
        Some(Cause::NotMemory) if requested >= Some(NONSENSE as u64) => true,
        Some(_) => requested.is_none() || format.requested(text) == requested,
    };
    Some(match Format::matching(text).find(applies) {
        Some(format) if format.cause.is_some() => format.describe(text, found.unwrap_or_default()),
        format => Figures { known: format.map(|format| (format, String::new())), ..found? },
    })
}

/// What a piece of a log is worth to a verdict.
#[derive(Clone, Copy, PartialEq)]
pub enum Relevance {
    GpuMemory,
    OtherError,
}

/// A quick look, for a log that is too long to be read whole. Prefixes stay, so a phrase that is wrapped may be missed.
pub fn relevance(piece: &[u8]) -> Option<Relevance> {
    let squeezed = piece.iter().filter(|byte| byte.is_ascii_graphic()).map(|byte| byte.to_ascii_lowercase() as char);
    let squeezed: String = squeezed.collect();
    match recognize(&squeezed).or_else(|| general::recognize(Text(&squeezed))) {
        Some(figures) if figures.is_gpu_memory() => Some(Relevance::GpuMemory),
        Some(_) => Some(Relevance::OtherError),
        None => squeezed.contains(fatal::TRACEBACK).then_some(Relevance::OtherError),
    }
}

pub fn explain(pasted: &str) -> Result<Finding> {
    Ok(read(pasted)?.judge())
}
