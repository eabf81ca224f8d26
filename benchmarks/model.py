"""How fast is a patched transformers model beside the same one unpatched, at Llama 3 8B's layer sizes?

    python benchmarks/model.py [--layers 4] [--rounds 5]

The two share random bf16 weights, and take turns. A time is the median on the wall clock, host included.
A training step is a forward and a backward pass. Prompts are padded on the left, and generation is eager.
An error is relative to the unpatched model in float32: of every step's logits, or of the first layer's
`q_proj` gradient. The run fails if the patched model goes round `kp.ops`, or has over twice PyTorch's error.

This needs a GPU. With TRITON_INTERPRET=1 it is a rehearsal on a tiny model, whose times mean nothing.
"""

import argparse
import copy
import statistics
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import kernelpick as kp

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
WIDTH, INNER, HEADS, KV_HEADS, VOCABULARY = (4096, 14336, 32, 8, 128256) if ON_GPU else (32, 32, 2, 1, 32)
TRAINING, PROMPTS, NEW_TOKENS = ((2, 2048), (8, 1024), 32) if ON_GPU else ((2, 8), (2, 4), 2)


def models(layers):
    """PyTorch's, the patched one, and PyTorch's in float32."""
    config = LlamaConfig(
        hidden_size=WIDTH, intermediate_size=INNER, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS,
        vocab_size=VOCABULARY, num_hidden_layers=layers, max_position_embeddings=8192,
        pad_token_id=0, eos_token_id=None, initializer_range=WIDTH**-0.5,
    )  # fmt: skip
    with torch.device(DEVICE):
        own = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    for each in own.parameters():
        if each.dim() == 1:  # a norm's weights start at 1, where both models round alike
            each.data.uniform_(0.5, 1.5)
    patched = copy.deepcopy(own, {id(each): each for each in own.parameters()})
    print(kp.patch_model(patched))
    return own, patched, copy.deepcopy(own).float()


def batch(rows, length, padded):
    """With padding, the rows' lengths run from a quarter of the longest."""
    starts = torch.linspace(0, 0.75 * length * padded, rows, device=DEVICE).int()
    mask = (torch.arange(length, device=DEVICE) >= starts[:, None]).long()
    return {
        "input_ids": torch.randint(1, VOCABULARY, mask.shape, device=DEVICE) * mask,
        "attention_mask": mask,
    }


def train(inputs, model):
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    loss = model(**inputs, labels=labels, use_cache=False).loss
    return torch.autograd.grad(loss, [*model.parameters()])[1]


def generate(inputs, cache, model):
    """The tokens are dictated, or else the models would part at the first near tie."""
    how = {"cache_implementation": cache, "disable_compile": True, "do_sample": False}
    how["logits_processor"] = [lambda _, scores: scores.index_fill(1, inputs["input_ids"][0, -1:], torch.inf)]
    out = model.generate(
        **inputs, **how, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(out.logits)


def milliseconds(work):
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return (time.perf_counter() - start) * 1e3


def host_microseconds(model, work):
    """The median of the last layer's calls, nearly all of which decode."""
    marks, layer = [], model.model.layers[-1]
    adders = layer.register_forward_pre_hook, layer.register_forward_hook
    hooks = [add(lambda *_: marks.append(time.perf_counter())) for add in adders]
    work(model)
    for hook in hooks:
        hook.remove()
    return statistics.median(end - start for start, end in zip(marks[::2], marks[1::2], strict=True)) * 1e6


def operations(work):
    with torch.autograd.profiler.profile() as seen:
        work()
    return Counter(each.name for each in seen.function_events if each.name.startswith("kernelpick::"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=4 if ON_GPU else 1)
    parser.add_argument("--rounds", type=int, default=5 if ON_GPU else 1)
    args = parser.parse_args()
    torch.manual_seed(0)
    warnings.filterwarnings("error", "a patched model leaves")
    (*pair, reference), prompts = models(args.layers), batch(*PROMPTS, padded=True)
    cases = {
        "generation, padded": partial(generate, prompts, "dynamic"),
        "training step": partial(train, batch(*TRAINING, padded=False)),
        "training step, padded": partial(train, batch(*TRAINING, padded=True)),
        "generation, padded, static cache": partial(generate, prompts, "static"),
    }
    with ThreadPoolExecutor(3 if ON_GPU else 1) as pool:  # the first calls compile side by side
        for work in cases.values():
            pool.submit(work, pair[1])  # a fault shows again below
    print(f"\n{'':34}{'PyTorch':>9}{'patched':>9}{'speed':>8}  errors: PyTorch  patched")
    faults = []
    for name, work in cases.items():
        exact = work(reference)
        theirs, ours = (float((work(each) - exact).norm() / exact.norm()) for each in pair)
        rounds = [[milliseconds(partial(work, each)) for each in pair] for _ in range(args.rounds)]
        own, patched = map(statistics.median, zip(*rounds, strict=True))
        times = f"{own:7.1f}ms{patched:7.1f}ms{own / patched:7.2f}x"
        print(f"{name:34}{times}{theirs:17.2e}{ours:9.2e}", flush=True)
        if not ours <= 2 * theirs:
            faults.append(f"{name} is wrong")
    own, patched = (host_microseconds(each, cases["generation, padded"]) for each in pair)
    print(f"{'host time of a layer, decoding':34}{own:7.0f}us{patched:7.0f}us{own / patched:7.2f}x\n")
    for name, work in cases.items():  # last, since a profiler may slow later launches
        theirs, ours = (operations(partial(work, each)) for each in pair)
        print(f"{name} ran", ", ".join(f"{count} {each}" for each, count in ours.items()))
        if theirs or not all(ours[f"kernelpick::{each}"] for each in ("linear", "rms_norm", "attention")):
            faults.append(f"{name} does not compare kp.ops with PyTorch")
    sys.exit("; ".join(faults) or 0)


if __name__ == "__main__":
    main()
