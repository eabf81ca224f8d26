"""Which variant is fastest: the filter, the ranker, the prior, and how they are fitted."""
