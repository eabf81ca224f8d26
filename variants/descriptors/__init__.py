"""Building engines from folders of hipDNN-style descriptors. None of a pack's Python is run."""
