//! `/metrics`, for Prometheus. No label has a PID in it, and each GPU has a bounded number of names.

use std::{cmp::Reverse, collections::BTreeMap};

use axum::{http::header, response::IntoResponse};
use prometheus::{GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use vramscope_host::live::Live;
use vramscope_protocol::{
    device::Device,
    event::EventKind,
    finding::FindingKind,
    ledger::Row,
    owner::Owner,
    problem::Problem,
    process::Process,
    text::{clip, printable},
};

use super::{State, error::Reply};
use crate::hub::Shared;

/// Of each GPU's programs, the largest so many keep their user and name. The rest are added up as "other",
/// as are a program's owners beyond as many.
const MAX_NAMES: usize = 20;
const MAX_LABEL: usize = 60;
const ROWS: [&str; 5] = ["in_use", "cached", "stranded", "unclaimed", "context"];

pub async fn metrics(app: State) -> Reply<impl IntoResponse> {
    let text = gather(&app.hub.shared()).and_then(|registry| TextEncoder::new().encode_to_string(&registry.gather()));
    let text = text.map_err(|error| Problem::new(500, "Internal error", format!("{error}. Please report it.")))?;
    Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], text))
}

/// The processes on a GPU, by user and name.
fn programs<'a>(device: &Device, all: impl Iterator<Item = &'a Process>) -> BTreeMap<[String; 2], Vec<&'a Process>> {
    let held =
        |process: &&Process| process.memory.iter().find(|ledger| ledger.uuid == device.uuid).map(|l| l.known_bytes());
    let mut named = BTreeMap::<_, Vec<_>>::new();
    for process in all.filter(|process| held(process).is_some()) {
        named
            .entry([&process.user, &process.name].map(|text| printable(&clip(text, MAX_LABEL))))
            .or_default()
            .push(process);
    }
    let mut ranked: Vec<_> = named.into_iter().collect();
    ranked.sort_by_cached_key(|(_, processes)| Reverse(processes.iter().filter_map(held).sum::<u64>()));
    let mut bounded = BTreeMap::<_, Vec<_>>::new();
    for (at, (labels, processes)) in ranked.into_iter().enumerate() {
        bounded
            .entry(if at < MAX_NAMES { labels } else { ["other", "other"].map(Into::into) })
            .or_default()
            .extend(processes);
    }
    bounded
}

/// By owner and purpose, for those of the processes that have a probe.
fn owned_bytes(live: &Live, device: &Device, processes: &[&Process]) -> Vec<([String; 2], u64)> {
    let mut sums = BTreeMap::<_, u64>::new();
    let awake = processes.iter().filter(|process| process.parked.is_none());
    for part in awake.filter_map(|process| live.owners.get(&process.id)).flat_map(|found| &found.devices) {
        let purpose = |owner: &Owner| serde_json::json!(owner.purpose).as_str().unwrap_or_default().to_owned();
        let named = part.owners.iter().map(|it| ([printable(&clip(&it.name, MAX_LABEL)), purpose(it)], it.size_bytes));
        let unnamed = part.unnamed_bytes.map(|bytes| (["unnamed", "unknown"].map(Into::into), bytes));
        for (labels, bytes) in named.chain(unnamed).filter(|_| part.uuid == device.uuid) {
            *sums.entry(labels).or_default() += bytes;
        }
    }
    let mut ranked: Vec<_> = sums.into_iter().collect();
    ranked.sort_by_key(|(_, bytes)| Reverse(*bytes));
    for (labels, _) in ranked.iter_mut().skip(MAX_NAMES) {
        *labels = ["other", "other"].map(Into::into);
    }
    ranked
}

