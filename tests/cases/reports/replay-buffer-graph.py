"""A recurrent state is copied into a preallocated replay buffer without detach, so the buffer keeps every rollout's graph.

holder: replay.states
keeps: replay.filled == 32 and bool(replay.states[:32].abs().sum() > 0) and replay.add(torch.ones(16, device=DEVICE)) is None
cure: drop "replay.states → autograd graph"
"""
# %%
import torch
class Replay:
    def __init__(self): self.states, self.rewards, self.filled = torch.zeros(1000, 16, device=DEVICE), torch.zeros(1000, device=DEVICE), 0
    def add(self, state):
        self.states[self.filled] = state
        self.filled += 1
eyes, memory = torch.nn.Linear(512, 16, device=DEVICE), torch.nn.GRUCell(16, 16, device=DEVICE)
def act(): return memory(eyes(torch.rand(4096, 512, device=DEVICE)).mean(0))
# %%
replay = Replay()
for step in range(32): replay.add(act())
# %% remedy
replay.states.detach_()
