"""How `peak` finds the batch and follows it, on the CPU. Each prediction is set beside a recording at that size."""

import pytest
from harness.peaks import START

RECORD = """
from step_shapes import *
def measure(work, **options):
    with vramscope.peak(**options) as found:
        work()
    return found.result
def sized(found): return [it for it in found["what_if"] if it["change"] in ("batch", "length")]
def errors(kind, width, batch, length):
    found = measure(Step(kind, width, batch, length)(), batch=batch)
    changes = [it for it in sized(found) if "largest" not in it["title"]]
    real = lambda it: measure(Step(kind, width, it["batch"] or batch, it["length"] or length)())["peak_bytes"]
    return found["input"], {it["title"]: it["peak_bytes"] / real(it) - 1 for it in changes}
"""
# The model's class and width, the batch and the length, and their axes. Equal sizes are there to be confused.
CASES = [
    ("Perceptron", 256, 256, None, 0, None),
    ("SequenceFirst", 32, 32, 32, 1, 0),
    ("SequenceFirst", 64, 1, 64, 1, 0),
    ("WrittenOutAttention", 64, 16, 16, 0, 1),
    ("WrittenOutAttention", 64, 1, 128, 0, 1),
    ("Lstm", 64, 64, 64, 1, 0),
    ("CellInALoop", 64, 16, 24, 0, 1),
    ("Contrastive", 256, 128, None, 0, None),
    ("UNet", 32, 32, None, 0, None),
    ("ListOfImages", 64, 4, None, None, None),
    ("ListOfImages", 48, 20, None, None, None),
    ("Graphs", 64, 16, None, 0, None),
]


@pytest.fixture
def script(lab):
    return lab.script(START + RECORD)


def test_told_the_batch_it_predicts_other_batches_and_lengths(script):
    for *model, batch, length, batch_axis, sequence_axis in CASES:
        taken, errors = script.value(f"errors{(*model, batch, length)}")
        assert (taken["batch_axis"], taken["sequence_axis"]) == (batch_axis, sequence_axis), model
        assert len(errors) == (2 if batch == 1 else 4) + (4 if length else 0), (model, errors)
        assert max(map(abs, errors.values())) < 0.05, (model, errors)


def test_the_batch_is_found_only_from_evidence(script):
    def found(step):
        result = script.value(f"measure({step})")
        asks = any("`--batch`" in note for note in result["notes"])
        assert asks == (result["batch"] is None) == (result["largest_batch"] is None)
        assert asks != any(one["batch"] for one in result["what_if"])
        return result["batch"], result["input"]["batch_source"]

    for step, batch in [("'SequenceFirst', 32, 6, 20", 6), ("'Lstm', 32, 6, 20", 6), ("'UNet', 16, 5", 5)]:
        assert found(f"Step({step})") == (batch, "operators")
    for step in ["'Perceptron', 64, 5", "'Contrastive', 64, 5", "'ListOfImages', 16, 5", "'Graphs', 64, 5"]:
        assert found(f"Step({step})") == (None, None)
    script.run("""
net, images = UNet(16), torch.utils.data.TensorDataset(*UNet(16).inputs(11, None))
doubled = lambda *tensors: net(*(torch.cat([it, it]) for it in tensors)).backward()
batches = iter(torch.utils.data.DataLoader(images, 6, num_workers=1))""")
    assert found("lambda: doubled(*images[:6])") == (None, None)
    assert found("lambda: doubled(*next(batches))") == (6, "data_loader")
    # The last batch has the five samples that are left.
    assert found("lambda: net(*next(batches))") == (5, "operators")


def test_the_input_and_its_axes_are_shown(script):
    script.run("with vramscope.peak() as found: Step('Lstm', 32, 6, 20)()")
    shown = "input is int64[20, 6]. Axis 1 is the batch (as the model's layers use it), and axis 0 is the sequence."
    assert shown in script.value("str(found)")


