"""The function and the engine that `kernelpick new` copies."""
