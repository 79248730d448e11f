"""Loops that leave PyTorch's objects half changed whenever they yield the interpreter."""

import copy

import numpy
import torch
from torch.utils.checkpoint import checkpoint

model, batch, kept = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(10)]), torch.ones(4, 8), []


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        context.save_for_backward(value)
        return value * 3

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def gradients():
    kept[:] = [Custom.apply(checkpoint(model, batch, use_reentrant=False)).sum()]
    kept[0].backward()
    for parameter in model.parameters():
        assert parameter.grad is not None
        setattr(parameter, "grad", None)  # noqa: B010


def storages():
    model.double().float()
    kept[:] = [torch.ones(9)]
    kept[0].set_(torch.ones(3)).set_().resize_(9999).untyped_storage().resize_(0)


def views():
    output = model(batch)
    kept[:] = [output, output[0]]
    output.mul_(2)
    kept[1].add_(1)
    output.detach_()


def containers():
    twin = copy.deepcopy(model)
    twin.cycle = [twin]
    kept[:] = [numpy.fromiter((torch.ones(1) for _ in range(9)), object), batch.to_sparse()]
    torch.func.vmap(torch.func.grad(lambda row: kept.append(row) or row.sin().sum()))(batch)
