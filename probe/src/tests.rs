//! The action engine, on a program that is only a list of variables. The tests play the worker and the main thread.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, mpsc},
};

use vramscope_analysis::{
    heap::{self, Array, Binding, Heap, Namer, Root, graph::Node, path::Hop},
    plans::{Conditions, Task},
};
use vramscope_gpu::Gpu;
use vramscope_protocol::{
    MIB,
    action::{Action, ActionRequest, ActionState, StepKind},
    action_kind::ActionKind,
    device::DeviceRef,
    holder_id::HolderId,
    map::Segment,
    problem::{Problem, Result},
    process_id::ProcessId,
};

use crate::{LibraryUsage, Moment, Probe, Program, Releases, SafePoints, SearchQuery, Searched, Spared};

/// Each variable's bytes, by its name. Dropping `fails` is an error, and dropping `panics` a panic.
#[derive(Clone, Default)]
struct Variables(Arc<Mutex<BTreeMap<String, u64>>>);

impl Variables {
    fn bind(&self, name: &str, bytes: u64) {
        self.0.lock().unwrap().entry(name.into()).or_insert(bytes);
    }

    fn now(&self) -> BTreeMap<String, u64> {
        self.0.lock().unwrap().clone()
    }
}

impl Namer for Variables {
    fn hops(&self, _: Node, children: &[Node]) -> Vec<Hop> {
        vec![Hop::Hidden; children.len()]
    }
    fn kind(&self, _: Node) -> usize {
        0
    }
    fn out_of_time(&self) -> bool {
        false
    }
}

impl Program for Variables {
    fn search(&self, _: &SearchQuery) -> Result<Searched> {
        let mut heap = Heap::default();
        for (node, (name, size_bytes)) in (0..).zip(self.now()) {
            let binding = Binding { resettable: true, ..Binding::default() };
            heap.roots.push(Root {
                id: HolderId::Variable(name.clone()),
                name,
                binding,
                entries: vec![(Hop::Hidden, node)],
                ..Root::default()
            });
            let form = vramscope_analysis::heap::Form { size_bytes, ..Default::default() }.into();
            heap.arrays.push(Array { node, address: u64::from(node + 1) << 32, form, ..Array::default() });
            heap.node_count += 1;
        }
        Ok(heap::attribute(heap, &[], 0, self).into())
    }

    fn perform(&self, task: &Task, _: &SearchQuery, _: Option<&Releases>) -> Result<Vec<Spared>> {
        for id in task.holders.iter().filter_map(HolderId::key) {
            match id {
                "fails" => return Err(Problem::refused("It would not go.")),
                "panics" => panic!("a bug"),
                _ => _ = self.0.lock().unwrap().remove(id),
            }
        }
        Ok(Vec::new())
    }

    fn run_worker(&self, body: &mut (dyn FnMut() + Send)) {
        body();
    }
    fn usage(&self, _: &Gpu) -> Vec<LibraryUsage> {
        Vec::new()
    }
    fn segments(&self, _: &Gpu, _: &str, _: bool) -> Option<Vec<Segment>> {
        None
    }
    fn conditions(&self, _: &[Gpu], _: bool) -> Result<Conditions> {
        Ok(Conditions::default())
    }
    fn perform_on(&self, _: &Gpu, _: StepKind) -> Result<()> {
        Ok(())
    }
    fn snapshot(&self) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
    fn record_stacks(&self, _: bool) -> Result<()> {
        Ok(())
    }
    fn notice_shell(&self) {}
    fn wake(&self) {}
}

fn probe_of(variables: &Variables, safe_points: SafePoints) -> Probe {
    let probe = Probe::new(
        Box::new(variables.clone()),
        ProcessId::default(),
        "/nonexistent/0-0.sock".into(),
        mpsc::sync_channel(1).0,
    );
    probe.state().safe_points = safe_points;
    probe
}

/// Sends a request as a watcher would, and returns the action's id.
fn ask(probe: &Probe, action: ActionKind, holders: &[&str]) -> String {
    let holders = holders.iter().map(ToString::to_string).collect();
    let request = ActionRequest { action, holders, device: Some(DeviceRef::Cpu), ..ActionRequest::default() };
    let id = probe.state().open(request, None).unwrap();
    probe.dispatch(&id);
    id
}

