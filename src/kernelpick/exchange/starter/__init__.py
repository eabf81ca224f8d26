"""The engine that `kernelpick new` copies."""
