//! Groups processes for a list: the ranks of a job together, and workers under their parent.

use std::collections::BTreeMap;

use vramscope_protocol::{
    process::{Parent, Process},
    text::count,
};

#[derive(Debug, PartialEq)]
pub enum Listed<'a> {
    /// A job, or a parent that is not listed itself: its name, and what is known of it.
    Heading(String, String),
    /// With whether it is under a heading or a parent.
    Process(&'a Process, bool),
}

/// A group stands where its first member would. A job's ranks are in their own order.
pub fn grouped<'a>(sorted: &[&'a Process]) -> Vec<Listed<'a>> {
    let by_pid: BTreeMap<u32, &Process> = sorted.iter().map(|process| (process.pid, *process)).collect();
    // Each has a name and, unless it is a job, a PID.
    let mut families: Vec<(String, Option<u32>, Vec<&Process>)> = Vec::new();
    for process in sorted {
        let ancestors = std::iter::successors(process.parent.clone(), |parent| by_pid.get(&parent.pid)?.parent.clone());
        let (name, pid) = match (&process.job, ancestors.take(by_pid.len()).last()) {
            (Some(job), _) => (job.name.clone(), None),
            (_, Some(Parent { pid, name })) => (name, Some(pid)),
            _ => (process.name.clone(), Some(process.pid)),
        };
        match families.iter_mut().find(|(known, head, _)| *head == pid && (pid.is_some() || *known == name)) {
            Some((.., members)) => members.push(process),
            None => families.push((name, pid, vec![process])),
        }
    }
    let family = |(name, pid, mut members): (String, Option<u32>, Vec<&'a Process>)| {
        let head = match pid {
            Some(pid) => by_pid
                .get(&pid)
                .map_or(Listed::Heading(name, format!("PID {pid} · {}", count(members.len(), "worker"))), |head| {
                    Listed::Process(head, false)
                }),
            None => {
                members.sort_by_key(|member| (member.rank, member.rank.map(|_| member.pid)));
                Listed::Heading(name, about_job(&members))
            }
        };
        [head].into_iter().chain(
            members
                .into_iter()
                .filter(move |member| Some(member.pid) != pid)
                .map(|member| Listed::Process(member, true)),
        )
    };
    families.into_iter().flat_map(family).collect()
}

fn about_job(members: &[&Process]) -> String {
    let ranks = members.chunk_by(|a, b| a.rank == b.rank).filter(|same| same[0].rank.is_some()).count();
    match members[0].job.as_ref().and_then(|job| job.size) {
        _ if ranks == 0 => count(members.len(), "worker"),
        Some(size) if size as usize > ranks => format!("{ranks} of {size} ranks"),
        _ => count(ranks, "rank"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_follow_their_parent_wherever_it_sorts() {
        let process = |(pid, parent): (u32, Option<u32>)| Process {
            pid,
            parent: parent.map(|pid| Parent { pid, name: "start".into() }),
            ..Process::default()
        };
        let all = [(4, Some(9)), (1, None), (3, None), (5, Some(4)), (2, Some(1))].map(process);
        let row = |at: usize, is_under| Listed::Process(&all[at], is_under);
        let heading = Listed::Heading("start".into(), "PID 9 · 2 workers".into());
        assert_eq!(
            grouped(&all.each_ref()),
            [heading, row(0, true), row(3, true), row(1, false), row(4, true), row(2, false)]
        );
    }
}
