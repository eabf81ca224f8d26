"""The shape of each descriptor file: hipDNN's keys, and kernelpick's additions."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from kernelpick.variants.engine import Runs
from kernelpick.variants.errors import suggest
from kernelpick.variants.fields import FieldType


def _identifier(name: str) -> str:
    if not (name.isidentifier() and name.isascii()):
        raise ValueError(f"{name!r} must be made of letters, digits and underscores")
    return name


Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, AfterValidator(_identifier)]
Id = Annotated[UUID, Field(strict=False)]
Arch = Annotated[str, Field(pattern=r"^(gfx[a-z0-9_-]+|sm_[0-9]+)$")]
Formula = Any  # infix text, or hipDNN's JSON form
Role = dict[str, Id | list[Id]]


class Part(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = cls.model_fields
            for key in data:
                if key not in known and key != "provenance" and not key.startswith(("x-", "_")):
                    raise ValueError(f"unknown key {key!r}; {suggest(key, known)}")
        return data


class Descriptor(Part):
    newest: ClassVar[tuple[int, int]] = (1, 0)

    version: str
    id: Id
    name: Text

    @field_validator("version")
    @classmethod
    def _readable(cls, version: str) -> str:
        match = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", version)
        if not match:
            raise ValueError(f'{version!r} is not of the form "major.minor"')
        major, minor = cls.newest
        if int(match[1]) != major or int(match[2]) > minor:
            raise ValueError(f"this kernelpick reads format {major}.0 to {major}.{minor}, not {version}")
        return version


class FieldEntry(Part):
    name: Name
    type: FieldType
    enum: Annotated[list[Any], Field(min_length=1)] | None = None
    default_value: Any = None
    nullable: bool = False
    minimum: int | None = None


class KernelFieldEntry(FieldEntry):
    changes_sum_order: bool = False


class SymbolEntry(FieldEntry):
    batch: bool = False

    @model_validator(mode="after")
    def _batch_is_a_size(self) -> Self:
        if self.batch and self.type != "int":
            raise ValueError("only a symbol of type 'int' can be a batch")
        return self


class Kmd(Descriptor):
    revision: str = "1.0"
    fields: list[KernelFieldEntry]


class KernelSource(Part):
    kind: Literal["triton", "flydsl"]
    source: Text
    entry: Name


class Ukd(Descriptor):
    newest = (1, 2)

    kernel_source: KernelSource | None = None
    sources: Annotated[dict[Name, KernelSource], Field(min_length=1)] | None = None
    metadata: dict[str, Any] = {}
    enum: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    grid_variants: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    fields: list[str] | None = None
    constraints: list[Formula] = []
    priority: int = 0
    arch: list[Arch] = []

    @model_validator(mode="after")
    def _one_kind_of_source(self) -> Self:
        if (self.kernel_source is None) == (self.sources is None):
            raise ValueError("give exactly one of 'kernel_source' and 'sources'")
        return self


class Kdp(Descriptor):
    newest = (1, 1)

    engine: Id
    dispatch: Id
    matchers: list[Id]
    arch: list[Arch] = []
    runs: Runs = "always"
    precedence: Formula = 0
    kernelDescriptors: Annotated[list[str | dict[str, Any]], Field(min_length=1)]


class Umd(Descriptor):
    revision: str = "1.0"
    scope: Literal["graph", "kernel"]
    criteria: Formula


class Grid(Part):
    x: Formula
    y: Formula = 1
    z: Formula = 1


class WorkHints(Part):
    steps: Formula = 1
    load_bytes: Formula = 0
    flops: Formula = 0
    store_bytes: Formula = 0
    accumulators: Formula = 0
    unique_bytes: Formula = 0


class TilesEntry(Part):
    tensor: Name
    block: Annotated[list[Formula], Field(min_length=1, max_length=5)]
    shape: list[Formula] | None = None
    strides: list[Formula] | None = None


class LaunchEntry(Part):
    name: Name
    when: Formula = True
    grid: Grid
    args: dict[Name, Formula]
    tensor_descriptors: dict[Name, TilesEntry] = {}
    constants: dict[Name, Formula] = {}
    options: dict[Name, Formula] = {}
    int_alignment: Literal[1, 2, 4, 8, 16] = 16
    work: WorkHints = Field(default_factory=WorkHints)


class IntermediateEntry(Part):
    name: Name
    dtype: Text
    shape: list[Formula]
    when: Formula = True


class Udd(Descriptor):
    launches: Annotated[list[LaunchEntry], Field(min_length=1)]
    intermediates: list[IntermediateEntry] = []


class TensorEntry(Part):
    name: Name
    shape: list[Formula]
    dtype: Text
    access: Literal["read", "write", "read_write"] = "read"
    optional: bool = False


class Ued(Descriptor):
    newest = (1, 1)

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+:[A-Za-z0-9_.-]+$")]
    revision: str = "1.0"
    metadata: Id
    problem: list[SymbolEntry] = []
    tensors: list[TensorEntry] = []
    host: Text | None = None
    knobs: list[str] = []
    predict_applicable_kernels: Role = {}
    sort_kernel_catalog: Role = {}
    behavior_notes: list[str] = []
    numerical_notes: list[str] = []


SCHEMAS: dict[str, type[Descriptor]] = {
    "ued": Ued,
    "kmd": Kmd,
    "kdp": Kdp,
    "ukd": Ukd,
    "umd": Umd,
    "udd": Udd,
}
