"""Tensor descriptors, as Triton's launchers and its interpreter take them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.variants.dispatch import Tiles


def describer(tiles: Tiles, dtype: Any) -> Callable[[Any], Any]:
    """A function from a tensor to its descriptor. Triton's checks run here, once, and not at each launch."""
    nowhere = SimpleNamespace(dtype=dtype, data_ptr=lambda: 0)
    checked = vars(TensorDescriptor(nowhere, list(tiles.shape), list(tiles.strides), list(tiles.block)))

    def describe(tensor: Any) -> Any:
        descriptor = object.__new__(TensorDescriptor)
        descriptor.__dict__.update(checked, base=tensor)
        return descriptor

    return describe
