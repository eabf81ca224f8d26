"""An engine's host module, which gives problems, inputs and a reference, and checking results by it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from kernelpick.jit.agreement import Relation, bits, compare
from kernelpick.jit.sources import import_file
from kernelpick.jit.tensors import torch_dtype
from kernelpick.variants.dtypes import AS_BYTES, dtype_name
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import Layout, Problem

Tensors: TypeAlias = dict[str, torch.Tensor]

DEFAULT_ERROR_FLOOR = 1e-5
# With no baseline, an error may be this many roundings of the output's largest value. Sums taken in another
# order differ by more than that in fp32, which the least relative error allows for.
_ROUNDINGS = 4
_LEAST_RELATIVE_ERROR = 1e-4
_MOST_OPINIONS = 6
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)  # whose one NaN is not all ones


class Host:
    """Calls an engine's host module, and reports its faults as bad input."""

    def __init__(self, engine: EngineSpec) -> None:
        engine.signature.check_runnable()
        if engine.host is None:
            lack = "host.py beside its function" if engine.function else "'host' in its *.ued.json"
            raise InputError(f"{engine.name} has no {lack}, so it has no inputs to run on")
        self.path = engine.host
        self.engine = engine
        self._module = import_file(engine.folder, engine.host)
        self.error_floor: float = getattr(self._module, "ERROR_FLOOR", DEFAULT_ERROR_FLOOR)
        self.times_baseline: bool = self.has("baseline") and getattr(self._module, "TIME_BASELINE", True)

    def has(self, function: str) -> bool:
        return hasattr(self._module, function)

    def call(self, function: str, *args: Any) -> Any:
        with self._calling(function):
            return getattr(self._module, function)(*args)

    @contextmanager
    def _calling(self, function: str, problem: Problem | None = None) -> Iterator[None]:
        """Turn any exception inside into an InputError that names the host's function."""
        if not self.has(function):
            raise InputError(f"{self.path} must define {function}()")
        try:
            yield
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            where = f" (for {problem})" if problem else ""
            raise InputError(
                f"{self.path}: {function}() failed with {type(error).__name__}: {error}{where}"
            ) from error

    def problems(self, count: int, seed: int) -> list[Problem]:
        """Up to `count` distinct problems from the pack's own ranges."""
        found: dict[str, Problem] = {}
        with self._calling("problems"):
            for values in itertools.islice(self._module.problems(seed), 20 * count):
                problem = self.engine.signature.problem(dict(values))
                found.setdefault(str(problem), problem)
                if len(found) == count:
                    break
        if not found:
            raise InputError(f"{self.path}: problems() gave none")
        return list(found.values())

    def large_problems(self) -> list[Problem]:
        """Those with a tensor of 2 GiB or more, for which Triton compiles other binaries on AMD."""
        return [self.engine.signature.problem(each) for each in getattr(self._module, "LARGE_PROBLEMS", ())]

    def tensors(self, problem: Problem, seed: int, device: torch.device) -> Tensors:
        """Every tensor of the problem, in its layout. Outputs that the host leaves out are allocated."""
        tensors = self._tensors_from("inputs", problem, seed, device)
        where = f"{self.path}: inputs() for {problem}"
        for name in tensors.keys() - problem.layouts.keys():
            raise InputError(f"{where} gave {name!r}, which is not one of its tensors")
        for name, layout in problem.layouts.items():
            wanted = Layout.contiguous(layout.dtype, layout.dims)
            if name not in tensors:
                if problem.signature.tensors[name].read:
                    raise InputError(f"{where} must give {name!r}")
                tensors[name] = torch.empty(wanted.dims, dtype=torch_dtype(wanted.dtype), device=device)
            tensor = tensors[name]
            found = Layout.of(tensor)._replace(strides=wanted.strides)
            if found != wanted or not tensor.is_contiguous() or tensor.device != device:
                raise InputError(
                    f"{where}: {name} must be a new, contiguous {wanted.dtype} tensor of shape "
                    f"{list(wanted.dims)} on {device}"
                )
            if layout != wanted:
                tensors[name] = _laid_out(tensor, layout)
        return tensors

    def outputs(self, function: str, problem: Problem, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        """What `reference` or `baseline` gives for each written tensor."""
        specs = problem.signature.tensors
        given = {
            name: tensor.clone() if specs[name].written else tensor.contiguous()
            for name, tensor in tensors.items()
            if specs[name].read
        }
        results = self._tensors_from(function, problem, given)
        wanted = {name: tensor.shape for name, tensor in tensors.items() if specs[name].written}
        if {name: each.shape for name, each in results.items()} != wanted:
            shapes = {name: list(shape) for name, shape in wanted.items()}
            raise InputError(f"{self.path}: {function}() must return a dict of tensors shaped {shapes}")
        return _comparable(results)

    def _tensors_from(self, function: str, problem: Problem, *args: Any) -> Tensors:
        with self._calling(function, problem):
            result = getattr(self._module, function)(problem.declared_values, *args)
        if not (
            isinstance(result, Mapping)
            and all(isinstance(each, torch.Tensor | None) for each in result.values())
        ):
            raise InputError(f"{self.path}: {function}() must return a dict of tensors")
        return {name: tensor for name, tensor in result.items() if tensor is not None}


@dataclass(frozen=True, eq=False)
class Expected:
    """The right outputs, and the largest absolute error allowed in each."""

    values: Tensors
    allowed: Mapping[str, float]
    written: Tensors = field(default_factory=dict)  # where an output is compared, if not everywhere

    @classmethod
    def from_reference(cls, host: Host, problem: Problem, tensors: Tensors) -> "Expected":
        """With a baseline, correct means at most twice its error, plus the pack's floor."""
        values = host.outputs("reference", problem, tensors)
        for name in [name for name, value in values.items() if value.isnan().any()]:
            raise InputError(f"{host.path}: reference() for {problem} has NaN in {name}")
        if host.has("baseline") and not host.has("tolerance"):
            baseline = host.outputs("baseline", problem, tensors)
            errors = {name: _error(baseline[name], value) for name, value in values.items()}
            if all(map(math.isfinite, errors.values())):  # a broken baseline must not excuse everything
                return cls(values, {name: 2 * error + host.error_floor for name, error in errors.items()})
        return cls(values, _allowed(host, problem, values, tensors))

    def errors(self, tensors: Tensors) -> list[float]:
        tensors = _comparable(tensors)
        return [_error(tensors[name], value, self.written.get(name)) for name, value in self.values.items()]

    def fault(self, tensors: Tensors) -> str:
        """Says what is wrong, or gives an empty string."""
        for (name, allowed), error in zip(self.allowed.items(), self.errors(tensors), strict=True):
            if error != error:
                return f"{name} has NaN, or elements that were never written"
            if not error <= allowed:
                return f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
        return ""


class Vote:
    """For an engine with no reference: the right result is the one that most variants give."""

    def __init__(self, host: Host, problem: Problem) -> None:
        self._host, self._problem = host, problem
        self._support: Counter[Expected] = Counter()  # for each distinct result, the variants that gave it
        self._voters = 0

    def cast(self, outputs: Tensors) -> None:
        """Counts one variant's outputs. They were poisoned before the launch, so poison was not written."""
        self._voters += 1
        outputs = _comparable(outputs)
        written = {name: ~_is_poison(output) for name, output in outputs.items()}
        if not any(mask.any() or not mask.numel() for mask in written.values()):
            return
        for opinion in self._support:
            same_places = all(torch.equal(mask, opinion.written[name]) for name, mask in written.items())
            if same_places and not opinion.fault(outputs):
                self._support[opinion] += 1
                return
        if len(self._support) < _MOST_OPINIONS:
            values = {name: output.clone() for name, output in outputs.items()}
            self._support[Expected(values, _allowed(self._host, self._problem, values, outputs), written)] = 1

    def result(self) -> Expected | None:
        """The opinion with most support, or with most written among equals. None if no two variants agree.

        Variants that skip part of a result support the opinion that completes it, however many they are.
        """
        standing = {opinion: self._standing(opinion) for opinion in self._support}
        best = max(standing.values(), default=(0, 0))
        leaders = [opinion for opinion in standing if standing[opinion] == best]
        return leaders[0] if len(leaders) == 1 and best[0] >= min(2, self._voters) else None

    def _standing(self, opinion: Expected) -> tuple[int, int]:
        agreeing = [other for other in self._support if other is opinion or _completes(opinion, other)]
        written = sum(int(mask.sum()) for mask in opinion.written.values())
        return sum(self._support[other] for other in agreeing), written


def _completes(opinion: Expected, other: Expected) -> bool:
    """Whether `opinion` agrees wherever `other` writes, and writes more than padding besides."""
    for name, value in () if other.fault(opinion.values) else opinion.values.items():
        poison(start := torch.empty_like(value.view(-1)))
        found = torch.where(other.written[name], value, other.values[name]).view(-1)
        if compare(start, value.view(-1), found, 0.0).relation is Relation.INCOMPLETE:
            return True
    return False


def _laid_out(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A copy whose gaps hold poison, so that reading them shows."""
    start = 0 if layout.aligned else 1
    poison(memory := tensor.new_empty(start + layout.span))
    return memory.as_strided(layout.dims, layout.strides, start).copy_(tensor)


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Sums of the bits of the tensors' storages."""
    sums = []
    for tensor in tensors:
        data = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        whole = len(data) // 8 * 8
        sums += [data[:whole].view(torch.int64).sum()] if whole else []
        sums += [data[whole:].sum()] if whole < len(data) else []
    return torch.stack(sums).tolist() if sums else []


def poison(tensor: torch.Tensor) -> None:
    """Fills it with NaN, or else sets every bit."""
    tensor.view(-1).view(torch.uint8).fill_(0x80 if tensor.dtype in _FNUZ else 0xFF)


def _comparable(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """MXFP4's values and scales are compared as bytes, since torch cannot compute with the values."""
    return {
        name: each.view(torch.uint8) if dtype_name(each.dtype) in AS_BYTES else each
        for name, each in tensors.items()
    }


def _is_poison(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.isnan() if tensor.is_floating_point() else bits(tensor) == -1


def _error(found: torch.Tensor, wanted: torch.Tensor, where: torch.Tensor | None = None) -> float:
    """The largest absolute error."""
    if not found.numel():
        return 0.0
    narrow = wanted.is_floating_point() and wanted.dtype is not torch.float64
    wide = torch.float32 if narrow else torch.float64
    found, wanted = found.to(wide), wanted.to(wide)
    # Equal infinities agree, though their difference is NaN.
    agree = found == wanted if where is None else (found == wanted) | ~where
    return float((found - wanted).abs_().masked_fill_(agree, 0).max())


def _allowed(host: Host, problem: Problem, values: Tensors, outputs: Tensors) -> dict[str, float]:
    if host.has("tolerance"):
        return dict.fromkeys(values, float(host.call("tolerance", problem.declared_values)))
    allowed, outputs = dict.fromkeys(values, 0.0), _comparable(outputs)
    for name, value in values.items():
        if outputs[name].is_floating_point() and value.numel():
            relative = max(_ROUNDINGS * torch.finfo(outputs[name].dtype).eps, _LEAST_RELATIVE_ERROR)
            allowed[name] = relative * float(value.float().nan_to_num(0, 0, 0).abs().max()) + host.error_floor
    return allowed
