"""A fitted model: a shortlist (stage one) and a ranker (stage two). It is data, and needs only NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.variants.expr import Expr, Value
from kernelpick.variants.target import Target

Floats: TypeAlias = NDArray[np.float32]
Metadata: TypeAlias = Mapping[str, Value]  # a variant's columns, by their names without `kernel.`
Network: TypeAlias = tuple[tuple[Floats, Floats], ...]  # each layer's weights (inputs x outputs) and bias


@dataclass(frozen=True, eq=False)
class Ranker:
    """Scores one candidate at a time; higher is faster.

    An input is `(float32(clip(feature, low, high)) - mean) * scale`, or 0 where the feature is null. Every
    layer but a network's last ends in a ReLU. The score is the mean of the networks' single outputs.
    """

    features: tuple[Expr, ...]
    low: Floats
    high: Floats
    mean: Floats
    scale: Floats
    networks: tuple[Network, ...]


@dataclass(frozen=True, eq=False)
class Model:
    target: Target
    ranker: Ranker
    shortlist: tuple[Metadata, ...]
    facts: Mapping[str, tuple[Value, ...]]  # each compile fact, for each variant of the shortlist
    rejected: tuple[Metadata, ...]  # variants that gave a wrong result, and must never be picked
    in_range: Expr  # over `problem.*`: true where the problem lies within the training data
    origin: Mapping[str, str] = field(default_factory=dict)  # engine, device, compiler and so on, if known
