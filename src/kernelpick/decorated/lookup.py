"""A decorated kernel as the command line sees it: found by `file.py:name` or by a recorded call."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from kernelpick import settings
from kernelpick.decorated.api import Kernel
from kernelpick.decorated.call import Call
from kernelpick.decorated.function_runner import runner_for
from kernelpick.decorated.live import calls_of, chooses, live_of, step_of
from kernelpick.decorated.recording import replay
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.backend import INTERPRETER, Request
from kernelpick.jit.triton_backend import user_kernels
from kernelpick.jit.triton_backend.arguments import decode_all
from kernelpick.jit.triton_backend.live import Autotuner
from kernelpick.runtime.calls import HOW_TO_RECORD, recorded_options
from kernelpick.runtime.resolver import Case
from kernelpick.variants.errors import InputError, listing, suggest, warn_once
from kernelpick.variants.expr import Value
from kernelpick.variants.target import Target


class FoundKernel:
    """A kernel with an autotuner. Finding it imports its file."""

    def __init__(self, autotuner: Any, *, for_bundle: bool = False) -> None:
        template = autotuner._template if isinstance(autotuner, Kernel) else None
        try:
            self.runner = runner_for(autotuner, template, for_bundle=for_bundle)
        except TypeError as error:
            raise InputError(f"{autotuner.base_fn.__name__} cannot be taken over: {error}") from None
        self.autotuner, self.space, self.key = autotuner, self.runner.space, autotuner.keys
        self.spec, self.name = self.space.spec, self.space.spec.name

    def case(self, texts: Mapping[str, str], target: Target, options: PickOptions) -> Case:
        """For a problem of which only some values are named."""
        names = self.runner.live.names
        for name in texts.keys() - self.spec.signature.symbols.keys():
            raise InputError(f"the problem has no {name!r}; {suggest(name, names)}")
        if missing := [name for name in self.key if name not in texts]:
            raise InputError(f"the problem needs a value for {', '.join(missing)}; give -p, or --calls")
        values = {name: _read(text) for name, text in texts.items()}
        call = Call(names, self.key, (), {name: values[name] for name in names if name in values}, None)
        with suppress(LookupError, AttributeError):  # the kernel's own pruning may read what was not named
            return self.runner.case(call, target, options, partial=values)
        return self.runner.case(call, target, options, partial=values, prune=False)

    def own_lines(self, recorded: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        if (name := user_kernels.name_of(self.runner.live.function)) not in recorded:
            known = f" (the record has {listing(recorded)})" if recorded else ""
            raise InputError(f"{self.name} has no recorded calls{known}; {HOW_TO_RECORD}")
        return recorded[name]

    def replayed_case(self, line: Mapping[str, Any], target: Target, options: PickOptions) -> Case:
        try:
            if "launched" not in line:
                raise KeyError("launched")
            call = replay(line, self.runner.live, self.key)
            return self.runner.case(call, target, options.over(recorded_options(line)))
        except (InputError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"{line['place']} does not fit {self.name} ({error}); record again") from None

    def recorded_case(self, line: Mapping[str, Any], target: Target, options: PickOptions) -> Case:
        """What the recording process measured counts for the same source on the same device."""
        case = self.replayed_case(line, target, options)
        call, launched = cast(Any, case.problem).call, line["launched"]
        same = _has_same_code(line, self.runner.live.code) and _ran_on(launched, target, case.resolver.device)
        if settings.mode() is None:  # as winners, a bundle will carry them
            keys = case.resolver.winners.measured
            if same and launched["source"] == "measured":
                keys[call.tuning_keys[0]] = launched["variant"]
            if (decision := case.resolver.resolve(case.problem, case.options)).source == "measured":
                keys[call.tuning_keys[0]] = next(iter(decision.variants)).row
        return case


def find_kernel(reference: str, recorded: Mapping[str, Sequence[Any]] | None = None) -> FoundKernel:
    """`reference` is `file.py:name`. The file is imported under the name that recorded calls give it."""
    file, _, name = reference.rpartition(":")
    lines = (line for lines in (recorded or {}).values() for line in lines if "kernel" in line)
    known = {Path(line["kernel"]["file"]).resolve(): line["engine"].partition(":")[0] for line in lines}
    module_name = known.get(Path(file).resolve()) or user_kernels.module_name(Path(file))
    module = user_kernels.import_module(Path(file), module_name)
    found = {each: tuner for each, value in vars(module).items() if (tuner := autotuner_in(value))}
    if name not in found:
        user_kernels.check_whole(module)
        raise InputError(f"{file} has no decorated or autotuned kernel {name!r}; {suggest(name, found)}")
    return FoundKernel(found[name])


def recorded_kernel(lines: Sequence[Mapping[str, Any]]) -> Any:
    """The outermost wrapper of a recorded kernel, from where it was or else from wherever Python finds it."""
    name, file = lines[-1]["engine"], Path(lines[-1]["kernel"]["file"])
    module_name = name.partition(":")[0]
    if not file.is_file():
        file = Path(file.name)
        with suppress(ImportError, ValueError):
            file = Path(getattr(find_spec(module_name), "origin", None) or file)
    module = user_kernels.import_module(file, module_name)
    found = sorted(user_kernels.kernels_named(module, name), key=lambda each: not autotuner_in(each))
    if not found or (any("launched" in line for line in lines) and not autotuner_in(found[0])):
        user_kernels.check_whole(module)
        raise InputError(f"it is not a global of {file}; name it as FILE.py:NAME if it is of another")
    return found[0]


def launched_requests(kernel: Any, lines: Sequence[Mapping[str, Any]], target: Target) -> list[Request]:
    """The binaries of launches that involve no choice: a plain kernel's, and those that ran on this arch.

    The latter matter where a package lists its configs by the GPU that it finds, and there is none here.
    """
    requests: list[Request] = []
    for line in lines:
        launched = line.get("launched")
        live = live_of(autotuner_in(kernel).fn if launched else [*user_kernels.layers(kernel)][-2])
        same = _has_same_code(line, live.code)
        if not launched or (same and "config" in launched and _ran_on(launched, target, None)):
            call, config = replay(line, live, ()), decode_all(launched["config"] if launched else {})
            calls = calls_of(live, call.args, {**call.kwargs, **config}, None, target)
            requests += (step_of(each, target).request for each in calls if not chooses(each))
    return requests


def autotuner_in(value: Any) -> Any:
    layers = () if isinstance(value, type) else user_kernels.layers(value)
    return next((each for each in layers if isinstance(each, Autotuner)), None)


def _has_same_code(line: Mapping[str, Any], code: str) -> bool:
    if not (same := bool(line["kernel"].get("code") == code)):
        cause = "it was edited, or it reads a global that depends on the machine or the program's arguments"
        warn_once((line["engine"], code), f"{line['engine']} is not the code that was recorded: {cause}")
    return same


def _ran_on(launched: Mapping[str, str], target: Target, device_here: str | None) -> bool:
    """The interpreter's choices count only while it is the device."""
    interpreted = launched["device"] == INTERPRETER
    return launched["arch"] == target.arch and interpreted == (device_here == INTERPRETER)


def _read(text: str) -> Value:
    words: dict[str, Value] = {"true": True, "false": False, "null": None}
    return int(text) if text.removeprefix("-").isdecimal() else words.get(text.lower(), text)
