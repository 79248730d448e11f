//! Requests to one process's probe. The command line and the routes both go through here.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    path::PathBuf,
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use vramscope_analysis::peaks::check_request;
use vramscope_protocol::{
    action::{Action, ActionRequest, Asked},
    device::{Device, DeviceRef},
    event::EventKind,
    holder::Holders,
    lines::Stacks,
    map::Map,
    owner::Owners,
    peak::{Peak, PeakRequest},
    problem::{Problem, ProblemCode, Result},
    process::Process,
    rescue::{MadeRoom, RescueChange, RescueStatus},
    wire::{MAX_REQUEST_BYTES, Reply, Request, Status},
};
use vramscope_render::process::ProcessText;

use crate::link::Link;

/// For what the socket thread answers.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// For what needs the GIL, which the program may hold for a while.
const WORKER_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_PERIOD: Duration = Duration::from_millis(10);
const STATUS: Request = Request::Status { events_since: u64::MAX, offers_room: false };
const STOPPED: &str = "the process, which is stopped or does not answer";

#[derive(Clone)]
pub struct Target {
    pub process: Process,
    pub socket: Option<PathBuf>,
    pub devices: Vec<Device>,
}

impl Target {
    pub fn check_permission(&self) -> Result<()> {
        let Process { pid, user, permitted, .. } = &self.process;
        if !permitted {
            return Err(Problem::forbidden(format!(
                "PID {pid} belongs to {user}. Run vramscope as that user, or with sudo."
            )));
        }
        Ok(())
    }