@pytest.mark.parametrize(
    ("work", "batch", "reason"),
    [
        ("Step('Lstm', 32, 6, 20)()", 7, "No axis of the input can be a batch of 7"),
        ("lambda: net(x).sum().add(torch.rand(3_000_017).sum()).backward()", 96, "`aten::rand` depends on the batch"),
        ("lambda: (net(x), torch.UntypedStorage(2**24))", 96, "memory that no PyTorch operator allocated"),
    ],
)
def test_no_figure_is_given_for_what_cannot_be_followed(script, work, batch, reason):
    script.run("net, x = nn.Linear(64, 512), torch.rand(96, 64)")
    found = script.value(f"measure({work}, batch={batch})")
    assert (found["largest_batch"], [one["title"] for one in found["what_if"] if one["batch"]]) == (None, [])
    assert any(reason in note for note in found["notes"]), found["notes"]


# The step, the axis, the sizes that are predicted, and the reason for the rest.
OTHER_CODE = [
    ("net(x) + net(support)", "batch", [], "cannot tell how"),
    ("net(torch.cat([x, support, support[:28]]))", "batch", [], "No axis"),
    ("net(x, lambda x: [F.pad(x, (0, 0, 0, 12))])", "length", [], "pads to whole blocks"),
    ("net(x, lambda x: [x[:, -50:]])", "length", [5, 10, 40], "Beyond a sequence length of 50"),
    ("net(x, lambda x: x.split(70))", "batch", [8, 16, 64], "Beyond a batch size of 70"),
    ("net(x, lambda x: x.split(32))", "batch", [8, 16], "Beyond a batch size of 32"),
    ("torch.cat([nn.Sequential(layer)(x[at : at + 32]) for at in [0]]).sum()", "batch", [8, 16], "Beyond a batch size"),
]
IN_PARTS = """
class Net(nn.Linear):
    def forward(self, x, parts=lambda x: [x]): return sum(F.gelu(nn.Linear.forward(self, it)).sum() for it in parts(x))
net, x, support = Net(48, 512), torch.rand(32, 20, 48), torch.rand(36, 20, 48)
layer, other = nn.Linear(48, 512), torch.rand(32, 20, 48)
"""


def test_sizes_at_which_the_program_may_do_something_else_are_not_predicted(script):
    script.run(IN_PARTS)
    for loss, change, sizes, reason in OTHER_CODE:
        found = script.value(f"measure(lambda: ({loss}).backward(), batch=32)")
        assert sorted(one[change] for one in found["what_if"] if one["change"] == change) == sizes, loss
        assert any(reason in note for note in found["notes"]), (loss, found["notes"])


# The loss, whether other batches are predicted, and whether the second input is mentioned.
TWO_INPUTS = [
    ("net(x) + net(x)", True, False),
    ("F.cosine_similarity(layer(x), layer(other)).sum()", True, True),
    ("(layer(x).mean(1) @ layer(other).mean(1).T).sum()", True, True),
    ("layer(x).sum() + layer(other).sum()", False, True),
    ("torch.cdist(layer(x).mean(1), layer(other).view(8, 4, 20, 512).mean((1, 2))).sum()", False, True),
]


def test_a_second_input_is_taken_for_a_batch_only_if_its_rows_meet_the_first(script):
    script.run(IN_PARTS)
    for loss, is_predicted, is_mentioned in TWO_INPUTS:
        found = script.value(f"measure(lambda: ({loss}).backward(), batch=32)")
        assert any(one["batch"] for one in found["what_if"]) == is_predicted, (loss, found["notes"])
        assert any("called with 2 inputs of one shape" in note for note in found["notes"]) == is_mentioned, loss


