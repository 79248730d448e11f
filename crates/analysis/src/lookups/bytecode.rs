//! Reads from CPython's bytecode which names and strings a piece of code can still use.

use std::ops::Range;

use rustc_hash::FxHashSet;

/// What an opcode does, as far as names go. The interpreter sorts its own opcodes into these.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Opcode {
    /// It loads or deletes a global. The name's index is the argument, shifted by so many bits.
    Global(u32),
    /// It loads or deletes an attribute, or imports a name.
    Attribute(u32),
    StoreAttribute,
    Constant,
    /// It loads a constant and returns.
    ReturnConstant,
    Jump {
        direction: Direction,
        is_always: bool,
    },
    End,
    ExtendedArgument,
    Cache,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Forward,
    Backward,
    Absolute,
}

pub struct Interpreter {
    /// By number.
    pub opcodes: Vec<Opcode>,
    /// Python 3.10 has none. Each handler lies after its range there, so all that follows counts.
    pub has_exception_table: bool,
}

pub enum Constant {
    /// A string, or those in a tuple or a frozen set.
    Strings(Vec<String>),
    /// A function, a class's body or a comprehension.
    Code(Code),
}

/// The fields of a code object.
#[derive(Default)]
pub struct Code {
    pub bytes: Vec<u8>,
    pub names: Vec<String>,
    pub constants: Vec<Constant>,
    pub exception_table: Vec<u8>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Words {
    pub globals: FxHashSet<String>,
    pub attributes: FxHashSet<String>,
    pub stored_attributes: FxHashSet<String>,
    pub strings: FxHashSet<String>,
}

/// Places are counted in units of two bytes.
struct Instruction {
    at: usize,
    opcode: Opcode,
    argument: usize,
    /// Where the instruction after it starts.
    next: usize,
}

impl Interpreter {
    fn decode(&self, code: &Code) -> Vec<Instruction> {
        let (mut instructions, mut high) = (Vec::<Instruction>::new(), 0);
        for (at, &[number, low]) in code.bytes.as_chunks().0.iter().enumerate() {
            let argument = std::mem::take(&mut high) << 8 | usize::from(low);
            match self.opcodes.get(usize::from(number)).copied().unwrap_or_default() {
                Opcode::Cache => instructions.last_mut().into_iter().for_each(|last| last.next = at + 1),
                Opcode::ExtendedArgument => high = argument,
                opcode => instructions.push(Instruction { at, opcode, argument, next: at + 1 }),
            }
        }
        instructions
    }

    /// Whether each instruction can still run in a frame that is at that byte.
    fn reachable(&self, code: &Code, instructions: &[Instruction], byte: usize) -> Vec<bool> {
        let place = |unit: usize| instructions.partition_point(|one| one.next <= unit);
        let handlers = handlers(&code.exception_table);
        let (mut reached, mut open) = (vec![false; instructions.len()], vec![place(byte / 2)]);
        while let Some(at) = open.pop() {
            if reached.get_mut(at).is_none_or(|flag| std::mem::replace(flag, true)) {
                continue;
            }
            let Instruction { at: unit, opcode, argument, next } = instructions[at];
            open.extend(handlers.iter().filter(|(range, _)| range.contains(&unit)).map(|(_, target)| place(*target)));
            if let Opcode::Jump { direction, .. } = opcode {
                open.push(place(match direction {
                    Direction::Forward => next + argument,
                    Direction::Backward => next.saturating_sub(argument),
                    Direction::Absolute => argument,
                }));
            }
            let stops = matches!(opcode, Opcode::End | Opcode::ReturnConstant | Opcode::Jump { is_always: true, .. });
            if !stops || !self.has_exception_table {
                open.push(at + 1);
            }
        }
        reached
    }

