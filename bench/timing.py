"""Times rivals in turns, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def time_in_turns(
    rivals: Mapping[str, Callable[[], object]], seconds: float, least_rounds: int = 5
) -> dict[str, float]:
    """The median time of a warm call to each, in seconds. Takes about `seconds` in all."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for call in rivals.values():
        call()
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < least_rounds or time.perf_counter() < deadline:
        for name, call in rivals.items():
            # The previous rival's threads go on spinning for a while, and its data is in the cache.
            warm_until = time.perf_counter() + 0.05
            while time.perf_counter() < warm_until:
                start = time.perf_counter()
                call()
            if time.perf_counter() - start < 0.25:
                start = time.perf_counter()
                call()
            samples[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}