fn gather(shared: &Shared) -> prometheus::Result<Registry> {
    let live = &shared.live;
    let (registry, host_state) = (Registry::new(), &live.host_state);
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(format!("vramscope_{name}"), help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let (by_gpu, by_program) = (["gpu"], ["gpu", "user", "name"]);
    let info = gauge("device_info", "A GPU's UUID and model", &["gpu", "uuid", "model"])?;
    let wholes = [
        gauge("device_total_bytes", "A GPU's total memory", &by_gpu)?,
        gauge("device_used_bytes", "A GPU's used memory", &by_gpu)?,
        gauge("device_free_bytes", "A GPU's free memory", &by_gpu)?,
        gauge("device_unattributed_bytes", "Used GPU memory with no visible process", &by_gpu)?,
    ];
    let rows = gauge(
        "ledger_bytes",
        "Memory by ledger row. Memory that no probe has divided into rows has the row label unknown",
        &["gpu", "user", "name", "row"],
    )?;
    let owners = gauge(
        "owner_bytes",
        "Memory by the library and purpose that it was allocated for. If the owner is unknown, the owner label is \
         unnamed",
        &["gpu", "user", "name", "owner", "purpose"],
    )?;
    let idle = gauge("idle_seconds", "How long all of these processes have been idle", &by_program)?;
    let parked = gauge("parked_bytes", "The GPU memory that parked processes need to wake", &by_program)?;
    let swapped = gauge("swapped_bytes", "The host RAM that holds swapped tensors", &by_program)?;
    let rescues = gauge("rescues", "How often these processes have been rescued", &by_program)?;
    let held =
        gauge("held_call_seconds", "How long a call of these processes has been waiting for memory", &by_program)?;
    let spilled = gauge("spilled_bytes", "The host RAM that holds what did not fit", &by_program)?;
    let leaks = gauge("leak_bytes_per_second", "How fast leaks grow", &by_program)?;
    let failed = gauge("last_oom_timestamp_seconds", "When a process with a probe last ran out of memory", &by_gpu)?;
    gauge("history_failing", "1 while history cannot be written", &[])?
        .with_label_values::<&str>(&[])
        .set(shared.history_fault.is_some().into());

    for device in &host_state.devices {
        let gpu = &*device.device.to_string();
        info.with_label_values(&[gpu, &device.uuid, &device.name]).set(1.0);
        let figures = [device.total_bytes, device.used_bytes, device.free_bytes, device.unattributed_bytes];
        for (whole, bytes) in wholes.iter().zip(figures) {
            if let Some(bytes) = bytes {
                whole.with_label_values(&[gpu]).set(bytes as f64);
            }
        }
        let is_failure = |what: &EventKind| matches!(what, EventKind::Finding { finding } if finding.kind == FindingKind::Oom && finding.uuid.as_ref() == Some(&device.uuid));
        let last = host_state.events.iter().rev().find(|event| is_failure(&event.what));
        if let Some(event) = last {
            failed.with_label_values(&[gpu]).set(event.time);
        }

        for ([user, name], processes) in programs(device, host_state.processes.values()) {
            let labels = [gpu, &user, &name];
            for ledger in processes.iter().flat_map(|process| &process.memory).filter(|l| l.uuid == device.uuid) {
                if ledger.in_use_bytes.is_some() || ledger.swapped_bytes.is_some() {
                    swapped.with_label_values(&labels).add(ledger.swapped_bytes.unwrap_or(0) as f64);
                }
                let unknown = ledger.in_use_bytes.is_none().then_some(("unknown", ledger.total_bytes));
                for (row, bytes) in ROWS.into_iter().zip(Row::ALL.map(|row| ledger.row(row))).chain(unknown) {
                    if let Some(bytes) = bytes {
                        rows.with_label_values(&[gpu, &user, &name, row]).add(bytes as f64);
                    }
                }
            }
            for ([owner, purpose], bytes) in owned_bytes(live, device, &processes) {
                owners.with_label_values(&[gpu, &user, &name, &owner, &purpose]).add(bytes as f64);
            }
            let seconds = processes
                .iter()
                .map(|process| process.idle_since.map_or(0.0, |since| (host_state.time - since).max(0.0)));
            idle.with_label_values(&labels).set(seconds.fold(f64::INFINITY, f64::min));
            for status in processes.iter().flat_map(|process| &process.rescue) {
                rescues.with_label_values(&labels).add(status.count as f64);
                spilled.with_label_values(&labels).add(status.spilled_bytes as f64);
                let (longest, since) = (held.with_label_values(&labels), status.held.as_ref().map(|call| call.since));
                longest.set(since.map_or(0.0, |since| host_state.time - since).max(longest.get()));
            }
            let stored = processes.iter().flat_map(|process| &process.parked).flat_map(|parked| &parked.memory);
            for was in stored.filter(|was| was.uuid == device.uuid) {
                parked.with_label_values(&labels).add(was.known_bytes() as f64);
            }
            let found = processes
                .iter()
                .flat_map(|process| &process.findings)
                .filter(|one| one.uuid.as_ref() == Some(&device.uuid));
            for rate in found.filter_map(|one| one.growth_per_minute_bytes) {
                leaks.with_label_values(&labels).add(rate as f64 / 60.0);
            }
        }
    }
    Ok(registry)
}
