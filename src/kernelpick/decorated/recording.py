"""The launch record of a user's kernel: what `KERNELPICK_RECORD` writes, and the call that it gives back."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from kernelpick.decorated.call import Call, plain
from kernelpick.decorated.live import Live, live_of
from kernelpick.jit.sources import is_of_a_pack
from kernelpick.jit.triton_backend.arguments import decode, decode_all, encode, encode_all
from kernelpick.jit.triton_backend.live import watch_plain_launches
from kernelpick.jit.triton_backend.own_cache import is_guarded
from kernelpick.jit.triton_backend.user_kernels import Reads, source_of
from kernelpick.runtime.calls import record_line

MOST_GRIDS = 4096  # configs of one call whose grids are worked out


def record(live: Live, call: Call, configs: Iterable[Mapping[str, Any]], **more: object) -> None:
    """`configs` are what each candidate adds to the call. A grid that is a function is kept as a table."""
    source, grids = source_of(live.function), {}
    for config in itertools.islice(configs, MOST_GRIDS if callable(call.grid) else 1):
        with suppress(Exception):  # it may not suit this call
            grid = call.grid_for(values := Reads(live.values(call.args, {**call.kwargs, **config})))
            read = {name: plain(value) for name, value in values.read.items()}
            grids[repr(read)] = [read, grid]
    kernel = {"file": str(source.path), "code": live.code}
    arguments = {
        "args": [*map(encode, call.args)],
        "kwargs": encode_all(call.kwargs),
        "grids": [*grids.values()],
    }
    record_line(source.entry, {"kernel": kernel, **arguments, **more})


@cache
def record_plain_kernels() -> None:
    """Also those with no autotuner, so that a bundle can hold all that a program launches."""
    live_once = cache(live_of)

    def seen(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> None:
        if not (is_guarded() or is_of_a_pack(kernel.fn)):  # those are recorded as what they are
            live = live_once(kernel)
            record(live, Call(live.names, (), args, kwargs, grid, live.star), [{}])

    watch_plain_launches(seen)


def replay(line: Mapping[str, Any], live: Live, key: Sequence[str]) -> Call:
    """The recorded call, with stand-ins for its tensors."""
    args, grid = [*map(decode, line["args"])], partial(_grid, line["grids"])
    return Call(live.names, key, args, decode_all(line["kwargs"]), grid, live.star)


def _grid(table: Sequence[Any], values: Mapping[str, Any]) -> Sequence[int] | None:
    fitting = (grid for read, grid in table if all(plain(values.get(name)) == read[name] for name in read))
    return next(fitting, None)
