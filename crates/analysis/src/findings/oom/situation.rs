//! What the program was doing, by the libraries' frames on its stack. The program's own names prove nothing.

use super::text::Text;

/// A later one may run inside an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Training,
    Evaluation,
    Generation,
    Loading,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trainer {
    Transformers,
    Lightning,
}

/// The end of a file's path, the start of a function's name, and what such a frame shows.
const SIGNS: [(&str, &str, Work, Option<Trainer>); 18] = [
    ("transformers/trainer.py", "_inner_training_loop", Work::Training, Some(Trainer::Transformers)),
    ("transformers/trainer.py", "training_step", Work::Training, Some(Trainer::Transformers)),
    ("transformers/trainer.py", "evaluat", Work::Evaluation, Some(Trainer::Transformers)),
    ("transformers/trainer.py", "prediction_", Work::Evaluation, Some(Trainer::Transformers)),
    ("loops/training_epoch_loop.py", "", Work::Training, Some(Trainer::Lightning)),
    ("lightning/trainer/training_loop.py", "", Work::Training, Some(Trainer::Lightning)),
    ("strategies/strategy.py", "training_step", Work::Training, Some(Trainer::Lightning)),
    ("strategies/strategy.py", "validation_step", Work::Evaluation, Some(Trainer::Lightning)),
    ("loops/evaluation_loop.py", "", Work::Evaluation, Some(Trainer::Lightning)),
    ("loops/prediction_loop.py", "", Work::Evaluation, Some(Trainer::Lightning)),
    ("torch/autograd/__init__.py", "backward", Work::Training, None),
    ("torch/optim/optimizer.py", "", Work::Training, None),
    ("transformers/generation/utils.py", "generate", Work::Generation, None),
    ("/modeling_utils.py", "from_pretrained", Work::Loading, None),
    ("/modeling_utils.py", "_load_", Work::Loading, None),
    ("torch/serialization.py", "load", Work::Loading, None),
    ("safetensors/torch.py", "load", Work::Loading, None),
    ("torch/nn/modules/module.py", "_apply", Work::Loading, None),
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Situation {
    pub work: Option<Work>,
    trainer: Option<Trainer>,
    /// Transformers' Trainer was adding a batch's outputs to all the earlier ones.
    pub is_gathering_outputs: bool,
}

impl Situation {
    /// From each frame's file and function.
    pub fn of<S: AsRef<str>>(frames: impl IntoIterator<Item = (S, S)>) -> Self {
        let mut found = Self::default();
        for (file, function) in frames {
            let is = |end, start| file.as_ref().ends_with(end) && function.as_ref().starts_with(start);
            for (_, _, work, trainer) in SIGNS.iter().filter(|(end, start, ..)| is(*end, *start)) {
                (found.work, found.trainer) = (found.work.max(Some(*work)), found.trainer.or(*trainer));
            }
            found.is_gathering_outputs |= is("transformers/trainer_pt_utils.py", "nested_concat");
        }
        found
    }

    /// Python, IPython and Rich all print a frame's file, perhaps its line, `in`, perhaps its class, and its function.
    pub(super) fn in_traceback(text: Text) -> Self {
        Self::of(text.0.match_indices(".py").flat_map(|(at, ending)| {
            let (file, rest) = text.0.split_at(at + ending.len());
            let rest =
                rest.trim_start_matches("\",line").trim_start_matches(|c: char| c.is_ascii_digit() || ":,".contains(c));
            let function = rest.strip_prefix("in");
            let method = function
                .and_then(|it| it.trim_start_matches(|c: char| c.is_ascii_lowercase() || c == '_').strip_prefix('.'));
            [function, method].into_iter().flatten().map(move |name| (file, name))
        }))
    }

    /// Weights that are being loaded, and a generation's cache, grow as a leak does.
    pub fn grows_by_design(self) -> bool {
        self.work >= Some(Work::Generation)
    }

    pub(super) fn words(self) -> &'static str {
        match self.work {
            Some(Work::Training) => " during training",
            Some(Work::Evaluation) => " during evaluation",
            Some(Work::Generation) => " during generation",
            Some(Work::Loading) => " while weights were being loaded",
            None => "",
        }
    }

    /// How this work needs less, in the trainer's own arguments.
    pub(super) fn cure(self) -> Option<&'static str> {
        Some(match (self.work?, self.trainer) {
            (Work::Loading, _) => {
                "A smaller batch cannot help. Delete any earlier model first, load the weights in bfloat16 or \
                 quantized, or spread them over more GPUs."
            }
            (Work::Generation, _) => "Generate for fewer prompts at a time, or lower `max_new_tokens` or `num_beams`.",
            (Work::Evaluation, Some(Trainer::Transformers)) => "Lower `per_device_eval_batch_size`.",
            (Work::Evaluation, _) => "Lower the `batch_size` of the DataLoader that is being evaluated.",
            (Work::Training, Some(Trainer::Transformers)) => {
                "Halve `per_device_train_batch_size` and double `gradient_accumulation_steps`, or set \
                 `gradient_checkpointing=True`."
            }
            (Work::Training, Some(Trainer::Lightning)) => {
                "Halve the DataLoader's `batch_size` and double the Trainer's `accumulate_grad_batches`, or set \
                 `precision=\"bf16-mixed\"`."
            }
            (Work::Training, None) => {
                "Use less memory at a time: a smaller batch, mixed precision or activation checkpointing."
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_work_counts_and_a_users_own_function_shows_none() {
        let trainer = "/env/transformers/trainer.py";
        let found = Situation::of([(trainer, "evaluation_loop"), (trainer, "_inner_training_loop")]);
        assert_eq!(found.cure(), Some("Lower `per_device_eval_batch_size`."));
        assert_eq!(Situation::of([("trainer.py", "evaluation_loop"), ("app.py", "generate")]), Situation::default());
    }
}
