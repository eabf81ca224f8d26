"""What the tests of attention and of its gradients share."""

import math

import pytest
import torch

DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def normal(device, *shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def masks(device, seqlen_q, seqlen_k):
    """For two sequences and two heads."""
    keys, places = torch.arange(seqlen_k), torch.arange(seqlen_k - seqlen_q, seqlen_k)[:, None]
    padded = (keys >= torch.tensor([0, seqlen_k - 9]).view(2, 1, 1, 1)) & (keys <= places)
    noise, least = normal("cpu", 2, 2, seqlen_q, seqlen_k), torch.finfo(torch.float32).min
    found = {
        "left padding": padded.expand(2, 2, -1, -1),
        "a gap": (keys < 5) | (keys > 70) & (keys < 140),
        "scattered": noise.mT.contiguous().mT[0] > 1,
        "whole rows": places % 3 == 0,
        "minus infinity": torch.where(padded, noise[:, :1] * (keys > 130), -math.inf),
        "the least float": torch.where(padded & (places % 5 > 0), 0, least),
        "the least float for keys": torch.where(keys > 40, 0, least),
        "a bias": noise[:1],
    }
    return {name: each.to(device) for name, each in found.items()}
