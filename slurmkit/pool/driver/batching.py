"""How many tasks travel together."""

from __future__ import annotations

import math

BATCH_SECONDS = 0.1  # long beside a round trip, short beside a person's patience
MESSAGES_PER_SECOND = 500  # that a pool of any size aims to stay below
BATCH_BYTES = 8 << 20
# A batch must last long enough to pay for loading and checking what its tasks share.
PICKLE_BYTES_PER_SECOND = 10e6
ARRAY_BYTES_PER_SECOND = 1e9
LENDER_PASSES = 8  # how often a batch may load or check what its items are part of
GROWTH = 256
PATIENCE = 3  # a batch that has taken this many times its planned length is cut short
NARROWING = 32
FINEST_CUT = 30


def target_seconds(workers: int) -> float:
    return max(BATCH_SECONDS, workers / MESSAGES_PER_SECOND)


def loading_seconds(pickle_bytes: int, array_bytes: int) -> float:
    return pickle_bytes / PICKLE_BYTES_PER_SECOND + array_bytes / ARRAY_BYTES_PER_SECOND


def next_batch_size(items: int, seconds: float, size_bytes: int, target_seconds: float) -> int:
    """Size the next batch from one of so many items that took so long, and returned so much."""
    by_time = items * target_seconds / max(seconds, 1e-9)
    return max(int(min(items * GROWTH, by_time, items * BATCH_BYTES / max(size_bytes, 1))), 1)


def fair_share(tasks: int, workers: int, batch_size: int) -> int:
    """The most that one batch may take of some tasks, so that the workers end at about the same time.

    `batch_size` of them fill a batch. It does not pay to cut them finer than a small part of that.
    """
    return max(math.ceil(tasks / (4 * workers)), min(batch_size // FINEST_CUT, math.ceil(tasks / workers)))


def narrowed_size(size: int) -> int:
    """Size the parts of a batch in which some task is at fault. Finding it among 30,000 takes three rounds."""
    return math.ceil(size / NARROWING)
