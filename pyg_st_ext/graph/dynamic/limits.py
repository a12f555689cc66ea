"""The sizes that are refused before memory is taken. Beyond them a mistyped time is likelier than a real need."""

import math

# The key of an edge is source · N + target.
MAX_NODES = math.isqrt(2**63 - 1)
MAX_WINDOWS = 2**22
MAX_EDGES = 2**26
MAX_DENSE = 2**30


def check_size(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"Expected at most {limit:,} {what}, got {count:,}. Use longer windows, or fewer at a time.")
