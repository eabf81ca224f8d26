"""What programs rely on in Triton's `Autotuner`, beside the launch: its pruning, its key and its reports."""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from triton import knobs
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

from kernelpick.jit.triton_backend.user_kernels import layers


def state_of(config: Any) -> dict[str, Any]:
    """Equal to `vars(config)` until the config is edited."""
    return {**vars(config), "kwargs": dict(config.kwargs)}


def identity_of(config: Any) -> tuple[Any, ...]:
    """What Triton compares and hashes, which it builds again each time."""
    return config.pre_hook, *config.all_kwargs().items()


def copy_of(config: Any) -> Any:
    copied = copy.copy(config)
    copied.kwargs = dict(config.kwargs)
    return copied


def prunes(autotuner: Any) -> bool:
    overridden = type(autotuner).prune_configs is not Autotuner.prune_configs
    return bool(autotuner.early_config_prune or autotuner.perf_model or overridden)


def prune(
    autotuner: Any, configs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Pruning keeps the call on the autotuner, so it gets a copy of that. It may edit these configs."""
    view = copy.copy(autotuner)
    view.configs, view.nargs = [*configs], dict(zip(autotuner.arg_names, args, strict=False))
    return list(view.prune_configs({**kwargs, "warmup": False}))


def cache_key(autotuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """A call's entry in `autotuner.cache`, or None if it can have none."""
    given = {**dict(zip(autotuner.arg_names, args, strict=False)), **kwargs}
    named = {name: value for name, value in given.items() if name in autotuner.arg_names}
    key = [named[name] for name in autotuner.keys if name in named]
    if any(hasattr(each, "data_ptr") or not isinstance(each, Hashable) for each in key):
        return None  # a key must not keep a tensor alive
    return (*key, *(str(value.dtype) for value in named.values() if hasattr(value, "dtype")))


@contextmanager
def replacing_benchmarker(time: Callable[[Callable[[], object]], float]) -> Iterator[None]:
    """In this thread, whoever asks Triton for its default timer gets `time`, which gives microseconds."""
    active, thread = driver.active, threading.get_ident()
    usual = active.get_benchmarker

    def bench(launch: Callable[[], object], *args: Any, quantiles: Any = None, **options: Any) -> Any:
        if args or options:  # it wants more than the default
            return usual()(launch, *args, quantiles=quantiles, **options)
        millis = time(launch) / 1000
        return [millis] * len(quantiles) if quantiles and len(quantiles) > 1 else millis

    active.get_benchmarker = lambda: bench if threading.get_ident() == thread else usual()
    try:
        yield
    finally:
        active.get_benchmarker = usual


def report(autotuner: Any, key: Hashable, micros: Mapping[Any, float | None], seconds: float | None) -> None:
    """Tell of a tuning as Triton does. `micros` has the winner first. Stored times have no `seconds`."""
    best = next(iter(micros))
    autotuner.configs_timings = {
        config: [(time or float("inf")) / 1000] * 3 for config, time in micros.items()
    }
    if seconds is not None:
        autotuner.bench_time = seconds
        if knobs.autotuning.print:
            name = autotuner.base_fn.__name__
            print(
                f"kernelpick tuned {name} for the key {key} in {seconds:.2f}s; best config selected: {best};"
            )
    if listener := getattr(knobs.autotuning, "listener", None):  # newer than Triton 3.6
        found = {"best_config": best, "configs_timings": autotuner.configs_timings, "duration": seconds}
        listener(fn=[*layers(autotuner)][-2], key=key, cache_hit=seconds is None, **found)


def waits_for_other_ranks(autotuner: Any) -> bool:
    """The user's timer may, and then the others must not be waiting for this one."""
    return bool(
        autotuner._do_bench and torch.distributed.is_available() and torch.distributed.is_initialized()
    )
