"""Building engines from folders of hipDNN-style descriptors. None of a pack's Python is run."""

from kernelpick.variants.descriptors.build import load_engine

__all__ = ["load_engine"]
