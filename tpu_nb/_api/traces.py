"""The hosts' traces, saved as XProf and TensorBoard look for them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from tpu_nb._monitor.traces import read_torch_trace, read_trace
from tpu_nb._views.ipython import in_notebook
from tpu_nb._views.live.markup import MEASURED
from tpu_nb._views.outlet import outlet
from tpu_nb._views.profile import ProfileSummary

FOLDER = Path("tpu_profiles")
_OF_JAX, _OF_TORCH = "trace.json.gz", "pt.trace.json.gz"


def show_profile(traces: Sequence[Mapping[str, bytes]], hosts: int, simulated: bool) -> None:
    """`traces` has each host's files or each rank's, by their endings."""
    kind, is_torchs = "rank" if len(traces) > hosts else "host", _OF_TORCH in traces[0]
    run, ending, read = (
        save_traces(traces, kind),
        *((_OF_TORCH, read_torch_trace) if is_torchs else (_OF_JAX, read_trace)),
    )
    viewer = "open one in Perfetto" if is_torchs else f"xprof --logdir {FOLDER}"
    profiles = [read(it[ending]) if ending in it else None for it in traces]
    summary = ProfileSummary(profiles, simulated, f"Each {kind}'s trace is in {run}. To view them: {viewer}", kind)
    if in_notebook():
        outlet().publish({"data": {"text/plain": repr(summary), "text/html": MEASURED + summary._repr_html_()}})
    else:
        print(repr(summary))


def save_traces(traces: Sequence[Mapping[str, bytes]], kind: str) -> Path:
    runs, now = FOLDER / "plugins" / "profile", f"{datetime.now():%Y_%m_%d_%H_%M_%S}"
    names = itertools.chain([now], (f"{now}_{count}" for count in itertools.count(1)))
    run = next(runs / name for name in names if not (runs / name).exists())
    run.mkdir(parents=True)
    (FOLDER / ".gitignore").write_text("*\n")  # which also keeps them from going back to the hosts
    for host, files in enumerate(traces):
        for ending, content in files.items():
            (run / f"{kind}-{host}.{Path(ending).name}").write_bytes(content)
    return run
