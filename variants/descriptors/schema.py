"""The schema of each descriptor file: hipDNN's keys, and kernelpick's additions.

The parts that only hipDNN's own files use are in `hipdnn.schema`, which is imported on demand.
"""

# ruff: noqa: RUF012  # pydantic copies defaults

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, WithJsonSchema, model_validator

from kernelpick.variants.descriptors.schema_base import VERSION, Descriptor, Id, Part, Text
from kernelpick.variants.engine import Runs
from kernelpick.variants.fields import FieldType

MAX_FIELDS = 256
MAX_GRID_VARIANTS = 100_000
MAX_LAUNCHES = 64
MAX_INTERMEDIATES = 16


def _identifier(name: str) -> str:
    if not (name.isidentifier() and name.isascii()):
        raise ValueError(f"{name!r} must be made of letters, digits and underscores")
    return name


def _distinct(items: list[str]) -> list[str]:
    if repeated := [item for item, count in Counter(items).items() if count > 1]:
        raise ValueError(f"'{repeated[0]}' is listed twice; remove one")
    return items


def later(*shapes: str) -> WithJsonSchema:
    """Mark a value that is validated on use, against one of these schemas. The JSON Schemas list them."""
    return WithJsonSchema({"x-shapes": list(shapes)})


Distinct = AfterValidator(_distinct)
Name = Annotated[str, AfterValidator(_identifier)]
Revision = Annotated[str, Field(pattern=VERSION)]
Formula = Any  # infix text, or hipDNN's JSON form
Role = dict[str, Id | list[Id]]
Archs = Annotated[list[Annotated[str, Field(pattern=r"^(gfx[a-z0-9_-]+|sm_[0-9]+)$")]], Distinct]
AnySource = Annotated[
    dict[str, Any], later("KernelSource", "hip", "rocke", "hsaco", "kpack", "embedded_source", "hiprtc_file")
]
BehaviorNote = Literal["runtime_compilation", "supports_graph_capture"]
NumericalNote = Literal[
    "tensor_core",
    "down_convert_inputs",
    "reduced_precision_reduction",
    "fft",
    "nondeterministic",
    "winograd",
    "winograd_tile_4x4",
    "winograd_tile_6x6",
    "winograd_tile_13x13",
    "strict_nan_prop",
]


class FieldEntry(Part):
    """A named, typed value."""

    name: Name
    type: FieldType
    enum: Annotated[list[Any], Field(min_length=1)] | None = None
    default_value: Any = None
    nullable: bool = False
    minimum: int | None = None


class KernelFieldEntry(FieldEntry):
    """A field of a variant."""

    changes_sum_order: bool = False


class SymbolEntry(FieldEntry):
    """A symbol of a problem."""

    batch: bool = False
    ranked: bool = True

    @model_validator(mode="after")
    def _batch_is_a_size(self) -> Self:
        if self.batch and self.type != "int":
            raise ValueError("only a symbol of type 'int' can be a batch")
        return self


class Kmd(Descriptor):
    """A metadata descriptor: the fields of an engine's variants."""

    revision: Revision = "1.0"
    fields: Annotated[list[KernelFieldEntry], Field(max_length=MAX_FIELDS)]


class KernelSource(Part):
    """A Triton, Gluon or FlyDSL function in a file."""

    kind: Literal["triton", "gluon", "flydsl"]
    source: Text
    entry: Name


class Ukd(Descriptor):
    """A kernel descriptor: a source, and the field values that it expands over."""

    newest = (1, 2)
    one_of = ("kernel_source", "sources")

    # Factories spare copying a default for each kernel. pydantic is slow to inspect a bare `dict` or `list`.
    kernel_source: AnySource | None = None
    sources: Annotated[dict[Name, AnySource], Field(min_length=1)] | None = None
    metadata: dict[str, Any] = Field(default_factory=lambda: {})
    enum: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=lambda: {})
    grid_variants: (
        Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_GRID_VARIANTS)] | None
    ) = None
    fields: list[str] | None = None
    constraints: list[Formula] = Field(default_factory=lambda: [])
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    arch: Archs = Field(default_factory=lambda: [])


class Kdp(Descriptor):
    """A pack descriptor: kernels that share matchers and a dispatch."""

    newest = (1, 1)

    engine: Id
    dispatch: Id
    matchers: list[Id]
    arch: Archs = []
    slot: Text | None = None
    runs: Runs = "always"
    precedence: Formula = 0
    kernelDescriptors: Annotated[list[Annotated[Any, later("Id", "Ukd")]], Field(min_length=1)]


