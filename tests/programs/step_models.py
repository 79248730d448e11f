"""Models, and each change that a what-if names, made as its line says. It needs Transformers, PEFT and torchvision.

`Job(name, device, batch, what_if)` is a program, and calling it makes one step.
"""

import contextlib
import fnmatch
import functools

import torch
import torch.distributed as dist
import torchvision
import transformers as hf
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "num_attention_heads": 16}
CHUNKS = 8


def images(batch):
    return torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))


def tokens(length):
    return lambda batch: (torch.randint(20_000, (batch, length)),) * 2


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=16, target_modules="all-linear"))


def classify(model, inputs, labels):
    return cross_entropy(model(inputs), labels)


def predict_tokens(model, inputs, labels):
    return model(inputs, labels=labels).loss


def generate(model, inputs, _):
    return model.generate(inputs, max_new_tokens=24, min_new_tokens=24, do_sample=False, pad_token_id=0)


# The model, its batch size, its inputs, and what a step does with both.
MODELS = {
    "ResNet-50": (torchvision.models.resnet50, 32, images, classify),
    "BERT": (lambda: hf.BertForMaskedLM(hf.BertConfig()), 8, tokens(256), predict_tokens),
    "GPT-2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config()), 4, tokens(512), predict_tokens),
    "Llama with LoRA": (lora, 4, tokens(512), predict_tokens),
    "Llama generating": (llama, 16, tokens(512), generate),
    "ResNet-50 evaluated": (torchvision.models.resnet50, 32, images, classify),
    "BERT evaluated": (lambda: hf.BertForMaskedLM(hf.BertConfig()), 8, tokens(256), predict_tokens),
    "ViT": (torchvision.models.vit_b_16, 16, images, classify),
    "ConvNeXt": (torchvision.models.convnext_tiny, 32, images, classify),
    "GPT-2 on one short text": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config()), 1, tokens(64), predict_tokens),
    "T5": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0)),
        8,
        tokens(256),
        predict_tokens,
    ),
}


def named(model, patterns):
    depths = {pattern: pattern.count(".") for pattern in patterns}
    is_named = lambda path: any(fnmatch.fnmatch(path, it) and path.count(".") == depths[it] for it in depths)  # noqa: E731
    return [module for path, module in model.named_modules() if is_named(path)]


def shard(model, ranks):
    """One rank of several. The others are imagined, which changes the values and no size."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    mesh = init_device_mesh("cuda", (ranks,))
    lists = [it for it in model.modules() if isinstance(it, torch.nn.ModuleList | torch.nn.Sequential)]
    layers = [it for one in lists for it in one if type(it).__name__.endswith(("Layer", "Block", "Bottleneck"))]
    for layer in [*dict.fromkeys(layers), model]:
        fully_shard(layer, mesh=mesh)


def chunked_loss(model, inputs, labels):
    head = model.get_output_embeddings()
    head.forward = lambda hidden: hidden
    hidden = model(inputs, **({"decoder_input_ids": labels} if model.config.is_encoder_decoder else {})).logits
    del head.forward
    head_and_loss = lambda hidden, labels: cross_entropy(head(hidden), labels)  # noqa: E731
    parts = zip(hidden.flatten(0, 1).chunk(CHUNKS), labels.flatten().chunk(CHUNKS), strict=True)
    return sum(checkpoint(head_and_loss, *part, use_reentrant=False) for part in parts)


class Job:
    def __init__(self, name, device, what_if=None):
        make, self.batch, make_inputs, self.work = MODELS[name]
        what_if = what_if or {"change": None}
        self.change, self.device, self.parts = what_if["change"], device, 1
        self.is_training = not name.endswith(("generating", "evaluated"))
        torch.manual_seed(0)
        with torch.device(device):
            self.model = make().train(self.is_training)
        options, optimizer = {}, torch.optim.AdamW
        match self.change:
            case "batch":
                self.batch = what_if["batch"]
            case "accumulation":
                self.parts = self.batch // what_if["batch"]
            case "checkpointing" if "gradient_checkpointing_enable" in what_if["how"]:
                self.model.gradient_checkpointing_enable()
            case "checkpointing":
                for layer in named(self.model, what_if["modules"]):
                    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
            case "fused_optimizer":
                options = {"fused": True}
            case "eight_bit_optimizer":
                from bitsandbytes.optim import AdamW8bit as optimizer
            case "chunked_loss":
                self.work = chunked_loss
            case "sharding":
                shard(self.model, what_if["ranks"])
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = optimizer(trained, lr=1e-6, **options) if self.is_training else None
        self.inputs = [one.to(device) for one in make_inputs(self.batch)]

    def __call__(self):
        for part in zip(*(one.chunk(self.parts) for one in self.inputs), strict=True):
            with (
                torch.autocast(self.device, torch.bfloat16, enabled=self.change == "autocast"),
                torch.no_grad() if self.change == "no_grad" else contextlib.nullcontext(),
            ):
                loss = self.work(self.model, *part)
            if self.is_training:
                (loss / self.parts).backward()
        if self.is_training:
            self.optimizer.step()
            self.optimizer.zero_grad()
