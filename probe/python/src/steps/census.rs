//! Finds which tensors are weights, gradients, optimizer state and saved activations, from the objects that have them.

use pyo3::{
    prelude::*,
    types::{PyDict, PyInt, PyList, PyWeakrefReference},
};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::peaks::log::{Entry, Module, Role};

use super::{
    allocations::push,
    tensors::{Classes, Seen, Tensors},
};
use crate::search::{
    frames::variable,
    raw::{self, Object},
    torch::Torch,
};

/// Generating text calls each module once for every token, and reading all its tensors would slow that by half.
const NOTED_CALLS: u32 = 2;

/// The items of one of an object's dictionaries.
fn table<'py>(owner: &Object<'py>, name: &str) -> Vec<(Object<'py>, Object<'py>)> {
    let found = raw::attributes(owner).and_then(|own| own.get_item(name).ok()??.cast_into::<PyDict>().ok());
    found.into_iter().flatten().filter(|(_, value)| !value.is_none()).collect()
}

fn class_text(object: &Object, attribute: &str) -> String {
    object.get_type().getattr(attribute).ok().and_then(|found| raw::text(&found)).unwrap_or_default()
}

/// Each with its path, once.
fn modules_in<'py>(root: &Object<'py>) -> Vec<(String, Object<'py>)> {
    let (mut found, mut seen, mut waiting) = (Vec::new(), FxHashSet::default(), vec![(String::new(), root.clone())]);
    while let Some((path, module)) = waiting.pop() {
        if seen.insert(raw::address(&module)) {
            let dot = if path.is_empty() { "" } else { "." };
            let children = table(&module, "_modules").into_iter().rev();
            waiting.extend(
                children.map(|(name, child)| (format!("{path}{dot}{}", raw::text(&name).unwrap_or_default()), child)),
            );
            found.push((path, module));
        }
    }
    found
}

fn parameters_of<'py>(optimizer: &Object<'py>) -> Vec<Object<'py>> {
    let list = |dict: Option<Bound<'py, PyDict>>, key| dict?.get_item(key).ok()??.cast_into::<PyList>().ok();
    let groups = list(raw::attributes(optimizer), "param_groups").into_iter().flatten();
    groups.filter_map(|group| list(group.cast_into().ok(), "params")).flatten().collect()
}

pub fn has_weights(root: &Object) -> bool {
    modules_in(root).iter().any(|(_, module)| !table(module, "_parameters").is_empty())
}

/// The batch size of the DataLoader whose iterator is running in `frame`.
pub fn loader_batch(frame: &Object) -> Option<u64> {
    let attribute = |owner: &Object<'_>, name| raw::attributes(owner)?.get_item(name).ok()?.map(Bound::unbind);
    let sampler = attribute(&variable(frame, 0, "self")?, "_index_sampler")?;
    attribute(sampler.bind(frame.py()), "batch_size")?.bind(frame.py()).cast_exact::<PyInt>().ok()?.extract().ok()
}

/// The models and optimizers that a step has used. It keeps none of them alive.
#[derive(Default)]
pub struct Census {
    pub modules: Vec<Module>,
    pub optimizer_classes: Vec<String>,
    /// By address. The reference tells whether that is still the same object.
    places: FxHashMap<usize, (Py<PyWeakrefReference>, u32)>,
    calls: FxHashMap<u32, u32>,
    optimizers: Vec<Py<PyWeakrefReference>>,
    /// By the address of a parameter, its module.
    owners: FxHashMap<usize, u32>,
    /// The addresses of the gradients that have been noted.
    gradients: FxHashSet<u64>,
}

impl Census {
    fn known(&self, module: &Object) -> Option<u32> {
        let (reference, place) = self.places.get(&raw::address(module))?;
        reference.bind(module.py()).upgrade().map(|_| *place)
    }

    /// Counts a call. Returns the module's place if it has had enough of them for more tensors to tell nothing new.
    pub fn repeated(&mut self, module: &Object) -> Option<u32> {
        let place = self.known(module)?;
        let calls = self.calls.entry(place).or_default();
        *calls += 1;
        (*calls > NOTED_CALLS).then_some(place)
    }

