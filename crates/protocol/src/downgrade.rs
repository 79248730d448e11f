//! Takes out of a reply what a watcher of an earlier version could not read. It skips new fields by itself.

use crate::{
    action::{Action, StepKind},
    action_kind::ActionKind,
    event::EventKind,
    holder::{Holder, HolderKind},
    problem::Problem,
    wire::Reply,
};

fn is_in_first_version(action: ActionKind) -> bool {
    use ActionKind::*;
    matches!(action, EmptyCache | Reclaim | Compact | Drop | Offload | Reset | Park | Wake | Kill)
}

fn downgrade_holders(holders: &mut [Holder]) {
    for holder in holders {
        holder.kind = match holder.kind {
            HolderKind::Task => HolderKind::Thread,
            HolderKind::Resource => HolderKind::Global,
            HolderKind::ExitFunction => HolderKind::Native,
            HolderKind::Shared => HolderKind::NoObject,
            kind => kind,
        };
    }
}

fn downgrade_report(report: &mut Action) {
    downgrade_holders(&mut report.remaining);
    for step in &mut report.steps {
        step.step = match step.step {
            StepKind::Release => StepKind::Drop,
            StepKind::ReleasePools | StepKind::TrimGraphs | StepKind::ShrinkStacks => StepKind::ClearCaches,
            kind => kind,
        };
    }
}

impl Reply {
    /// The reply as a watcher of that version is to get it.
    pub fn in_protocol(mut self, protocol: u32) -> Self {
        match &mut self {
            _ if protocol > 1 => {}
            Self::Status(status) => {
                status.protocol = 1;
                status.waiting.retain(|waiting| is_in_first_version(waiting.action));
                for (_, what) in &mut status.events {
                    if matches!(what, EventKind::Action { action, .. } if !is_in_first_version(*action)) {
                        *what = EventKind::Other;
                    }
                }
            }
            Self::Holders(found) => {
                found.offers.retain(|offer| is_in_first_version(offer.action));
                downgrade_holders(&mut found.holders);
            }
            Self::Action(report) if is_in_first_version(report.action) => downgrade_report(report),
            Self::Action(_) => {
                return Self::Error(Problem::refused("That action is from a newer version. Upgrade vramscope here."));
            }
            Self::Readings(_) | Self::ReadingsAndOwners(..) | Self::Owners(_) | Self::Peak(_) => {}
            Self::Map(_) | Self::Snapshot(_) | Self::Error(_) => {}
        }
        self
    }
}