def test_a_step_that_leaves_an_optimizer_out_gets_no_largest_batch(script):
    script.run("""
maker, critic, noise = nn.Linear(8, 512), nn.Linear(512, 1), torch.rand(32, 8)
optimizers = [torch.optim.Adam(it.parameters()) for it in (critic, maker)]
unused = torch.optim.Adam(nn.Linear(2, 2).parameters())
def train(count):
    critic(maker(noise)).sum().backward()
    for optimizer in optimizers[:count]: optimizer.step()""")
    for count in (2, 1):
        found = script.value(f"measure(lambda: train({count}), batch=32)")
        is_told = any("made no update in this step" in note for note in found["notes"])
        assert (found["largest_batch"] is None, is_told) == (count == 1, count == 1)


@pytest.mark.parametrize("make", ["Patches", "Windows"])
def test_figures_for_a_batch_of_one_are_right_or_left_out(script, make):
    script.run("""
class Patches(nn.Conv2d):
    def __init__(self): super().__init__(3, 128, 16, 16)
    def input(self, batch): return torch.rand(batch, 3, 224, 224)
class Windows(nn.Linear):
    def __init__(self): super().__init__(64, 64)
    def input(self, batch): return torch.rand(batch, 512, 64)
    def forward(self, x): return super().forward(super().forward(x).transpose(0, 1).reshape(-1, 64))
def at(net, batch):
    x = net.input(batch)
    net.zero_grad()
    return measure(lambda: net(x).square().sum().backward(), batch=batch)""")
    found, real = script.value(f"[at({make}(), 4), at({make}(), 1)['peak_bytes']]")
    figures = [one["peak_bytes"] for one in found["what_if"] if (one["change"], one["batch"]) == ("batch", 1)]
    assert figures == pytest.approx([real], rel=0.05) or "no figure for: batch of 1" in " ".join(found["notes"])


def test_sizes_that_python_computes_from_the_length_are_followed_or_left_out(script):
    script.run("""
class Filter(nn.Linear):
    def forward(self, x):
        rows, size = super().forward(x).transpose(1, 2), 2 * x.shape[1]
        return torch.fft.irfft(torch.fft.rfft(rows, size) * torch.fft.rfft(self.weight, size), size)
class Sampled(nn.Linear):
    def forward(self, x):
        rows, length = super().forward(x), x.shape[1]
        return rows[:, torch.randint(length, (length, 5 * length.bit_length()))]
def at(kind, length):
    net, x = kind(20, 96), torch.rand(12, length, 20)
    return measure(lambda: net(x).square().sum().backward(), batch=12)
lengths = lambda found: {it["length"]: it["peak_bytes"] for it in found["what_if"] if it["length"]}""")
    predicted, real = script.value("[lengths(at(Filter, 200))[800], at(Filter, 800)['peak_bytes']]")
    assert predicted == pytest.approx(real, rel=0.05)
    assert script.value("lengths(at(Sampled, 200))") == {}


def test_a_second_input_of_the_same_length_is_mentioned(script):
    script.run(
        IN_PARTS + "class Pair(nn.Linear):\n    def forward(self, *both): return sum(map(super().forward, both))"
    )
    notes = script.value("measure(lambda: Pair(48, 512)(x, other).sum().backward(), batch=32)")["notes"]
    assert any("2 inputs of this length" in note for note in notes)


def test_frames_that_are_folded_into_the_batch_are_no_evidence(script):
    script.run("net, clips = nn.Conv2d(3, 8, 3), torch.rand(4, 6, 3, 16, 16)")
    assert script.value("measure(lambda: net(clips.flatten(0, 1)))")["batch"] is None


def test_a_failed_call_gives_the_outermost_models_input(script):
    script.run("""
class Fails(nn.Module):
    def forward(self, x): raise RuntimeError("CUDA out of memory.")
def failed_input(call):
    try: call()
    except RuntimeError as error: return vramscope._failures.describe(error)[2]""")
    call = "nn.Sequential(nn.Embedding(9, 4), Fails())(torch.ones(3, 7, dtype=torch.long))"
    assert script.value(f"failed_input(lambda: {call})") == [[3, 7], "int64", 8]
    assert script.value("failed_input(lambda: Fails()(torch.ones(3)))") is None