    fn ask(&self, request: &Request, timeout: Duration) -> Result<Reply> {
        self.check_permission()?;
        let pid = self.process.pid;
        let bare = || Problem::refused(format!("PID {pid} has no probe. {}", self.process.how_to_attach()));
        let socket = self.socket.as_ref().ok_or_else(bare)?;
        let reply = Link::connect(socket).and_then(|mut link| {
            if link.pid != pid || !vramscope_system::is_alive(self.process.id) {
                return Err(ErrorKind::NotFound.into());
            }
            // The status tells the probe's protocol. It also shows that the process runs: a request to a stopped
            // process would stay in its socket, and be served whenever the process continues.
            match (link.ask(&STATUS, Instant::now() + STATUS_TIMEOUT)?, request) {
                (refusal @ Reply::Error(_), _) => Ok(refusal),
                (status, Request::Status { .. }) => Ok(status),
                _ => link.ask(request, Instant::now() + timeout),
            }
        });
        match reply {
            Ok(Reply::Error(problem)) => Err(problem),
            Ok(reply) => Ok(reply),
            Err(_) if !vramscope_system::is_alive(self.process.id) => {
                Err(Problem::not_found(format!("PID {pid} has exited.")))
            }
            Err(error) if error.kind() == ErrorKind::ArgumentListTooLong => Err(Problem::invalid(format!(
                "A request can have at most {MAX_REQUEST_BYTES} bytes. Give fewer holders."
            ))),
            Err(error) => {
                let detail = format!(
                    "The probe of PID {pid} did not answer ({error}). The process may be stopped, or busy in native \
                     code. Try again when the process is running."
                );
                let is_late = matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock);
                Err(if is_late { Problem::no_answer(detail) } else { Problem::refused(detail) })
            }
        }
    }

    pub fn status(&self) -> Result<Status> {
        match self.ask(&STATUS, STATUS_TIMEOUT)? {
            Reply::Status(status) => Ok(status),
            _ => Err(unexpected_reply()),
        }
    }

    /// `None` without a probe, or with a probe of another protocol. A sample that waited for no answer cannot tell these
    /// from a probe that works.
    pub fn usable_status(&self) -> Result<Option<Status>> {
        match self.socket.as_ref().map(|_| self.status()).transpose() {
            Err(problem) if problem.code == Some(ProblemCode::OtherProtocol) => Ok(None),
            status => status,
        }
    }

    /// For the owner's next cell. Without a probe there is nobody to tell.
    pub fn announce(&self, what: EventKind) {
        let _ = self.ask(&Request::Announce { what }, STATUS_TIMEOUT);
    }

    pub fn change_rescue(&self, change: RescueChange) -> Result<RescueStatus> {
        let Reply::Status(status) = self.ask(&Request::Rescue { change }, STATUS_TIMEOUT)? else {
            return Err(unexpected_reply());
        };
        Ok(*status.rescue)
    }

    /// A call that does not hear of it goes on when its deadline has passed.
    pub fn tell_of_room(&self, server_request: u64, room: MadeRoom) {
        let _ = self.ask(&Request::RoomMade { server_request, room }, STATUS_TIMEOUT);
    }

    pub fn record_stacks(&self, enabled: bool) -> Result<Option<Stacks>> {
        let Reply::Status(status) = self.ask(&Request::Stacks { enabled }, WORKER_TIMEOUT)? else {
            return Err(unexpected_reply());
        };
        Ok(status.stacks)
    }

    pub fn map(&self) -> Result<Map> {
        self.map_unless(None)?.ok_or_else(unexpected_reply)
    }

    /// `None` while the probe has nothing newer than the `known` revision.
    pub fn map_unless(&self, known: Option<u64>) -> Result<Option<Map>> {
        let Reply::Map(mut map) = self.ask(&Request::Map { known }, WORKER_TIMEOUT)? else {
            return Err(unexpected_reply());
        };
        for part in map.iter_mut().flat_map(|map| &mut map.devices) {
            part.device = self.devices.iter().find(|device| device.uuid == part.uuid).map_or(part.device, |d| d.device);
        }
        Ok(map)
    }

    pub fn snapshot(&self) -> Result<Vec<u8>> {
        let Reply::Snapshot(encoded) = self.ask(&Request::Snapshot, 4 * WORKER_TIMEOUT)? else {
            return Err(unexpected_reply());
        };
        BASE64_STANDARD.decode(encoded).map_err(|_| unexpected_reply())
    }

    /// Records the next step, and waits for it for as long as `go_on` says yes.
    pub fn peak(&self, request: PeakRequest, go_on: impl Fn() -> bool) -> Result<Peak> {
        check_request(&request)?;
        let request = PeakRequest { device: resolve(request.device, &self.devices)?, ..request };
        self.ask(&Request::Peak { request }, WORKER_TIMEOUT)?;
        while go_on() {
            std::thread::sleep(5 * POLL_PERIOD);
            if let Some(peak) = self.ask_for_peak(true)? {
                return Ok(peak);
            }
        }
        self.ask(&Request::CancelPeak, STATUS_TIMEOUT)?;
        Err(Problem::refused("The request was cancelled, and the probe stops waiting for a step."))
    }

    pub fn last_peak(&self) -> Result<Peak> {
        self.ask_for_peak(false)?.ok_or_else(|| Problem::not_found("No step of that process has been recorded yet."))
    }

    fn ask_for_peak(&self, is_waiting: bool) -> Result<Option<Peak>> {
        let Reply::Peak(peak) = self.ask(&Request::LastPeak { is_waiting }, STATUS_TIMEOUT)? else {
            return Err(unexpected_reply());
        };
        let index =
            |peak: &Peak| self.devices.iter().find(|it| Some(&it.uuid) == peak.uuid.as_ref()).map(|it| it.device);
        Ok(peak.map(|peak| Peak { device: index(&peak).or(peak.device), ..*peak }))
    }

    pub fn owners(&self) -> Result<Owners> {
        let memory = &self.process.memory;
        let totals = memory.iter().map(|ledger| (ledger.uuid.clone(), ledger.total_bytes)).collect();
        let Reply::Owners(mut found) = self.ask(&Request::Owners { totals }, WORKER_TIMEOUT)? else {
            return Err(unexpected_reply());
        };
        for part in &mut found.devices {
            part.device = self.devices.iter().find(|device| device.uuid == part.uuid).map_or(part.device, |d| d.device);
        }
        Ok(found)
    }

    /// Where another process keeps some of the memory alive and has a probe, that one is searched too.
    pub fn holders(&self, device: Option<DeviceRef>) -> Result<Holders> {
        let mut found = self.own_holders(device.clone())?;
        let mut searched = BTreeMap::new();
        for receiver in found.holders.iter_mut().flat_map(|holder| &mut holder.receivers) {
            let search = || {
                let theirs = self.neighbour(receiver.pid)?.own_holders(device.clone()).ok()?.holders.into_iter();
                Some(theirs.filter(|holder| holder.received_bytes > 0).map(|holder| holder.path).collect())
            };
            receiver.holders = searched.entry(receiver.pid).or_insert_with(search).clone();
        }
        Ok(found)
    }

    fn own_holders(&self, device: Option<DeviceRef>) -> Result<Holders> {
        match self.ask(&Request::Holders { device: resolve(device, &self.devices)? }, WORKER_TIMEOUT)? {
            Reply::Holders(holders) => Ok(holders),
            _ => Err(unexpected_reply()),
        }
    }

    /// A process whose probe, if it has one, listens beside this one's.
    fn neighbour(&self, pid: u32) -> Option<Self> {
        let id = vramscope_system::identify(pid)?;
        let socket = self.socket.as_ref().map(|own| own.with_file_name(format!("{id}.sock")));
        Some(Self { process: vramscope_system::names::describe(id), socket, devices: self.devices.clone() })
    }

    /// Hands an action to the probe. `follow` sees it through.
    pub fn start(&self, request: ActionRequest, asked: Option<Asked>) -> Result<Action> {
        if let Process { pid, parked: Some(_), permitted: true, .. } = self.process {
            return Err(Problem::refused(format!("PID {pid} is parked. Run `vramscope wake {pid}` first.")));
        }
        let plan = request.plan.as_deref().map(|id| self.local(id));
        let request = ActionRequest { device: resolve(request.device, &self.devices)?, plan, ..request };
        self.ask_about_action(&Request::Act { request, asked })
    }

    /// Watches an action until it is over, or until `go_on` says no. One that failed is an error.
    pub fn follow(&self, mut action: Action, mut go_on: impl FnMut(&Action) -> bool) -> Result<Action> {
        while !action.state.is_over() && go_on(&action) {
            std::thread::sleep(if action.waiting_for.is_some() { 10 * POLL_PERIOD } else { POLL_PERIOD });
            action = match self.action(&action.id) {
                // The probe has accepted it, and will go on with it when the process does.
                Err(problem) if problem.is_no_answer() => Action { waiting_for: Some(STOPPED.into()), ..action },
                latest => latest?,
            };
        }
        action.error.take().map_or(Ok(action), Err)
    }

    pub fn action(&self, id: &str) -> Result<Action> {
        self.ask_about_action(&Request::Action { id: self.local(id) })
    }

    pub fn cancel(&self, id: &str) -> Result<Action> {
        self.ask_about_action(&Request::Cancel { id: self.local(id) })
    }

    fn ask_about_action(&self, request: &Request) -> Result<Action> {
        let Reply::Action(action) = self.ask(request, STATUS_TIMEOUT)? else { return Err(unexpected_reply()) };
        let id = format!("{}-{}", self.process.id, action.id);
        Ok(Action { id, process: self.process.id, ..*action })
    }

    /// The probe's own number for an action. Outside, the process's id goes before it, which the probe may not know:
    /// in a container it has another PID.
    fn local(&self, id: &str) -> String {
        id.strip_prefix(&format!("{}-", self.process.id)).unwrap_or(id).into()
    }
}

/// Names a GPU by its UUID, since a probe may be in a container where indexes differ.
pub fn resolve(device: Option<DeviceRef>, devices: &[Device]) -> Result<Option<DeviceRef>> {
    let Some(wanted) = device.as_ref().filter(|device| **device != DeviceRef::Cpu) else { return Ok(device) };
    let missing = || {
        let choices: String = devices.iter().map(|device| format!("{}, ", device.device)).collect();
        Problem::not_found(format!("There is no GPU {wanted}. The devices here are: {choices}cpu."))
    };
    let found = devices.iter().find(|device| wanted.names(device.device, &device.uuid)).ok_or_else(missing)?;
    Ok(Some(DeviceRef::Uuid(found.uuid.clone())))
}

fn unexpected_reply() -> Problem {
    Problem::refused("The probe's answer could not be read. Restart the process to give it a new probe.")
}
