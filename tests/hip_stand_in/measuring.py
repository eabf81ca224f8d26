"""`python -m hip_stand_in.measuring COMMAND...` runs a command that measures, on the stand-in.

Binaries are compiled, loaded and launched. Nothing runs, so every result passes and no time means anything.
"""

from dataclasses import replace
from types import SimpleNamespace

import torch

from hip_stand_in import device
from kernelpick.cli import main
from kernelpick.jit.tensors import torch_dtype
from kernelpick.jit.timing import Timer
from kernelpick.tuning.harness import device_worker, trial
from kernelpick.tuning.harness.host import Expected, Host


def untouched(host, problem, seed, handle):
    """They take no memory, however large they are."""
    layouts = problem.layouts.items()
    return {name: torch.empty(each.dims, dtype=torch_dtype(each.dtype)) for name, each in layouts}


def open_device(index):
    from kernelpick.tuning.corpus import trial as corpus

    device.POINTER.in_dll(device.library, "on_launch").value = None
    device.current = replace(device.current, uuid=f"stand-in-{id(device.current)}")
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(total_memory=2**40)
    torch.cuda.synchronize = trial.poison = trial.checksums = lambda *_: None
    trial._sweeps_on, trial.Trial._time_baseline = lambda: [0], lambda *_: None
    Host.tensors, Expected.from_reference = untouched, lambda *_: Expected({}, {})
    Timer.__init__ = lambda timer, *_: None
    Timer.sample = lambda timer, launches, counts: [
        Timer._by_clock([each] * n) for each, n in zip(launches, counts, strict=True)
    ]
    corpus.relative_error = lambda *_: 0.0
    return trial.open_device(index)


if __name__ == "__main__":
    device_worker._OPEN = "hip_stand_in.measuring:open_device"
    main()
