"""Models, and each change that a what-if names, made as its line says. It needs Transformers, PEFT, torchvision and
PyTorch Geometric.

`Job(name, device, what_if)` is a program, and calling it makes one step.
"""

import contextlib
import fnmatch
import functools
import typing

import step_shapes
import torch
import torch.distributed as dist
import torchvision
import transformers as hf
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "num_attention_heads": 16}
CHUNKS = 8


class Model(typing.NamedTuple):
    make: object
    batch: int
    # It takes the batch size and the length.
    inputs: object
    # It takes the model and the inputs, and returns the loss.
    work: object
    length: int | None = None


def images(batch, _):
    return torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))


def tokens(batch, length):
    return (torch.randint(3, 20_000, (batch, length)),) * 2


def gpt2(**options):
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_positions=2048, **options))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(max_position_embeddings=1024))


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


def search_beams(model, inputs, _):
    return model.generate(inputs, num_beams=4, max_new_tokens=12, min_new_tokens=12, do_sample=False, pad_token_id=0)


def call(model, *inputs):
    return model(*inputs)


def shaped(kind, width, batch, length=None):
    return Model(lambda: kind(width), batch, lambda *sizes: kind(width).inputs(*sizes), call, length)


def two_views(batch, _):
    return [torch.randn(batch, 3, 32, 32) for _ in range(2)]


