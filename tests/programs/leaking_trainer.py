"""Transformers' Trainer with a metric that keeps its first logits. It has never heard of vramscope.

It adds the time of each step to the file `steps`. At step 140 it waits for the file `go`, and it prints a digest at the end.
"""

import os
import time

import torch
import transformers

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, attn_implementation="eager"))
data = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (1280, 128))]


class Trainer(transformers.Trainer):
    seen = []  # noqa: RUF012

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        if self.state.global_step < 20:
            self.seen.append(outputs.logits.detach())
        with open("steps", "a") as steps:
            print(time.perf_counter(), file=steps)
        while self.state.global_step == 140 and not os.path.exists("go"):
            time.sleep(0.01)
        return outputs.loss


arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, max_steps=200, save_strategy="no", report_to=[], disable_tqdm=True
)
Trainer(model, arguments, train_dataset=data).train()
print("DIGEST", [sum(one.double().sum().item() for one in tensors) for tensors in (model.parameters(), Trainer.seen)])
