"""A hash that ranks can compare. Python's ``hash`` of a string differs between processes."""

import hashlib


def stable_hash(text: str) -> int:
    """Returns a signed 64-bit hash of ``text`` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
