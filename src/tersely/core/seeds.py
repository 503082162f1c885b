"""Seeds that depend on what is being drawn, never on what was drawn before."""

import hashlib


def derive_seed(*path: int | str) -> int:
    """Derive a 63-bit seed for a path such as (run seed, step, problem), the same in every process."""
    digest = hashlib.blake2b(repr(path).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
