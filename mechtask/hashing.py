"""Names for content, so that an edited input is never taken for its former self."""

import xxhash


def digest(*parts: str | bytes | memoryview) -> str:
    """A 128-bit hash of the parts, in hexadecimal. Moving a boundary between parts changes it."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = memoryview(part.encode() if isinstance(part, str) else part)
        state.update(data.nbytes.to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()