fn report(probe: &Probe, id: &str) -> Action {
    probe.state().action(id).unwrap()
}

#[test]
fn in_any_order_of_requests_only_what_was_listed_goes_and_the_reports_say_so() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut dropped = 0;
    for _ in 0..200 {
        let variables = Variables::default();
        let probe = probe_of(&variables, SafePoints::WhenCalled);
        let mut waiting: Vec<Action> = Vec::new();
        for _ in 0..15 {
            let name = random.choice(["a", "b", "c"]).unwrap();
            let before = variables.now();
            match random.u8(..6) {
                0 | 1 => variables.bind(name, random.u64(1..9) * MIB),
                2 => waiting.push(report(&probe, &ask(&probe, ActionKind::Drop, &[name]))),
                3 => waiting.push(report(&probe, &ask(&probe, ActionKind::Reset, &[]))),
                4 => {
                    if let Some(cancelled) = waiting.pop_if(|last| last.state == ActionState::Waiting) {
                        assert_eq!(probe.state().cancel(&cancelled.id).unwrap().state, ActionState::Cancelled);
                    }
                }
                _ => {
                    probe.safe_point(Moment::Chosen);
                    let mut expected = before;
                    for question in waiting.drain(..) {
                        let done = report(&probe, &question.id);
                        assert!(done.state.is_over());
                        assert_eq!(done.predicted_bytes, question.predicted_bytes);
                        assert!(
                            done.losses.iter().all(|loss| question.losses.iter().any(|listed| listed.id == loss.id))
                        );
                        let lost: u64 =
                            done.losses.iter().map(|loss| expected.remove(loss.id.key().unwrap()).unwrap()).sum();
                        assert_eq!(done.freed_bytes.unwrap_or(0), lost);
                        dropped += done.losses.len();
                    }
                    assert_eq!(variables.now(), expected);
                    continue;
                }
            }
            assert!(before.keys().all(|name| variables.now().contains_key(name)), "it acted outside a safe point");
        }
    }
    assert!(dropped > 100);
}

#[test]
fn in_a_program_that_cannot_be_interrupted_a_drop_is_skipped_and_says_why() {
    let variables = Variables::default();
    variables.bind("a", MIB);
    let probe = probe_of(&variables, SafePoints::Never);
    let done = report(&probe, &ask(&probe, ActionKind::Drop, &["a"]));
    assert_eq!((done.state, done.losses.len(), variables.now().len()), (ActionState::Done, 0, 1));
    assert!(done.skipped.unwrap().contains("main thread"));
}

#[test]
fn a_step_that_fails_lists_no_loss_and_leaves_the_probe_on() {
    let variables = Variables::default();
    variables.bind("fails", MIB);
    let probe = probe_of(&variables, SafePoints::WhenCalled);
    let id = ask(&probe, ActionKind::Drop, &["fails"]);
    probe.safe_point(Moment::Chosen);
    let failed = report(&probe, &id);
    assert_eq!((failed.state, failed.losses.len()), (ActionState::Failed, 0));
    assert_eq!(probe.holders(Some(DeviceRef::Cpu), true).unwrap().in_use_bytes, MIB);
}

#[test]
fn a_panic_turns_the_probe_off_and_its_status_gives_the_place() {
    let variables = Variables::default();
    variables.bind("panics", MIB);
    variables.bind("b", MIB);
    let probe = probe_of(&variables, SafePoints::WhenCalled);
    let ids = ["panics", "b"].map(|name| ask(&probe, ActionKind::Drop, &[name]));
    let usual_hook = std::panic::take_hook();
    crate::init_diagnostics();
    probe.safe_point(Moment::Chosen);
    std::panic::set_hook(usual_hook);
    let failure = probe.state().status(0).failure.unwrap();
    assert!(failure.contains(&format!("(a bug, at {}:", file!())), "{failure}");
    assert_eq!(ids.map(|id| report(&probe, &id).state), [ActionState::Failed; 2]);
    assert_eq!(variables.now().len(), 2);
}
