"""The parts of hipDNN's formats that kernelpick's own packs do without. Each is imported when it is met."""