class Umd(Descriptor):
    """A matcher descriptor: a rule for when variants apply."""

    one_of = ("criteria", "match_symbol")

    revision: Revision = "1.0"
    scope: Literal["graph", "kernel"]
    criteria: Formula = None
    match_symbol: Text | None = None


class Grid(Part):
    """A size on three axes."""

    x: Formula
    y: Formula = 1
    z: Formula = 1


class WorkHints(Part):
    """The work that a launch does, by which variants are ranked without a model."""

    steps: Formula = 1
    load_bytes: Formula = 0
    flops: Formula = 0
    store_bytes: Formula = 0
    accumulators: Formula = 0
    unique_bytes: Formula = 0


class TensorDescriptorEntry(Part):
    """A tensor descriptor argument: a tensor, and the block that is read or written."""

    tensor: Name
    block: Annotated[list[Formula], Field(min_length=1, max_length=5)]
    shape: list[Formula] | None = None
    strides: list[Formula] | None = None


class LaunchEntry(Part):
    """One launch. A parameter with no binding, heuristic or default is bound by its name."""

    name: Name
    when: Formula = True
    grid: Grid
    args: dict[Name, Formula] = {}
    tensor_descriptors: dict[Name, TensorDescriptorEntry] = {}
    constants: dict[Name, Formula] = {}
    options: dict[Name, Formula] = {}
    int_alignment: Literal[1, 2, 4, 8, 16] = 16
    work: WorkHints = Field(default_factory=WorkHints)


class IntermediateEntry(Part):
    """A buffer in the workspace."""

    name: Name
    dtype: Text
    shape: list[Formula]
    when: Formula = True


class Udd(Descriptor):
    """A dispatch descriptor: the launches that run a variant."""

    one_of = ("launches", "grid", "dispatch_symbol")

    definitions: dict[Name, Formula] = {}
    launches: Annotated[list[LaunchEntry], Field(min_length=1, max_length=MAX_LAUNCHES)] | None = None
    intermediates: Annotated[list[IntermediateEntry], Field(max_length=MAX_INTERMEDIATES)] = []
    dispatch_symbol: Text | None = None
    # hipDNN's declarative launch
    grid: Grid | None = None
    block: Grid | None = None
    args_signature: list[Annotated[Any, later("Argument")]] | None = None
    shared_mem_bytes: Formula = 0
    workspace_bytes: Formula = 0

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        declarative = {"block", "args_signature", "shared_mem_bytes", "workspace_bytes"}
        if self.grid and (self.block is None or self.args_signature is None):
            raise ValueError("'grid' needs 'block' and 'args_signature' beside it")
        if not self.grid and (stray := declarative & self.model_fields_set):
            raise ValueError(f"{min(stray)!r} goes only with 'grid'")
        if self.intermediates and not self.launches:
            raise ValueError("'intermediates' goes only with 'launches'")
        return self


class TensorEntry(Part):
    """A tensor of a call."""

    name: Name
    shape: list[Formula]
    dtype: Text
    access: Literal["read", "write", "read_write"] = "read"
    optional: bool = False


class Ued(Descriptor):
    """An engine descriptor: one operation, with its problem's symbols and tensors."""

    newest = (1, 1)
    one_of = ("metadata", "slots")

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+:[A-Za-z0-9_.-]+$")]
    revision: Revision = "1.0"
    metadata: Id | None = None
    problem: Annotated[list[SymbolEntry], Field(max_length=MAX_FIELDS)] = []
    tensors: list[TensorEntry] = []
    held_for: dict[str, Any] = {}
    host: Text | None = None
    knobs: Annotated[list[str], Distinct] = []
    graph_match: Annotated[dict[str, Any], later("GraphMatch")] | None = None
    slots: Annotated[list[Annotated[Any, later("Slot")]], Field(min_length=1)] | None = None
    shared_workspace: Text | None = None
    sdk_version: Annotated[str, Field(pattern=r"^[0-9]+\.[0-9]+\.[0-9]+$")] | None = None
    predict_applicable_kernels: Role = {}
    sort_kernel_catalog: Role = {}
    predict_engine: Role = {}
    heuristic: Id | None = None  # an older spelling of `sort_kernel_catalog.default`
    predict_engine_tflops: Role = {}  # and of `predict_engine`
    behavior_notes: Annotated[list[BehaviorNote], Distinct] = []
    numerical_notes: Annotated[list[NumericalNote], Distinct] = []

    @model_validator(mode="after")
    def _shared_workspace_needs_slots(self) -> Self:
        if self.shared_workspace and not self.slots:
            raise ValueError("'shared_workspace' goes only with 'slots'")
        return self


SCHEMAS: dict[str, type[Descriptor]] = {
    each.__name__.lower(): each for each in (Ued, Kmd, Kdp, Ukd, Umd, Udd)
}
