"""What a profile's trace says of one host, in a few numbers. Pure."""

from __future__ import annotations

import gzip
import itertools
import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from tpu_nb._model.snapshots import HostProfile

_COLLECTIVE = re.compile(
    r"all[-_](reduce|gather|to[-_]all)|reduce[-_]scatter|collective[-_]|ppermute|p(sum|max|min)|^(send|recv)"
)
_CONTAINER = re.compile(r"(while|call|conditional|cond)\b")  # whose parts are operations too


def read_trace(packed: bytes) -> HostProfile | None:
    """None if it has no device work. Times are in seconds."""
    events = json.loads(gzip.decompress(packed))["traceEvents"]
    threads = {(it["pid"], it["tid"]): it["args"]["name"] for it in events if it.get("name") == "thread_name"}
    spans = [it for it in events if it.get("ph") == "X" and "dur" in it]

    def on_line(name: str) -> list[Any]:
        return [it for it in spans if threads.get((it["pid"], it["tid"])) == name]

    operations = on_line("XLA Ops") or [it for it in spans if "hlo_op" in it.get("args", ())]  # a TPU's, or a CPU's
    operations = [it for it in operations if not _CONTAINER.match(it["name"])]
    if not operations:
        return None
    by_name: defaultdict[str, list[Any]] = defaultdict(list)
    for it in operations:
        by_name[it["name"]].append(it)
    collectives = [it for name, alike in by_name.items() if _COLLECTIVE.search(name) for it in alike]
    own = [it for name, alike in by_name.items() if not _COLLECTIVE.search(name) for it in alike]
    whole = (max(it["ts"] + it["dur"] for it in spans) - min(it["ts"] for it in spans)) / 1e6
    busy = _covered(operations)
    return HostProfile(
        seconds=whole,
        step=_step_time(spans, on_line("XLA Modules"), operations),
        collectives=busy - _covered(own) if collectives else 0,
        idle=whole - busy,
        operations=Counter({name: _covered(alike) for name, alike in by_name.items()}),
    )


def read_torch_trace(packed: bytes) -> HostProfile | None:
    """The same for PyTorch's profiler. A step lasts from one of the optimizer's to the next."""
    spans = [it for it in json.loads(gzip.decompress(packed))["traceEvents"] if it.get("ph") == "X" and "dur" in it]
    own = [it for it in spans if it.get("cat") == "kernel"] or [it for it in spans if it["name"].startswith("aten::")]
    collectives = [it for it in spans if it["name"].startswith(("gloo:", "tpu_dist:"))]
    if not (operations := own + collectives):
        return None
    by_name: defaultdict[str, list[Any]] = defaultdict(list)
    for it in operations:
        by_name[it["name"]].append(it)
    starts = sorted(it["ts"] for it in spans if it["name"].startswith("Optimizer.step#"))
    whole = (max(it["ts"] + it["dur"] for it in spans) - min(it["ts"] for it in spans)) / 1e6
    return HostProfile(
        seconds=whole,
        step=statistics.median(b - a for a, b in itertools.pairwise(starts)) / 1e6 if starts[1:] else None,
        collectives=_covered(operations) - _covered(own),
        idle=whole - _covered(operations),
        operations=Counter({name: _covered(alike) for name, alike in by_name.items()}),
    )


def _step_time(spans: list[Any], programs: list[Any], operations: list[Any]) -> float | None:
    """From the user's step annotations or else, from one start to the next, of the program that takes most time."""
    if steps := [it["dur"] for it in spans if "step_num" in it.get("args", ())]:
        return float(statistics.median(steps) / 1e6)
    starts: defaultdict[object, dict[object, float]] = defaultdict(dict)
    totals: Counter[object] = Counter()
    for it in sorted(programs or operations, key=lambda it: it["ts"]):
        if programs:
            program, run = (it["pid"], it["name"]), it["ts"]
        else:
            program, run = it["args"].get("hlo_module"), it["args"].get("run_id")
        starts[program].setdefault(run, it["ts"])
        totals[program] += it["dur"]
    repeated = [program for program, _ in totals.most_common() if len(starts[program]) > 1]
    if not repeated:
        return None
    return statistics.median(b - a for a, b in itertools.pairwise(starts[repeated[0]].values())) / 1e6


def _covered(events: Iterable[Any]) -> float:
    """The time in which at least one of them runs."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted((it["ts"], it["ts"] + it["dur"]) for it in events):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e6