    /// Its place in `modules`. One that is not known yet is a model of its own, and is gone through now.
    pub fn place(&mut self, module: &Object, tensors: &mut Tensors) -> Option<u32> {
        if let Some(place) = self.known(module) {
            return Some(place);
        }
        let root = self.modules.len() as u32;
        for (path, module) in
            modules_in(module).into_iter().filter(|(_, it)| self.known(it).is_none()).collect::<Vec<_>>()
        {
            let (place, package) = (self.modules.len() as u32, class_text(&module, "__module__"));
            self.places.insert(raw::address(&module), (PyWeakrefReference::new(&module).ok()?.unbind(), place));
            let (is_builtin, is_from_transformers) =
                (package.starts_with("torch.nn."), package.starts_with("transformers."));
            self.modules.push(Module {
                root,
                path,
                class: class_text(&module, "__name__"),
                is_builtin,
                is_from_transformers,
            });
            for (_, parameter) in table(&module, "_parameters") {
                self.owners.entry(raw::address(&parameter)).or_insert(place);
                tensors.read(&parameter).inspect(|seen| seen.note(Role::Parameter(Some(place))));
                self.note_gradient(&parameter, tensors);
            }
            table(&module, "_buffers")
                .iter()
                .filter_map(|(_, it)| tensors.read(it))
                .for_each(|seen| seen.note(Role::Buffer(place)));
        }
        Some(root)
    }

    fn note_gradient(&mut self, parameter: &Object, tensors: &mut Tensors) {
        if let Some(seen) = tensors.gradient(parameter) {
            self.gradients.insert(seen.address);
            seen.note(Role::Gradient(self.owners.get(&raw::address(parameter)).copied()));
        }
    }

    fn parameters<'py>(&self, py: Python<'py>) -> Vec<Object<'py>> {
        let modules = self.places.values().filter_map(|(reference, _)| reference.bind(py).upgrade());
        let optimizers = self.optimizers.iter().filter_map(|reference| reference.bind(py).upgrade());
        let of_modules = modules.flat_map(|module| table(&module, "_parameters")).map(|(_, parameter)| parameter);
        let of_optimizers =
            optimizers.flat_map(|it| parameters_of(&it)).filter(|it| !self.owners.contains_key(&raw::address(it)));
        // Before any model has been called, only an optimizer has them.
        of_modules.chain(of_optimizers).collect()
    }

    /// It also says which of those that it has noted before are gone.
    pub fn note_gradients(&mut self, py: Python, tensors: &mut Tensors, is_on_cpu: bool) {
        let before = std::mem::take(&mut self.gradients);
        for parameter in self.parameters(py) {
            self.note_gradient(&parameter, tensors);
        }
        before.difference(&self.gradients).filter(|_| is_on_cpu).for_each(|address| push(Entry::Gone(*address)));
    }

    /// Whether one of `optimizers` has made no update, though it has weights of a model that was called.
    pub fn has_idle(&self, py: Python, optimizers: &[Py<PyWeakrefReference>]) -> bool {
        let alive = |references: &[Py<PyWeakrefReference>]| -> Vec<_> {
            references.iter().filter_map(|reference| reference.bind(py).upgrade()).collect()
        };
        let updated: FxHashSet<_> =
            alive(&self.optimizers).iter().flat_map(parameters_of).map(|it| raw::address(&it)).collect();
        let is_left_out = |weight: &usize| self.owners.contains_key(weight) && !updated.contains(weight);
        alive(optimizers).iter().flat_map(parameters_of).any(|weight| is_left_out(&raw::address(&weight)))
    }

    pub fn note_optimizer(&mut self, optimizer: &Object, tensors: &mut Tensors) -> Option<()> {
        let py = optimizer.py();
        if !self.optimizers.iter().any(|known| known.bind(py).upgrade().is_some_and(|known| known.is(optimizer))) {
            self.optimizers.push(PyWeakrefReference::new(optimizer).ok()?.unbind());
            self.optimizer_classes.push(match &*class_text(optimizer, "__module__") {
                package if package.starts_with("torch.optim.") => class_text(optimizer, "__name__"),
                "__main__" => class_text(optimizer, "__qualname__"),
                package => format!("{package}.{}", class_text(optimizer, "__qualname__")),
            });
        }
        for parameter in parameters_of(optimizer)
            .iter()
            .filter(|it| !self.owners.contains_key(&raw::address(it)))
            .collect::<Vec<_>>()
        {
            tensors.read(parameter).inspect(|seen| seen.note(Role::Parameter(None)));
            self.note_gradient(parameter, tensors);
        }
        for (parameter, state) in table(optimizer, "state") {
            tensors.note_all(&state, Role::State(self.owners.get(&raw::address(&parameter)).copied()));
        }
        Some(())
    }
}

