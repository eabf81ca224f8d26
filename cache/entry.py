"""An entry, in the cache or in a bundle: a checksum, the full key, a zero byte and the value."""

import hashlib

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def seal(key: str, value: bytes) -> bytes:
    body = key.encode() + b"\0" + value
    return hashlib.sha256(body).digest() + body


def unseal(entry: bytes, name: str) -> tuple[str, bytes] | None:
    """The key and value, if the entry is whole and `name` is its key's digest."""
    checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    key, _, value = body.partition(b"\0")
    if hashlib.sha256(body).digest() != checksum or digest(key) != name:
        return None
    return key.decode(), value
