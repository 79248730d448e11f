"""An error skips the removal of alignment hooks, and each one's closure keeps the attention that it captured.

holder: _forward_hooks
keeps: decode(4).shape[1] == 4
cure: clear model.decoder.layers[*].encoder_attn._forward_hooks
imports: transformers
"""
# %%
import torch
from transformers import WhisperConfig, WhisperModel
config = WhisperConfig(d_model=32, encoder_layers=1, decoder_layers=2, encoder_attention_heads=8, decoder_attention_heads=8, encoder_ffn_dim=32, decoder_ffn_dim=32, attn_implementation="eager")
model = WhisperModel(config).to(DEVICE).eval()
@torch.no_grad()
def decode(tokens):
    return model.decoder(torch.ones(1, tokens, dtype=torch.long, device=DEVICE), encoder_hidden_states=torch.ones(1, 4096, 32, device=DEVICE), use_cache=False)[0]
def align(tokens):
    maps = [None] * config.decoder_layers
    def catcher(depth):
        def catch(module, inputs, outputs): maps[depth] = outputs[1].clone()
        return catch
    handles = [layer.encoder_attn.register_forward_hook(catcher(depth)) for depth, layer in enumerate(model.decoder.layers)]
    decode(tokens)
    if tokens > 100: raise RuntimeError("the segment is too long")
    for handle in handles: handle.remove()
# %%
for clip in range(4):
    try: align(256)
    except RuntimeError: pass
# %% remedy
for layer in model.decoder.layers: layer.encoder_attn._forward_hooks.clear()
del layer
