"""Trains for a number of steps, keeps each step's output, and prints a digest of its weights.

Before its last step, it goes on validating for as long as the file `hold` exists, which changes no weight.
"""

import hashlib
import os
import sys

import torch


def main(device, steps, width):
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layers = [torch.nn.Linear(width, width), torch.nn.Dropout(0.1), torch.nn.ReLU(), torch.nn.Linear(width, width)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer, outputs = torch.optim.AdamW(model.parameters()), []
    for step in range(steps):
        output = model(torch.randn(1024, width, device=device))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach())
        assert len(outputs[-1]) == 1024
        if step == steps // 4:
            print("running", flush=True)
        while step == steps - 2 and os.path.exists("hold"):
            with torch.no_grad():
                model[0](output)
    print(hashlib.sha256(b"".join(one.detach().cpu().numpy().tobytes() for one in model.parameters())).hexdigest())


main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
