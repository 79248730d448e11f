"""A context manager lists the layers that it replaces, so the torchao-quantized originals live as long as it is open.

holder: originals
keeps: model(torch.ones(1, 8192, device=DEVICE)).shape == (1, 8192) and session.close() is None and not model.calibrating
cure: clear "session._exit_callbacks[0][1] → _GeneratorContextManager.__exit__() → self.gen → calibrating() → originals"
imports: torchao
"""
# %%
import contextlib, torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
def expert():
    layer = torch.nn.Sequential(torch.nn.Linear(8192, 8192, bias=False, dtype=torch.bfloat16, device=DEVICE))
    quantize_(layer, Int8WeightOnlyConfig())
    return layer
@contextlib.contextmanager
def calibrating(model):
    originals = list(model.named_children())
    for name in [name for name, _ in originals]: setattr(model, name, torch.nn.LayerNorm(8192, device=DEVICE))
    model.calibrating = True
    yield
    model.calibrating = False
# %%
model, session = torch.nn.Sequential(*(expert() for _ in range(4))), contextlib.ExitStack()
session.enter_context(calibrating(model))
# %% remedy
session.close()
