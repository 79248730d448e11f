//! Tells from bytecode what a program does with a container, so that it can be emptied under that program.

use rustc_hash::FxHashSet;

use super::{
    bytecode::{Instruction, Op},
    context::SearchContext,
};

const FILLING_METHODS: [&str; 8] =
    ["add", "append", "appendleft", "extend", "insert", "setdefault", "update", "add_module"];
const TAKING_METHODS: [&str; 3] = ["pop", "popleft", "popitem"];
const ITERATING_METHODS: [&str; 3] = ["values", "items", "keys"];
/// They take an empty container as well as any.
const TOLERANT_FUNCTIONS: [&str; 7] = ["len", "bool", "print", "id", "type", "repr", "isinstance"];
/// From its load, a value is followed for so many instructions.
const MAX_DISTANCE: usize = 40;

#[derive(Clone, Default)]
pub struct Access {
    pub adds: bool,
    pub stores_items: bool,
    pub iterates: bool,
    /// It reads an entry whose key it works out.
    pub looks_up: bool,
    /// How many entries it may count on, as `items[-1]` and `max(items)` do on one.
    pub least_length: usize,
    /// The constant keys that it reads.
    pub fields: FxHashSet<String>,
}

impl Access {
    /// Adds what is done with the value that `instructions[load]` loads or, past `levels` subscripts, with its items.
    pub fn follow(&mut self, context: &SearchContext, instructions: &[Instruction], load: usize, mut levels: usize) {
        // How deep the stack is, from that value on.
        let mut depth = 1;
        for (at, one) in instructions.iter().enumerate().skip(load + 1).take(MAX_DISTANCE) {
            let Some(effect) = one.effect(context) else { return };
            match (&one.op, depth) {
                (Op::Subscript, 2) if levels > 0 => levels -= 1,
                (Op::Subscript, 2) => return self.read(&instructions[at - 1].op),
                (Op::StoreItem, 2) => return self.stores_items |= levels == 0,
                // As in `table.setdefault(key, []).append(item)`, where the item is not followed.
                (Op::Attribute(name), 1) if levels > 0 => return self.adds |= name == "setdefault",
                (Op::Attribute(name), 1) => {
                    let is_looped_over = instructions[at..].iter().take(4).any(|next| next.op == Op::Iterate);
                    return self.call_method(name, is_looped_over);
                }
                (Op::Iterate, 1) => return self.iterates = true,
                (Op::Call, _) if depth + effect <= 1 && effect < 0 => {
                    let before = instructions[..load].iter().rev().take(6);
                    let callee =
                        before.filter_map(|one| if let Op::Global(name) = &one.op { Some(&**name) } else { None });
                    if !callee.take(2).any(|name| TOLERANT_FUNCTIONS.contains(&name)) {
                        self.least_length = self.least_length.max(1);
                    }
                    return;
                }
                (Op::Jump { .. } | Op::End, _) => return,
                _ => {}
            }
            depth += effect;
            if depth <= 0 {
                return;
            }
        }
    }

    fn read(&mut self, key: &Op) {
        match key {
            Op::Slice => {}
            Op::Text(field) => _ = self.fields.insert(field.clone()),
            Op::Number(index) => {
                self.least_length = self.least_length.max(index.unsigned_abs() as usize + usize::from(*index >= 0));
            }
            _ => self.looks_up = true,
        }
    }

    fn call_method(&mut self, name: &str, is_looped_over: bool) {
        self.adds |= FILLING_METHODS.contains(&name);
        self.iterates |= ITERATING_METHODS.contains(&name);
        let counts_on_one = TAKING_METHODS.contains(&name) || (ITERATING_METHODS.contains(&name) && !is_looped_over);
        self.least_length = self.least_length.max(usize::from(counts_on_one));
    }
}