def contrast_views(model, *views):
    z = torch.nn.functional.normalize(model(torch.cat(views)))
    scores = (z @ z.T / 0.1).fill_diagonal_(-1e4)
    return cross_entropy(scores, torch.arange(len(z), device=z.device).roll(len(z) // 2))


def images_with_boxes(batch, _):
    corners = torch.tensor([[10.0, 20, 150, 200], [100, 60, 300, 280], [40, 150, 120, 300]])
    return [torch.rand(3, 320, 320) for _ in range(batch)], [corners.clone() for _ in range(batch)]


def detector(name):
    make = getattr(torchvision.models.detection, name)
    return lambda: make(weights=None, weights_backbone=None, num_classes=21, min_size=320, max_size=320)


def detect(model, images, boxes):
    targets = [{"boxes": it, "labels": it.new_ones(len(it), dtype=torch.long)} for it in boxes]
    return sum(model(images, targets).values())


def graphs(batch, _):
    from torch_geometric.data import Batch, Data

    one = Data(torch.randn(45, 32), torch.randint(45, (2, 310)), y=torch.tensor([1]))
    return [Batch.from_data_list([one] * batch)]


def graph_network(name, **options):
    import torch_geometric

    return getattr(torch_geometric.nn, name)(32, 256, 3, 10, **options)


def classify_graphs(model, data):
    from torch_geometric.nn import global_mean_pool

    return cross_entropy(global_mean_pool(model(data.x, data.edge_index), data.batch), data.y)


class PackedGru(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(20_000, 256), torch.nn.Linear(1024, 2)
        self.gru = torch.nn.GRU(256, 512, 2, batch_first=True, bidirectional=True, dropout=0.1)

    def forward(self, words, _):
        lengths = [words.shape[1] // (1 + at % 2) for at in range(len(words))]
        packed = torch.nn.utils.rnn.pack_padded_sequence(self.embed(words), lengths, True, enforce_sorted=False)
        states, _ = torch.nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0], True)
        return cross_entropy(self.head(states.amax(1)), words[:, 0] % 2)


class Translator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(20_000, 512), torch.nn.Linear(512, 20_000)
        self.layers = torch.nn.Transformer(512, 8, 3, 3)

    def forward(self, source, target):
        mask = self.layers.generate_square_subsequent_mask(len(target) - 1, device=target.device)
        x = self.layers(self.embed(source), self.embed(target[:-1]), tgt_mask=mask)
        return cross_entropy(self.head(x).flatten(0, 1), target[1:].flatten())


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = torch.nn.ModuleList(torch.nn.EmbeddingBag(20_000, 64) for _ in range(26))
        self.bottom, self.top = torchvision.ops.MLP(13, [512, 256, 64]), torchvision.ops.MLP(415, [1024, 512, 1])

    def forward(self, numbers, categories, clicks):
        dense = self.bottom(numbers)
        x = torch.stack([dense, *(bag(categories[:, at]) for at, bag in enumerate(self.bags))], 1)
        rows, columns = torch.tril_indices(27, 27, -1, device=x.device)
        scores = self.top(torch.cat([dense, (x @ x.mT)[:, rows, columns]], 1))
        return torch.nn.functional.binary_cross_entropy_with_logits(scores[:, 0], clicks)


def clip():
    layers = {"num_hidden_layers": 4}
    return hf.CLIPModel(hf.CLIPConfig(text_config={**layers, "max_position_embeddings": 256}, vision_config=layers))


RESNET = Model(torchvision.models.resnet50, 32, images, classify)
BERT = Model(bert, 8, tokens, predict_tokens, 256)
# Every what-if is tried on these.
MODELS = {
    "ResNet-50": RESNET,
    "BERT": BERT,
    "GPT-2": Model(gpt2, 4, tokens, predict_tokens, 512),
    "Llama with LoRA": Model(lora, 4, tokens, predict_tokens, 512),
    "Llama generating": Model(llama, 16, tokens, generate, 512),
    "ResNet-50 evaluated": RESNET,
    "BERT evaluated": BERT,
    "ViT": Model(torchvision.models.vit_b_16, 16, images, classify),
    "ConvNeXt": Model(torchvision.models.convnext_tiny, 32, images, classify),
    "GPT-2 on one short text": Model(gpt2, 1, tokens, predict_tokens, 64),
    "T5": Model(
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0)), 8, tokens, predict_tokens, 256
    ),
}
# On the rest, only other batch sizes and lengths are tried.
OTHER_SHAPES = {
    "LSTM": shaped(step_shapes.Lstm, 1024, 64, 128),
    "Sequence-first encoder": shaped(step_shapes.SequenceFirst, 512, 32, 256),
    "Written-out attention": shaped(step_shapes.WrittenOutAttention, 512, 16, 256),
    "GRU cell in a loop": shaped(step_shapes.CellInALoop, 1024, 128, 48),
    "U-Net": shaped(step_shapes.UNet, 256, 16),
    "Contrastive loss": shaped(step_shapes.Contrastive, 256, 1024),
    "SimCLR": Model(functools.partial(torchvision.models.resnet18, num_classes=128), 512, two_views, contrast_views),
    "Faster R-CNN": Model(detector("fasterrcnn_resnet50_fpn"), 4, images_with_boxes, detect),
    "GCN": Model(lambda: graph_network("GCN"), 512, graphs, classify_graphs),
    "GPT-2 with beams, generating": Model(functools.partial(gpt2, n_layer=4), 8, tokens, search_beams, 256),
}
# These were first recorded after the method was fixed.
HELD_OUT = {
    "Packed GRU": Model(PackedGru, 64, tokens, call, 200),
    "Sequence-first translator": Model(
        Translator, 32, lambda batch, length: [it.T.contiguous() for it in tokens(batch, length)], call, 100
    ),
    "CLIP": Model(
        clip,
        64,
        lambda batch, length: (tokens(batch, length)[0], images(batch, None)[0]),
        lambda model, words, images: model(words, images, return_loss=True).loss,
        64,
    ),
    "RetinaNet": Model(detector("retinanet_resnet50_fpn"), 4, images_with_boxes, detect),
    "GAT": Model(lambda: graph_network("GAT", heads=4), 256, graphs, classify_graphs),
    "BART with beams, generating": Model(
        lambda: hf.BartForConditionalGeneration(hf.BartConfig(encoder_layers=3, decoder_layers=3)),
        8,
        tokens,
        search_beams,
        256,
    ),
    "Swin": Model(torchvision.models.swin_t, 8, images, classify),
    "DeepLabV3": Model(
        lambda: torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None),
        8,
        lambda batch, _: (torch.randn(batch, 3, 384, 384), torch.randint(21, (batch, 384, 384))),
        lambda model, images, masks: cross_entropy(model(images)["out"], masks),
    ),
    "Wav2Vec2": Model(
        lambda: hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(num_hidden_layers=4, layerdrop=0.0, apply_spec_augment=False)),
        4,
        lambda batch, length: (torch.randn(batch, length), torch.randint(1, 32, (batch, 10))),
        predict_tokens,
        64_000,
    ),
    "Recommender": Model(
        Recommender,
        8192,
        lambda batch, _: (torch.randn(batch, 13), torch.randint(20_000, (batch, 26, 3)), torch.rand(batch)),
        call,
    ),
}
EVERY_MODEL = MODELS | OTHER_SHAPES | HELD_OUT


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
        make, self.batch, make_inputs, self.work, length = EVERY_MODEL[name]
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
            case "length":
                length = what_if["length"]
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
        made = make_inputs(self.batch, length)
        self.inputs = [[it.to(device) for it in one] if type(one) is list else one.to(device) for one in made]

    def __call__(self):
        chunks = (one.chunk(self.parts) if self.parts > 1 else [one] for one in self.inputs)
        for part in zip(*chunks, strict=True):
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
