//! Decodes bytecode into the few kinds of instruction that tell how a program uses its names.

use pyo3::{
    prelude::*,
    types::{PyBytes, PyInt, PySlice},
};

use super::{
    context::SearchContext,
    raw::{self, Object},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Global(String),
    Attribute(String),
    StoreAttribute(String),
    Local(String),
    Text(String),
    Number(i64),
    Slice,
    /// The code of a function or a comprehension, by its place among the constants.
    Code(usize),
    Subscript,
    StoreItem,
    Call,
    Iterate,
    /// The target is counted in units of two bytes, as every place here is.
    Jump {
        target: usize,
        is_always: bool,
    },
    End,
    Other,
}

pub struct Instruction {
    pub at: usize,
    pub op: Op,
    opcode: u8,
    argument: usize,
    /// Set where one opcode does two things.
    own_effect: Option<isize>,
}

impl Instruction {
    /// By how much it changes the depth of the stack.
    pub fn effect(&self, context: &SearchContext) -> Option<isize> {
        let ask = &context.stack_effect;
        self.own_effect.or_else(|| {
            ask.call1((self.opcode, self.argument)).or_else(|_| ask.call1((self.opcode,))).ok()?.extract().ok()
        })
    }
}

pub fn table<'py>(code: &Object<'py>, name: &str) -> Vec<Object<'py>> {
    code.getattr(name).iter().flat_map(raw::items).collect()
}

pub fn texts(code: &Object, name: &str) -> Vec<String> {
    table(code, name).iter().filter_map(raw::text).collect()
}

/// The code, and that of the functions and comprehensions inside it.
pub fn with_nested<'py>(code: &Object<'py>) -> Vec<Object<'py>> {
    let (mut all, mut at) = (vec![code.clone()], 0);
    while let Some(outer) = all.get(at) {
        all.extend(table(outer, "co_consts").into_iter().filter(|constant| constant.get_type().is(code.get_type())));
        at += 1;
    }
    all
}

fn bytes_of(code: &Object, name: &str) -> Vec<u8> {
    let bytes = code.getattr(name).ok().and_then(|bytes| bytes.cast_into::<PyBytes>().ok());
    bytes.map(|bytes| bytes.as_bytes().to_vec()).unwrap_or_default()
}

fn constant(code: &Object, constants: &[Object], at: usize) -> Op {
    match constants.get(at) {
        Some(value) if value.get_type().is(code.get_type()) => Op::Code(at),
        Some(value) if value.is_exact_instance_of::<PyInt>() => value.extract().map_or(Op::Other, Op::Number),
        Some(value) if value.is_exact_instance_of::<PySlice>() => Op::Slice,
        value => value.and_then(raw::text).map_or(Op::Other, Op::Text),
    }
}

pub fn decode(context: &SearchContext, code: &Object) -> Vec<Instruction> {
    let (names, constants, bytes) = (texts(code, "co_names"), table(code, "co_consts"), bytes_of(code, "co_code"));
    let mut locals = texts(code, "co_varnames");
    let cells = [texts(code, "co_cellvars"), texts(code, "co_freevars")].concat();
    locals.extend(cells.iter().filter(|cell| !locals.contains(cell)).cloned().collect::<Vec<_>>());
    // Before 3.11, cells are numbered apart from the other variables.
    let cells = if code.py().version_info().minor == 10 { &cells } else { &locals };
    let units: &[[u8; 2]] = bytes.as_chunks().0;
    let kind =
        |opcode: u8| context.opcodes.get(usize::from(opcode)).map_or(("other", 0), |(kind, detail)| (&**kind, *detail));
    let (mut instructions, mut high) = (Vec::new(), 0);
    for (at, &[opcode, low]) in units.iter().enumerate() {
        let argument = std::mem::take(&mut high) << 8 | usize::from(low);
        let (own_kind, detail) = kind(opcode);
        let named = |table: &[String], at: usize, op: fn(String) -> Op| table.get(at).cloned().map_or(Op::Other, op);
        let next = || at + 1 + units[at + 1..].iter().take_while(|unit| kind(unit[0]).0 == "cache").count();
        let jump = |target| Op::Jump { target, is_always: detail == 1 };
        let mut push = |op, own_effect| instructions.push(Instruction { at, op, opcode, argument, own_effect });
        let op = match own_kind {
            "cache" => continue,
            "extended" => {
                high = argument;
                continue;
            }
            "two_locals" | "store_and_local" => {
                match own_kind {
                    "two_locals" => push(named(&locals, argument >> 4, Op::Local), Some(1)),
                    _ => push(Op::Other, Some(-1)),
                }
                push(named(&locals, argument & 15, Op::Local), Some(1));
                continue;
            }
            "global" => named(&names, argument >> detail, Op::Global),
            "attribute" => named(&names, argument >> detail, Op::Attribute),
            "store_attribute" => named(&names, argument, Op::StoreAttribute),
            "local" => named(&locals, argument, Op::Local),
            "cell" => named(cells, argument, Op::Local),
            "constant" => constant(code, &constants, argument),
            "number" => Op::Number(argument as i64),
            "minus_one" if argument == detail => Op::Number(-1),
            "slice" => Op::Slice,
            "subscript" => Op::Subscript,
            "operator" if argument == detail => Op::Subscript,
            "store_item" => Op::StoreItem,
            "call" => Op::Call,
            "iterate" => Op::Iterate,
            "jump" => jump(next() + argument),
            "jump_back" => jump(next().saturating_sub(argument)),
            "jump_to" => jump(argument),
            "end" => Op::End,
            _ => Op::Other,
        };
        push(op, None);
    }
    instructions
}

/// Each protected range with its handler. The table is groups of four numbers, of six bits to a byte.
fn handlers(code: &Object) -> Vec<(std::ops::Range<usize>, usize)> {
    let bytes = bytes_of(code, "co_exceptiontable");
    let numbers = bytes.split_inclusive(|byte| byte & 64 == 0);
    let numbers: Vec<_> =
        numbers.map(|digits| digits.iter().fold(0, |high, low| high << 6 | usize::from(low & 63))).collect();
    numbers.as_chunks().0.iter().map(|&[start, length, target, _]| (start..start + length, target)).collect()
}

/// Whether each instruction can still run in a frame that is at that byte.
pub fn reachable(code: &Object, instructions: &[Instruction], byte: usize) -> Vec<bool> {
    let place = |unit: usize| instructions.partition_point(|one| one.at < unit);
    let handlers = handlers(code);
    // 3.10 has no table of handlers. Each lies after its range, so all that follows counts.
    let always_falls_through = code.py().version_info().minor == 10;
    let mut reached = vec![false; instructions.len()];
    let mut open = vec![place(byte / 2 + 1).saturating_sub(1)];
    while let Some(at) = open.pop() {
        if reached.get_mut(at).is_none_or(|flag| std::mem::replace(flag, true)) {
            continue;
        }
        let Instruction { op, at: unit, .. } = &instructions[at];
        open.extend(handlers.iter().filter(|(range, _)| range.contains(unit)).map(|(_, target)| place(*target)));
        if let Op::Jump { target, .. } = op {
            open.push(place(*target));
        }
        if always_falls_through || !matches!(op, Op::End | Op::Jump { is_always: true, .. }) {
            open.push(at + 1);
        }
    }
    reached
}
