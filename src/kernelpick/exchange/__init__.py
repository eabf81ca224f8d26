"""Files that pass between kernelpick and other tools: new packs, tuned tables, and exports for hipDNN."""
