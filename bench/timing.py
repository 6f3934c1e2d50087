"""Times rivals in turns, so that a noisy machine treats them alike."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def wait_for_idle_threads() -> None:
    """A thread pool goes on spinning after its work, and would take a core from the next rival."""
    while True:
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def take_turn(call: Callable[[], object], turn: float) -> list[float]:
    wait_for_idle_threads()
    times: list[float] = []
    while sum(times) < turn:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    # The first call wakes the threads and refills the caches, which a long one does not notice.
    return times[1:] or times


def take_rounds(
    rivals: Mapping[str, Callable[[], object]], seconds: float, least_rounds: int, turn: float = 0.2
) -> list[dict[str, float]]:
    """For each round, the time of a warm call to each rival, in seconds. Takes about `seconds` in all."""
    for call in rivals.values():
        call()
    deadline = time.perf_counter() + seconds
    rounds: list[dict[str, float]] = []
    while len(rounds) < least_rounds or time.perf_counter() < deadline:
        rounds.append({name: statistics.median(take_turn(call, turn)) for name, call in rivals.items()})
    return rounds


def time_in_turns(
    rivals: Mapping[str, Callable[[], object]], seconds: float, least_rounds: int = 5
) -> dict[str, float]:
    """The median time of each rival."""
    rounds = take_rounds(rivals, seconds, least_rounds)
    return {name: statistics.median(times[name] for times in rounds) for name in rivals}


def in_ms(times: Mapping[str, float]) -> str:
    return ", ".join(f"{rival} {1000 * seconds:.1f} ms" for rival, seconds in times.items())


def peak_mib() -> float:
    """The most memory that this process has held. Unlike `getrusage`, this does not count its parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
