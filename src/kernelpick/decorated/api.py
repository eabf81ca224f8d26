"""The decorators."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, cast
from uuid import UUID
from weakref import WeakValueDictionary

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.compiler import is_dynamo_compiling

from kernelpick.decorated import inductor
from kernelpick.decorated.call import symbols_of
from kernelpick.decorated.function import PlainFunction
from kernelpick.decorated.function_runner import FunctionRunner, runner_for
from kernelpick.decorated.live import Live, kind_of, live_of
from kernelpick.decorated.runner import Runner
from kernelpick.decorated.space import OPTIONS, Space, check_fields
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.copies import tensors_in
from kernelpick.jit.device import current_device, target_of
from kernelpick.jit.triton_backend.dry_run import skip, this_thread
from kernelpick.jit.triton_backend.live import Autotuner
from kernelpick.runtime.engine import Engine
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.template import Variant

SHOWN_CONFIGS = 16  # of a template, to whatever reads `configs`, as torch.compile does

_numbers = itertools.count()
_functions: WeakValueDictionary[str, "Function"] = WeakValueDictionary()  # a graph holds only their tokens


class Kernel(Autotuner):  # type: ignore[misc]
    """A decorated kernel. It is launched as `kernel[grid](...)`, and is an `Autotuner` to other tools."""

    def __init__(
        self, fn: Any, configs: Sequence[Any], key: Sequence[str], space: Space | None, **options: Any
    ) -> None:
        names = _live(fn).names
        for name in key:
            if name not in (symbols_of(names) if isinstance(fn, PlainFunction) else names):
                raise InputError(f"the key names {name!r}, which is not a parameter; {suggest(name, names)}")
        reset, restore = options.pop("reset_to_zero", None), options.pop("restore_value", None)
        super().__init__(fn, fn.arg_names, configs, [], reset, restore, **options)
        self.keys = key  # Triton would refuse a size such as `x_0`
        self._template, self._runner = space, runner_for(self, space)
        self._pinned: dict[Variant | str, Runner] = {}
        inductor.adopt(self)

    @property
    def fn(self) -> Any:
        """Whatever traces a launch reads this first, which gives notice that Inductor may follow."""
        inductor.protect_arguments()
        return vars(self)["fn"]

    @fn.setter
    def fn(self, fn: Any) -> None:
        self.__dict__["fn"] = fn

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner.run(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self._runner.on_grid, grid)

    @property
    def best_config(self) -> Any:
        return self._runner.best_config

    def pick(self, *, target: str | None = None, **problem: Any) -> Variant:
        """The best variant, known or predicted, for at least the key. Nothing is compiled or run.

        Launch it with `using`, since a plain launch sees more of the problem, and may measure.
        """
        self._runner.follow_edits()
        space, names = self._runner.space, self._runner.live.names
        for name in problem.keys() - space.spec.signature.symbols.keys() - {*names}:
            raise InputError(f"{space.spec.name} has no parameter {name!r}; {suggest(name, names)}")
        facts = {name: problem.pop(name) for name in [*problem] if name not in (*names, *space.spec.fields)}
        call = self._runner.call((), problem, None)
        if missing := [name for name in self.keys if name not in {*call.named, *call.values, *facts}]:
            raise InputError(f"a pick for {space.spec.name} needs its key: {', '.join(missing)}")
        whole = all(name in problem or name in space.spec.fields for name in self._runner.live.required)
        named = None if whole and call.tensors else call.values | facts
        try:
            case = self._runner.case(call, target_of(target), PickOptions(), partial=named)
        except KeyError as error:
            raise InputError(f"the pruning of {space.spec.name} reads {error}; give it to pick") from None
        if case.resolver.spec is not space.spec:
            raise InputError(
                f"the pruning of {space.spec.name} makes its own configs, so only a launch can pick"
            )
        return case.resolver.pick(case.problem, case.options)

    def using(self, variant: Variant | str) -> Runner:
        """The same kernel, launching exactly this variant or raising an error."""
        if variant not in self._pinned:
            self._pinned[variant] = runner_for(self, self._template, variant)
        return self._pinned[variant]


class HostKernel:
    """A FlyDSL template. Its host code has the grid, so it is launched as `kernel(...)`."""

    def __init__(self, kernel: Kernel) -> None:
        self.fn, self.pick = kernel, kernel.pick

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._launch(self.fn._runner, *args, **kwargs)

    @property
    def best_config(self) -> Any:
        return self.fn.best_config

    def using(self, variant: Variant | str) -> Callable[..., None]:
        """The same function, launching exactly this variant or raising an error."""
        return partial(self._launch, self.fn.using(variant))

    def _launch(self, runner: Runner, /, *args: Any, **kwargs: Any) -> None:
        args, kwargs = self.fn.fn.plain(args, kwargs, any_stream=bool(this_thread.listed))
        if this_thread.listed:
            skip(runner, runner.live.function, args, kwargs, None)
        else:
            runner.on_grid(None, *args, **kwargs)


class Function:
    """A template that is a plain function. It is called as before, without its fields."""

    def __init__(self, kernel: Kernel, runner: Runner) -> None:
        self.fn, self._runner, self._token = kernel, cast(FunctionRunner, runner), str(next(_numbers))
        self.__signature__ = self._runner.function.signature
        update_wrapper(self, self._runner.function.body, updated=())
        _functions[self._token] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            _allow_in_graph()
            return _traced_call(self._token, args, kwargs)
        runner = self._runner
        try:
            bound, config = runner._known[runner.key_of(*args, **kwargs)]
        except (KeyError, TypeError):
            pass
        else:
            runner._chosen.config = runner._latest = config
            return bound(*args, **kwargs)
        return self._first(args, kwargs)

    @property
    def best_config(self) -> Any:
        return self.fn.best_config

    def pick(self, /, *args: Any, target: str | None = None, **problem: Any) -> Variant:
        """The best variant, known or predicted, for a call's arguments, or for values such as `x_0`."""
        return self.fn.pick(target=target, **dict(zip(self.fn.arg_names, args, strict=False)), **problem)

    def using(self, variant: Variant | str) -> "Function":
        """The same function, running exactly this variant or raising an error."""
        if variant not in (pinned := vars(self).setdefault("_pinned", {})):
            pinned[variant] = Function(self.fn, self.fn.using(variant))
        found: Function = pinned[variant]
        return found

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        if (function := self._runner.function).function.__qualname__ == f"{owner.__qualname__}.{name}":
            function.owner = owner

    def __reduce__(self) -> str:
        """It is copied and pickled by its name, as a function is."""
        return str(self._runner.function.function.__qualname__)

    def _first(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        runner, space = self._runner, self._runner.space
        if clashes := sorted(space.spec.fields.keys() & kwargs.keys()):
            raise InputError(f"{space.spec.name} is given {', '.join(clashes)}, which its variants choose")
        try:
            self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{space.spec.name}{self.__signature__}: {error}") from None
        arguments = runner.function.values(args, kwargs)
        if this_thread.listed:
            return runner.within_dry_run(arguments)
        if any(map(is_fake, tensors_in(arguments))):
            from kernelpick.decorated.function_operator import call_as_operator  # it imports SymPy

            return call_as_operator(runner, self, arguments)
        return runner.decide(arguments)


def _traced_call(token: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo puts this in its graph unread, and then calls it with fake tensors."""
    if not tensors_in([args, kwargs]):  # nothing would tell a trace from a call
        raise InputError("under torch.compile, a function template needs a tensor among its arguments")
    disable: Any = torch.compiler.disable
    return disable(_functions[token].__call__)(*args, **kwargs)


def _allow_in_graph() -> None:
    """Dynamo runs this as it traces. Doing so any sooner would import Dynamo, which takes seconds."""
    torch.compiler.allow_in_graph(_traced_call)  # type: ignore[no-untyped-call]


vars(_allow_in_graph)["_dynamo_marked_constant"] = True  # as torch.compiler.assume_constant_result does


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], Kernel]:
    """In place of `triton.autotune`. Winners are always kept on disk, whatever `cache_results` says."""
    hooks = {"pre_hook": pre_hook, "post_hook": post_hook, "prune_configs_by": prune_configs_by}
    timing = {"warmup": warmup, "rep": rep, "use_cuda_graph": use_cuda_graph, "do_bench": do_bench}
    tensors = {"reset_to_zero": reset_to_zero, "restore_value": restore_value}

    def decorate(fn: Any) -> Kernel:
        if kind_of(fn) != "triton":
            raise InputError("kernelpick.autotune takes Triton's configs; use kernelpick.template for FlyDSL")
        return Kernel(fn, configs, key, None, cache_results=cache_results, **hooks, **timing, **tensors)

    return decorate


def template(
    key: Sequence[str] = (),
    enum: Mapping[str, Sequence[Any]] | None = None,
    grid_variants: Sequence[Mapping[str, Any]] | None = None,
    constraints: Sequence[str] | Mapping[str, str] = (),
    id: str | None = None,
    batch: Sequence[str] = (),
    changes_sum_order: Sequence[str] = (),
    *,
    name: str | None = None,
    problem: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    outputs: Mapping[str, Any] | None = None,
    work: Sequence[Mapping[str, Any]] = (),
    workspace: str | int | None = None,
    **options: Any,
) -> Callable[[Any], Any]:
    """The variants are each `grid_variants` entry, crossed with `enum`, less what `constraints` drop.

    Batch-invariant mode holds the `changes_sum_order` fields whatever the key's `batch` arguments are.
    `options` are `autotune`'s, such as `restore_value`. A plain function becomes a `Function`, a
    `triton.jit` function a `Kernel`, and a `flyc.jit` function a `HostKernel`.

    A plain function that declares its `problem`, `inputs` and `outputs` becomes an `Engine`.
    """
    if callable(key):
        raise InputError("kernelpick.template needs its variants; write @kp.template(key=[...], enum={...})")
    declares = any([name, problem, inputs, outputs, work, workspace])
    lists = {"key": key, "constraints": constraints, "batch": batch, "changes_sum_order": changes_sum_order}
    for what, given in lists.items():
        if isinstance(given, str):
            raise InputError(f"{what} must be a list; write {what}=[{given!r}]")

    def decorate(fn: Any) -> Kernel | HostKernel | Function | Engine:
        is_plain, kind = _is_plain(fn), kind_of(fn)
        function = inspect.unwrap(fn) if is_plain else _live(fn).function
        if not (enum or grid_variants) or not all(
            isinstance(each, list | tuple | range) and each for each in (enum or {}).values()
        ):
            raise InputError(
                f"{function.__name__} needs grid_variants, or an enum with a list for each field"
            )
        for entry in (each for each in grid_variants or () if not isinstance(each, Mapping)):
            raise InputError(f"the grid_variants of {function.__name__} must be dicts, and {entry!r} is not")
        fields = [*(enum or {}), *(name for entry in grid_variants or () for name in entry)]
        if is_plain:
            unset = {
                name
                for entry in grid_variants or ()
                for name in fields
                if name not in {*entry, *(enum or {})}
            }
            live: Live = PlainFunction(fn, fields, () if declares else unset)
        else:
            check_fields(function, fields, getattr(live := _live(fn), "options", OPTIONS))
        try:
            identity = UUID(id) if id else None
        except ValueError:
            raise InputError(f"the id of {function.__name__} is {id!r}; it must be a UUID") from None
        new_space = partial(
            Space, function, enum or {}, grid_variants, constraints, identity, batch, changes_sum_order, kind
        )
        if declares:
            if not (is_plain and fn is function and outputs) or key or options:
                raise InputError(
                    f"to be an engine, {function.__name__} must be a plain function with outputs=, and "
                    "with no key, other decorator or option of autotune's"
                )
            from kernelpick.decorated.function_engine import declared_signature, engine_spec

            full = name or f"local:{function.__name__}"
            signature = declared_signature(function, full, problem or {}, inputs or {}, outputs, batch)
            return Engine(engine_spec(function, new_space((full, signature)), work, workspace))
        for each in set(batch) - set(key):
            raise InputError(f"the batch {each!r} of {function.__name__} must be in its key")
        space = new_space()
        kernel = _Template(live.wrapped, [], key, space, **options)
        if space.spec.packs[0].matchers and not kernel.user_defined_pre_hook:
            # Inductor would not heed these constraints. It declines a kernel unless this is False.
            kernel.user_defined_pre_hook = None
        if is_plain:
            return Function(kernel, kernel._runner)
        return kernel if kind == "triton" else HostKernel(kernel)

    return decorate


class _Template(Kernel):
    """Its configs are made when they are asked for, since a space may be large."""

    _shown: Sequence[Any]

    @property
    def configs(self) -> Sequence[Any]:
        if not self._shown and (space := self.__dict__.get("_template")):
            device = current_device()
            variants = space.spec.expand(device.target.env if device else {})
            step = max(math.ceil(len(variants) / SHOWN_CONFIGS), 1)
            self._shown = [space.choice(each).config for each in variants[::step]]
        return self._shown

    @configs.setter
    def configs(self, configs: Sequence[Any]) -> None:
        self._shown = configs if "_template" in self.__dict__ else []


def _is_plain(fn: Any) -> bool:
    """One with a constexpr is a kernel whose decorators are in the wrong order."""
    notes = getattr(fn, "__annotations__", {}).values()
    return inspect.isfunction(fn) and not any("constexpr" in str(each).lower() for each in notes)


def _live(fn: Any) -> Live:
    try:
        return live_of(fn)
    except TypeError as error:
        raise InputError(
            f"put kernelpick's decorator above @triton.jit, @gluon.jit or @flyc.jit, or right on a "
            f"plain function: {error}"
        ) from None
