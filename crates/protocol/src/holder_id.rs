//! What a holder or a loss is called in requests and answers. On the wire it is a string such as `var:model`.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{RefOr, Schema},
};

use crate::process_id::ProcessId;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum HolderId {
    Variable(String),
    /// The cell's number, or `_`.
    Output(String),
    /// With its module, or its class.
    Global(String),
    /// The function's name.
    Cache(String),
    Thread(String),
    Task(String),
    Signal(String),
    ExitFunction(String),
    Shell(String),
    /// The object's type, or the function's name.
    Native(String),
    Resource(String),
    /// A hash of its members' ids.
    Joint(String),
    /// A part of a holder, as it was typed.
    Part(String),
    Traceback,
    Libraries,
    Garbage,
    /// Garbage that cannot be collected without running a finalizer.
    GarbageWithFinalizers,
    /// Garbage that the collector cannot free, since its cycle runs through an autograd graph.
    AutogradCycles,
    Workspaces,
    Orphans,
    Shared,
    #[default]
    NoObject,
    /// Only a loss, as are the next two: the variables of the finished calls in stored errors.
    StoredErrors,
    /// The addresses of the tensors that `compact` moves.
    Pointers,
    Process(ProcessId),
    /// From a newer version.
    Unknown(String),
}

type Constructor = fn(String) -> HolderId;

const PREFIXES: [(&str, Constructor); 13] = [
    ("var", HolderId::Variable),
    ("out", HolderId::Output),
    ("global", HolderId::Global),
    ("cache", HolderId::Cache),
    ("thread", HolderId::Thread),
    ("task", HolderId::Task),
    ("signal", HolderId::Signal),
    ("atexit", HolderId::ExitFunction),
    ("shell", HolderId::Shell),
    ("native", HolderId::Native),
    ("resource", HolderId::Resource),
    ("joint", HolderId::Joint),
    ("part", HolderId::Part),
];

const WORDS: [(&str, HolderId); 11] = [
    ("traceback", HolderId::Traceback),
    ("libraries", HolderId::Libraries),
    ("garbage", HolderId::Garbage),
    ("garbage-with-finalizers", HolderId::GarbageWithFinalizers),
    ("autograd-cycles", HolderId::AutogradCycles),
    ("workspaces", HolderId::Workspaces),
    ("orphans", HolderId::Orphans),
    ("shared", HolderId::Shared),
    ("no-object", HolderId::NoObject),
    ("stored-errors", HolderId::StoredErrors),
    ("pointers", HolderId::Pointers),
];

impl HolderId {
    pub fn main_thread() -> Self {
        Self::Thread("main".into())
    }

    /// What follows the colon, in the ids that have one.
    pub fn key(&self) -> Option<&str> {
        use HolderId::*;
        match self {
            Variable(key) | Output(key) | Global(key) | Cache(key) | Thread(key) | Task(key) | Signal(key)
            | ExitFunction(key) | Shell(key) | Native(key) | Resource(key) | Joint(key) | Part(key) => Some(key),
            _ => None,
        }
    }

    fn prefix(&self) -> Option<(&'static str, Constructor)> {
        let kind = std::mem::discriminant(self);
        PREFIXES.into_iter().find(|(_, make)| std::mem::discriminant(&make(String::new())) == kind)
    }

    /// An id of the same sort whose key goes on with `more`, as a module's attribute does from the module's name.
    pub fn extended(&self, more: &str) -> Self {
        self.prefix().zip(self.key()).map_or_else(|| self.clone(), |((_, make), key)| make(format!("{key}{more}")))
    }

    pub fn process(&self) -> Option<ProcessId> {
        if let Self::Process(id) = self { Some(*id) } else { None }
    }
}

impl fmt::Display for HolderId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self, self.prefix().zip(self.key())) {
            (_, Some(((prefix, _), key))) => write!(f, "{prefix}:{key}"),
            (Self::Process(id), _) => write!(f, "{id}"),
            (Self::Unknown(text), _) => f.write_str(text),
            _ => f.write_str(WORDS.into_iter().find(|(_, id)| id == self).map_or("", |(word, _)| word)),
        }
    }
}

impl From<&str> for HolderId {
    fn from(text: &str) -> Self {
        let keyed = text.split_once(':').and_then(|(prefix, key)| {
            PREFIXES.into_iter().find(|(known, _)| *known == prefix).map(|(_, make)| make(key.into()))
        });
        (keyed.or_else(|| WORDS.into_iter().find(|(word, _)| *word == text).map(|(_, id)| id)))
            .unwrap_or_else(|| text.parse().map_or_else(|_| Self::Unknown(text.into()), Self::Process))
    }
}

impl From<String> for HolderId {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<HolderId> for String {
    fn from(id: HolderId) -> Self {
        id.to_string()
    }
}

impl ToSchema for HolderId {}

impl PartialSchema for HolderId {
    fn schema() -> RefOr<Schema> {
        String::schema()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_reads_back_and_so_does_one_from_a_newer_version() {
        let keyed = PREFIXES.map(|(_, make)| make("a:b c".into()));
        let others = [HolderId::Process(ProcessId { pid: 4, start: 7 }), HolderId::Unknown("moon:dark".into())];
        for id in keyed.into_iter().chain(WORDS.map(|(_, id)| id)).chain(others) {
            assert_eq!(HolderId::from(id.to_string()), id);
        }
        assert_eq!(HolderId::from("global:lib.").extended("TABLE").to_string(), "global:lib.TABLE");
    }
}
