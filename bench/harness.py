"""Timing one workload beside its peers, and printing the row."""

import argparse
import importlib.util
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bench.device_profile import profile_device
from knn_xp.kernels.loading import get_lost_seconds

_VERDICTS = {True: "agrees", False: "DIFFERS", None: "not compared"}
_TURN_SECONDS = 0.05
_MAX_SECONDS_PER_JOB = 5
# Our job first repeats for up to this long, in which `engine="auto"` must load its kernels.
_LOADING_SECONDS = 1
# A peer that is this many times slower than the fastest cannot set the ratio, so it gets one turn.
_SLOW_PEER_FACTOR = 2


@dataclass
class Row:
    """One workload. Each callable does the whole job and returns its answer.

    `agree(ours, theirs)` says whether two answers match, or is None if they cannot be compared.
    The ratio is taken against the fastest peer, or the fastest that agrees if `exact_peers_only`.
    `units` divides a time by the amount of work (replicates, say) where a slow peer is given less
    of it. `sync` waits for a device. `seconds` is a target for our own time.
    """

    name: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    agree: Callable[[Any, Any], bool | None]
    target: float | None = None
    exact_peers_only: bool = False
    units: dict[str, float] = field(default_factory=dict)
    sync: Callable[[Any], Any] = lambda answer: None
    seconds: float | None = None


@dataclass
class Check:
    """A measurement that has no peer. `run()` gives whether it met its target, and the figures."""

    name: str
    run: Callable[[], tuple[bool, str]]


class Timed(NamedTuple):
    """What a job returns if it has timed itself, as one in another process must."""

    answer: Any
    seconds: float


class Timer:
    """A job's answer, from an untimed first run, and its times after that."""

    def __init__(self, job: Callable[[], Any], sync: Callable[[Any], Any]) -> None:
        self.job = job
        self.sync = sync
        self.times: list[float] = []
        self.answer = self._run_job().answer

    def _run_job(self) -> Timed:
        start = time.perf_counter()
        answer = self.job()
        self.sync(answer)
        return answer if isinstance(answer, Timed) else Timed(answer, time.perf_counter() - start)

    def take_turn(self) -> None:
        """Quick jobs repeat, to outlast the last job's spinning threads. Slow ones skip turns."""
        end = time.perf_counter() + _TURN_SECONDS
        while time.perf_counter() < end and sum(self.times) < _MAX_SECONDS_PER_JOB:
            self.times.append(self._run_job().seconds)


def run_suite(name: str, options: argparse.Namespace) -> int:
    """Print the rows of the suite `name`. Return how many failed."""
    suite = importlib.import_module(f"bench.suites.{name}")
    print(f"\n== {name}: {suite.__doc__.splitlines()[0]}", flush=True)
    failure_count = 0
    peer_timers: dict[str, Timer] = {}
    for row in suite.rows(options):
        if options.only not in row.name:
            continue
        try:
            if isinstance(row, Check):
                is_met, figures = row.run()
                print(f"{row.name:<52}{figures}{'' if is_met else ' (MISSED)'}", flush=True)
            else:
                failure_count += not report_row(row, options, peer_timers)
        except Exception:
            traceback.print_exc()
            failure_count += 1
    return failure_count


def report_row(row: Row, options: argparse.Namespace, peer_timers: dict[str, Timer]) -> bool:
    """Time `row` and print it. Return whether any peer confirmed our answer.

    `peer_timers` holds the previous row's timers, and is updated to this row's.
    """
    our_timer = _start_our_timer(row)
    notes = _update_peer_timers(peer_timers, row)
    agreements = {
        name: row.agree(our_timer.answer, timer.answer) for name, timer in peer_timers.items()
    }
    rivals = [name for name in peer_timers if agreements[name] or not row.exact_peers_only]

    def get_seconds(name: str) -> float:
        timer = our_timer if name == "ours" else peer_timers[name]
        return min(timer.times) / row.units.get(name, 1)

    for _ in range(options.repeats):  # in turns, so that a drift in speed affects all jobs
        our_timer.take_turn()
        timed_rivals = [name for name in rivals if peer_timers[name].times]
        best_seconds = min(map(get_seconds, timed_rivals), default=math.inf)
        for name, timer in peer_timers.items():
            if not timer.times or get_seconds(name) < _SLOW_PEER_FACTOR * best_seconds:
                timer.take_turn()

    for name, agreement in agreements.items():
        notes.append(f"{name} {shown(get_seconds(name))} ({_VERDICTS[agreement]})")
    if options.backend == "cupy" and importlib.util.find_spec("torch"):
        kernel_seconds, launch_count = profile_device(row.ours)
        notes.insert(0, f"kernels {shown(kernel_seconds)} in {launch_count:,} launches")
    seconds = get_seconds("ours")
    verdict = _format_verdict(row, seconds, min(map(get_seconds, rivals), default=None))
    print(f"{row.name:<52}{shown(seconds):>10}  {verdict}\n    {'; '.join(notes)}", flush=True)
    return any(agreements.values())


def _start_our_timer(row: Row) -> Timer:
    """Run our job, and repeat it while it loses time without a kernel, up to a timeout."""
    deadline = time.perf_counter() + _LOADING_SECONDS
    lost_seconds = get_lost_seconds()
    timer = Timer(row.ours, row.sync)
    while get_lost_seconds() > lost_seconds and time.perf_counter() < deadline:
        lost_seconds = get_lost_seconds()
        timer.take_turn()
    return timer


def _update_peer_timers(timers: dict[str, Timer], row: Row) -> list[str]:
    """Make `timers` those of the peers of `row`. Return a note for each peer that failed.

    Consecutive rows often compare our interfaces with the same peers, whose timers then continue.
    """
    for name in list(timers):
        if timers[name].job is not row.peers.get(name):
            del timers[name]
    notes = []
    for name, job in row.peers.items():
        try:
            if name not in timers:
                timers[name] = Timer(job, row.sync)
        except Exception as error:
            notes.append(f"{name} failed ({type(error).__name__}: {str(error)[:60]})")
    return notes


def _format_verdict(row: Row, seconds: float, rival_seconds: float | None) -> str:
    verdict = ""
    if rival_seconds is not None:
        ratio = rival_seconds / seconds
        verdict = f"{ratio:6.2f}x"
        if row.target:
            verdict += f" (target {row.target:g}x{'' if ratio >= row.target else ', MISSED'})"
    if row.seconds:
        verdict += f" (target {shown(row.seconds)}{'' if seconds <= row.seconds else ', MISSED'})"
    return verdict


def shown(seconds: float) -> str:
    unit, scale = next(u for u in [("s", 1), ("ms", 1e-3), ("µs", 0)] if seconds >= u[1])
    return f"{seconds / (scale or 1e-6):.3g} {unit}"
