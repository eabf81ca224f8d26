"""Compiling a kernel's configs on every core. Left to itself, Triton compiles one at a time."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import triton.testing
from triton.runtime.autotuner import Autotuner

from kernelpick.runtime.compiling import guarding_triton


@contextmanager
def in_parallel():
    """Around `warmup` calls. Binaries get checksums, without which kernelpick would compile them again."""
    with (
        ThreadPoolExecutor(initializer=lambda: guarding_triton().__enter__()) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        yield


def compile_before_tuning():
    """The list that it gives holds the autotuner that last tuned, and that launch's arguments."""
    prune, latest = Autotuner.prune_configs, []

    def compiled(self, kwargs):
        configs = prune(self, kwargs)
        latest[:] = self, {**self.nargs, **kwargs}
        with in_parallel():
            for config in configs:
                arguments = {**self.nargs, **kwargs, **config.all_kwargs(), "warmup": True}
                if config.pre_hook:
                    config.pre_hook(arguments)
                self.fn.run(**arguments)
        return configs

    Autotuner.prune_configs = compiled
    return latest


def shorten_timing():
    """`triton.autotune` takes 12 ms for each config. Its own 125 would come to minutes."""
    triton.testing.do_bench = partial(triton.testing.do_bench, warmup=2, rep=10)
