"""`patch_model`, which sends a model's layers through `kp.ops`."""
