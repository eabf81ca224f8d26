"""Bytes by key, on disk. This package knows nothing of kernels."""

from kernelpick.cache.locks import file_lock
from kernelpick.cache.store import Cache, CacheWarning

__all__ = ["Cache", "CacheWarning", "file_lock"]
