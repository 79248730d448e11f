"""Real programs end with the same bits after their memory is swapped in mid-run.

Each program defines `run(pause)`, which builds its state afresh, keeps it in globals, and calls `pause()` part way.
It runs twice untouched, to show that it is deterministic, and once with a swap at each pause.
"""

from harness import MIB
from harness.swaps import EXPANDABLE

COMMON = """
import hashlib, torch, vramscope
from torch import nn
torch.backends.cudnn.deterministic = True
def digest(*tensors):
    data = (one.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() for one in tensors)
    return hashlib.sha256(b"".join(data)).hexdigest()
reports = []
def swapper(names):
    '''It swaps at the first pause, back at the second, and so on.'''
    return lambda: reports.append(vramscope.swap(*names, back=len(reports) % 2 == 1))
def train(model, optimizer, loss_of, pause):
    '''It pauses between forward and backward.'''
    global loss
    for step in range(8):
        loss = loss_of(model)
        if step in (2, 4, 6): pause()
        loss.backward(); optimizer.step(); optimizer.zero_grad()
    return digest(loss, *model.parameters())
"""
LLAMA = """
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM
def llama():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=2048, hidden_size=512, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=8,
        attn_implementation="eager",
    )
    return LlamaForCausalLM(config).cuda()
"""


def check(gpu, code, *names, **environment):
    script = gpu.script(COMMON + code, CUBLAS_WORKSPACE_CONFIG=":4096:8", **environment)
    alone = script.value("run(lambda: None)")
    assert script.value("run(lambda: None)") == alone, "the program itself is not deterministic"
    touched = script.value(f"run(swapper({names!r}))")
    reports = script.value("[[one.get(k) for k in ('skipped', 'predicted_bytes', 'freed_bytes')] for one in reports]")
    print(reports)
    assert touched == alone
    assert len(reports) == 3 and not any(skipped for skipped, *_ in reports)
    assert gpu.ledger(script.pid).get("swapped_bytes", 0) > MIB


def test_generate_with_its_weights_and_kv_cache_swapped(gpu):
    code = """
def run(pause):
    global model, cache
    model, cache, seen = llama().eval(), DynamicCache(), []
    def watch(ids, scores):
        seen.append(scores.cpu())
        if len(seen) in (4, 8, 12): pause()
        return scores
    prompt = torch.randint(3, 2048, (4, 128), device="cuda")
    ids = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, do_sample=False, min_new_tokens=16,
        max_new_tokens=16, logits_processor=[watch], pad_token_id=0,
    )
    return digest(ids, *seen)
"""
    check(gpu, LLAMA + code, "model", "cache")


def test_lora_with_checkpointing_and_autocast(gpu):
    code = """
import peft
def run(pause):
    global model, optimizer
    base = llama()
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-3)
    ids = torch.randint(2048, (4, 128), device="cuda")
    def loss_of(model):
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=ids, use_cache=False).logits.float().square().mean()
    return train(model, optimizer, loss_of, pause)
"""
    check(gpu, LLAMA + code, "model", "optimizer", "loss")


def test_a_cudnn_lstm_with_flat_weights_and_dropout(gpu):
    code = """
import warnings; warnings.filterwarnings("error", ".*contiguous chunk.*")
def run(pause):
    global model, optimizer
    torch.manual_seed(0)
    model = nn.LSTM(512, 512, 2, dropout=0.1).cuda()
    optimizer, x = torch.optim.Adam(model.parameters(), fused=True), torch.randn(32, 16, 512, device="cuda")
    return train(model, optimizer, lambda model: model(x)[0].square().mean(), pause)
"""
    check(gpu, code, "model", "optimizer", "loss")


def test_a_compiled_model_between_forward_and_backward(gpu):
    code = """
model = nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024)).cuda()
compiled = torch.compile(model)
def run(pause):
    global optimizer
    torch.manual_seed(0)
    model[0].reset_parameters(); model[2].reset_parameters()
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(256, 1024, device="cuda")
    return train(compiled, optimizer, lambda model: model(x).square().mean(), pause)
"""
    check(gpu, code, "model", "optimizer", "loss", TORCHINDUCTOR_COMPILE_THREADS="1")


KERNEL = """
import triton, triton.language as tl

@triton.jit
def mix(state, counts, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = (tl.load(state + at) * 5 + 1) & 0xFFFFF
    tl.store(state + at, values)
    tl.atomic_add(counts + (values & 0xFFFF), 1, mask=(at & 63) == 0)
"""


def test_a_triton_kernel_with_atomics(gpu):
    (gpu.folder / "own_kernel.py").write_text(KERNEL)
    code = f"""
import sys; sys.path.insert(0, {str(gpu.folder)!r})
from own_kernel import mix
def run(pause):
    global state, counts
    state = torch.arange(2**22, dtype=torch.int32, device="cuda")
    counts = torch.zeros(2**20, dtype=torch.int32, device="cuda")
    for step in range(8):
        if step in (2, 4, 6): pause()
        mix[(2**12,)](state, counts, BLOCK=1024)
    return digest(state, counts)
"""
    check(gpu, code, "state", "counts")


def test_a_resnet_in_channels_last_with_expandable_segments(gpu):
    code = """
from torchvision.models import resnet18
def run(pause):
    global model, optimizer
    torch.manual_seed(0)
    model = resnet18().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    x = torch.randn(16, 3, 128, 128, device="cuda").to(memory_format=torch.channels_last)
    return train(model, optimizer, lambda model: model(x).square().mean(), pause) + digest(*model.buffers())
"""
    check(gpu, code, "model", "optimizer", "loss", **EXPANDABLE)


def test_atomics_of_several_types_on_a_swapped_target(gpu):
    """The sums are small integers, so their order does not matter."""
    code = """
def run(pause):
    global sums
    torch.manual_seed(0)
    types = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)
    sums = [torch.zeros(2**20, dtype=one, device="cuda") for one in types]
    for step in range(8):
        if step in (2, 4, 6): pause()
        at = torch.randint(2**14, (2**15,), device="cuda")
        for one in sums: one.index_add_(0, at, torch.ones(2**15, dtype=one.dtype, device="cuda"))
    return digest(*sums)
"""
    check(gpu, code, "sums")


def test_a_graph_that_is_captured_after_a_swap_survives_the_release_of_host_ram(gpu):
    """The releases pause the program and wait for the GPU, while it captures again and again."""
    code = """
import time
weights, leak = torch.ones(2**22, device="cuda"), [torch.ones(2**22, device="cuda") for _ in range(40)]
weights.sum().item()
def work():
    totals = set()
    while leak:
        leak.pop()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = weights.sum()
            time.sleep(0.1)
        graph.replay(); totals.add(total.item())
    return sorted(totals)
"""
    script = gpu.script(COMMON + code)
    gpu.cli("swap", script.pid, "weights", "leak", "--yes")
    assert script.value("work()") == [2**22]