    /// The words of the code and of the code inside it. With the `position` of a frame, only what can still run counts.
    pub fn words(&self, code: &Code, position: Option<usize>) -> Words {
        let (mut words, mut open) = (Words::default(), vec![(code, position)]);
        while let Some((code, position)) = open.pop() {
            let instructions = self.decode(code);
            let reached = position.map(|byte| self.reachable(code, &instructions, byte));
            let live = instructions.iter().enumerate().filter(|(at, _)| reached.as_ref().is_none_or(|it| it[*at]));
            for (_, &Instruction { opcode, argument, .. }) in live {
                let name = |shift: u32| code.names.get(argument >> shift).cloned();
                match (opcode, code.constants.get(argument)) {
                    (Opcode::Global(shift), _) => words.globals.extend(name(shift)),
                    (Opcode::Attribute(shift), _) => words.attributes.extend(name(shift)),
                    (Opcode::StoreAttribute, _) => words.stored_attributes.extend(name(0)),
                    (Opcode::Constant | Opcode::ReturnConstant, Some(Constant::Strings(strings))) => {
                        words.strings.extend(strings.iter().cloned())
                    }
                    (Opcode::Constant, Some(Constant::Code(inner))) => open.push((inner, None)),
                    _ => {}
                }
            }
        }
        words
    }
}

/// Each protected range with its handler. The table is groups of four numbers, of six bits to a byte.
fn handlers(table: &[u8]) -> Vec<(Range<usize>, usize)> {
    let numbers = table.split_inclusive(|byte| byte & 64 == 0);
    let numbers: Vec<_> =
        numbers.map(|digits| digits.iter().fold(0, |high, low| high << 6 | usize::from(low & 63))).collect();
    numbers.as_chunks().0.iter().map(|&[start, length, target, _]| (start..start + length, target)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOAD: u8 = 0;
    const BACK: u8 = 1;
    const END: u8 = 2;
    const CACHE: u8 = 3;
    const EXTENDED: u8 = 4;
    const CONSTANT: u8 = 5;

    /// The globals that are left from that instruction on, as the letters `a`, `b` and so on.
    fn left(units: &[[u8; 2]], exception_table: &[u8], unit: Option<usize>) -> String {
        let back = Opcode::Jump { direction: Direction::Backward, is_always: true };
        let opcodes =
            vec![Opcode::Global(0), back, Opcode::End, Opcode::Cache, Opcode::ExtendedArgument, Opcode::Constant];
        let inner = Code { bytes: vec![LOAD, 0], names: vec!["i".into()], ..Code::default() };
        let code = Code {
            bytes: units.concat(),
            names: (0..300).map(|at| char::from_u32(97 + at).unwrap().into()).collect(),
            constants: vec![Constant::Code(inner)],
            exception_table: exception_table.into(),
        };
        let words = Interpreter { opcodes, has_exception_table: true }.words(&code, unit.map(|unit| 2 * unit));
        std::collections::BTreeSet::from_iter(words.globals).into_iter().collect()
    }

    #[test]
    fn a_frame_counts_from_where_it_is_with_its_loop_and_not_what_lies_before() {
        let units = [[LOAD, 0], [LOAD, 1], [CACHE, 0], [LOAD, 2], [BACK, 5], [CACHE, 0], [LOAD, 3]];
        assert_eq!([left(&units, &[], Some(3)), left(&units, &[], None)], ["bc", "abcd"]);
    }

    #[test]
    fn a_handler_counts_while_its_range_can_still_run() {
        let units = [[LOAD, 0], [LOAD, 1], [END, 0], [LOAD, 2]];
        let table = [128, 1, 3, 0];
        assert_eq!([left(&units, &table, Some(0)), left(&units, &table, Some(1))], ["abc", "b"]);
    }

    #[test]
    fn a_function_that_is_yet_to_be_made_counts_and_so_does_a_long_argument() {
        let units = [[CONSTANT, 0], [EXTENDED, 1], [LOAD, 0]];
        assert_eq!([left(&units, &[], Some(0)), left(&units, &[], Some(1))], ["iš", "š"]);
    }
}
