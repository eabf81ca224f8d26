"""One step of decoding with multi-head latent attention, over a paged cache."""
