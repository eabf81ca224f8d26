"""Building a bundle: from calls to the binaries that they need, with the models that chose them."""