/// Goes through the graph behind `outputs`, as the search does.
pub fn note_saved(outputs: &Object, tensors: &mut Tensors) -> PyResult<()> {
    let py = outputs.py();
    let (mut torch, classes) = (Torch::new(tensors.classes.torch.bind(py), 1, true)?, raw::Classes::new(py)?);
    let mut waiting: Vec<_> =
        tensors.inside(outputs).iter().flat_map(|tensor| torch.tensor(tensor).links).map(|(_, it)| it).collect();
    // A node's Python object is made when it is asked for, so each is kept until the end, or its address could recur.
    let (mut nodes, mut is_node) = (FxHashMap::default(), FxHashMap::default());
    while let Some(object) = waiting.pop() {
        if tensors.is_tensor(&object) {
            tensors.read(&object).inspect(|seen| seen.note(Role::Saved));
        } else if *is_node
            .entry(object.get_type_ptr())
            .or_insert_with(|| torch.is_node_type(&object.get_type(), &classes))
            && nodes.insert(raw::address(&object), object.clone()).is_none()
        {
            waiting.extend(torch.node(&object, &classes).links.into_iter().map(|(_, link)| link));
        }
    }
    Ok(())
}

/// Those of the program's objects that are of `class` or of a subclass.
pub fn instances<'py>(class: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
    let all = crate::gc_pause::gc(class.py())?.call_method0("get_objects")?.cast_into::<PyList>()?;
    let mut verdicts = FxHashMap::default();
    Ok(all
        .iter()
        .filter(|object| *verdicts.entry(object.get_type_ptr()).or_insert_with(|| raw::is_a(object, class)))
        .collect())
}

/// The bytes of all parameters, gradients and optimizer state on a GPU.
pub fn weights_and_state(py: Python, classes: Classes, ordinal: u32) -> PyResult<Option<[u64; 3]>> {
    let (modules, optimizers) = (instances(classes.module.bind(py))?, instances(classes.optimizer.bind(py))?);
    let of_modules = modules.iter().flat_map(|module| table(module, "_parameters")).map(|(_, parameter)| parameter);
    let parameters: Vec<_> = of_modules.chain(optimizers.iter().flat_map(parameters_of)).collect();
    Ok(Tensors::new(classes).without_overrides(py, |tensors| {
        let state: Vec<_> =
            optimizers.iter().flat_map(|it| table(it, "state")).flat_map(|(_, state)| tensors.inside(&state)).collect();
        let found: [Vec<Seen>; 3] = [
            parameters.iter().filter_map(|it| tensors.read(it)).collect(),
            parameters.iter().filter_map(|it| tensors.gradient(it)).collect(),
            state.iter().filter_map(|it| tensors.read(it)).collect(),
        ];
        found.map(|mut all| {
            let bytes = |seen: &Seen| tensors.forms[seen.form as usize].bytes();
            all.retain(|seen| seen.device == ordinal as i8);
            all.sort_by_key(|seen| (seen.address, std::cmp::Reverse(bytes(seen))));
            // Tied weights and views of one flat buffer count once.
            all.dedup_by(|later, earlier| later.address < earlier.address + bytes(earlier));
            all.iter().map(bytes).sum()
        })
    }))
}
