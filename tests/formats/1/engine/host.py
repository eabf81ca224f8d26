import torch


def inputs(problem, seed, device):
    return {"x": torch.randn(problem["n"], generator=torch.Generator().manual_seed(seed)).to(device)}


def problems(seed):
    return [{"n": n} for n in range(64, 832, 64)]


def reference(problem, tensors):
    return {"out": 2 * tensors["x"]}
