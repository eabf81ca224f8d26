"""A fitted general model, and its file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.cache.files import replace_file
from kernelpick.heuristics.general.features import INPUTS, TERMS, Described, estimate, inputs, widened
from kernelpick.heuristics.model import Floats, Network
from kernelpick.variants.errors import InputError, check_format
from kernelpick.variants.limits import load_json, read_bytes

Rows: TypeAlias = NDArray[np.intp]

FORMAT = 1
SHIPPED = Path(__file__).with_name("models")
ESTIMATE_SHARE = 0.3  # of a score, which keeps it sound for kernels unlike those that were timed
CONTENDERS = 128  # the best by the estimate, which the network scores
LEADERS, RIVALS = 12, 48  # the places that go to configs unlike those before them, and those that compete
LIKENESS_COST, LIKENESS_REACH = 0.2, 2.25  # of a score; in standard deviations of the inputs


@dataclass(frozen=True, eq=False)
class GeneralModel:
    """A factor for each term of the estimated time, and a network that corrects the estimate."""

    factors: Floats
    low: Floats  # each input is clipped to what the network saw, and then divided by its spread
    high: Floats
    spread: Floats
    network: Network  # every layer but the last ends in a ReLU
    origin: Mapping[str, str] = field(default_factory=dict)  # arch, product, device and versions

    def rank(self, described: Described, bias: Floats) -> tuple[Rows, Floats]:
        """The configs, best first, and their scores: about the logarithm of each one's efficiency.

        `bias` is added to the scores. Like configs are misjudged alike, so the leaders are chosen to differ.
        """
        total = estimate(described.cycles * self.factors[:, None])[1]
        scores = np.log(total[total.argmin()] / total) + bias
        order = _best_first(scores)
        rows = order[:CONTENDERS]
        given = inputs(described.take(rows), self.factors)
        (low, high, spread), layers = _for_configs(self, len(rows))
        np.minimum(np.maximum(given, low, out=given), high, out=given)
        signal: Any
        scaled = signal = np.divide(given, spread, out=given)
        for weights, biases, zeros in layers:
            signal = weights.dot(signal if signal is scaled else np.maximum(signal, zeros, out=signal))
            signal += biases
        scores[rows] = own = (1 - ESTIMATE_SHARE) * (signal[0] + bias[rows]) + ESTIMATE_SHARE * scores[rows]
        places = _best_first(own)
        rivals = places[:RIVALS]
        places[:RIVALS] = rivals[_varied(own[rivals], scaled.take(rivals, axis=1))]
        order[:CONTENDERS] = rows[places]
        return order, scores - scores[order[0]]


@lru_cache(8)
def _for_configs(model: GeneralModel, configs: int) -> tuple[list[Floats], list[tuple[Floats, ...]]]:
    """The inputs' ranges and spreads, and each layer with the floor of the ReLU before it."""
    layers: list[tuple[Floats, ...]] = [
        (weights.T, widened(biases, configs), np.zeros((len(weights), configs), dtype=np.float32))
        for weights, biases in model.network
    ]
    return [widened(each, configs) for each in (model.low, model.high, model.spread)], layers


def _best_first(scores: Floats) -> Rows:
    """Rounded, since a matrix product's last bits depend on the machine. Ties keep their order."""
    keys = np.rint(np.fmax(scores, -1e4) * -1e5).astype(np.intp) << 32 | np.arange(len(scores))
    keys.sort()  # several times faster than `argsort`
    return keys & 0xFFFFFFFF


def _varied(scores: Floats, scaled: NDArray[Any]) -> Rows:
    """Each leader is the best after a cost for being like an earlier one. The scores must be in order."""
    products = scaled.T.dot(scaled)
    squares = products.diagonal()
    distances = np.sqrt(np.abs(squares + squares[:, None] - 2 * products))
    beside = np.rint(1e4 * scores - 1e4 * LIKENESS_COST * np.exp(distances / -LIKENESS_REACH))
    beside.flat[:: len(scores) + 1] = -np.inf
    left, leaders = beside[0], [np.intp(0)]
    for _ in range(min(LEADERS, len(scores)) - 1):
        leaders.append(best := left.argmax())
        left = np.minimum(left, beside[best])
    return np.concatenate([leaders, (left > -np.inf).nonzero()[0]])


def save_general(model: GeneralModel, file: Path) -> None:
    def listed(array: Floats) -> Any:
        return [*map(listed, array)] if array.ndim > 1 else [float(str(each)) for each in array]

    stored = {
        "format": FORMAT,
        "origin": dict(model.origin),
        "factors": dict(zip(TERMS, listed(model.factors), strict=True)),
        "inputs": dict(
            zip(INPUTS, listed(np.column_stack([model.low, model.high, model.spread])), strict=True)
        ),
        "network": [[*map(listed, layer)] for layer in model.network],
    }
    replace_file(file, json.dumps(stored, separators=(",", ":")).encode() + b"\n")


def load_general(file: Path) -> GeneralModel:
    """Raises InputError for anything but a whole model of a known format."""
    try:
        stored = load_json(read_bytes(file))
        check_format(file, stored["format"], FORMAT)
        factors = np.array([stored["factors"][name] for name in TERMS], dtype=np.float32)
        low, high, spread = np.array([stored["inputs"][name] for name in INPUTS], dtype=np.float32).T
        network = tuple(
            (np.array(weights, np.float32), np.array(bias, np.float32)) for weights, bias in stored["network"]
        )
        signal = (low + high) * factors.sum() / spread
        for weights, bias in network:
            signal = signal @ weights + bias
        if signal.shape != (1,) or not np.isfinite(signal[0]):
            raise ValueError("its layers do not lead to one score")
        return GeneralModel(factors, low, high, spread, network, dict(stored["origin"]))
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{file} is no general model ({error!r}); `kernelpick calibrate` makes one"
        ) from None
