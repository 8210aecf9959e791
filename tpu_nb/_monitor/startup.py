"""How far a server has got, and why it failed, from its log. Pure.

vLLM's wording is no interface, so what is not recognised is shown as it is.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from tpu_nb._model.services import ServiceRecord
from tpu_nb._protocol.services import AWAITS_PORT, Failure

# Words of the log, and what the server does after them.
STAGES = {
    "Resolved architecture": "Opening the devices",
    "Downloading weights from": "Downloading the weights",
    "Loading weights from": "Loading the weights",
    "Starting to load model": "Loading the weights",
    "Loading weights took": "Making room for the KV cache",
    "Init model |": "Making room for the KV cache",
    "Precompile all the subgraphs": "Compiling, which can take 10 minutes. With storage=, the next start reuses it",
    "init engine (": "Starting the API server",
}
_OURS = ("Installing ", "Waiting for all ")
_SMALLER = "Use a larger shape, or a smaller or quantized model."
_CURES = {
    r"GatedRepoError|gated repo": (
        'The model is gated. Accept its terms on Hugging Face, and pass env={"HF_TOKEN": ...} to cluster.slice.'
    ),
    r"RepositoryNotFoundError|Invalid repository ID|is not a local folder|HFValidationError": (
        'There is no such model. Check its name, and for a private one pass env={"HF_TOKEN": ...} to cluster.slice. '
        "A folder must have a config.json."
    ),
    r"couldn't connect to ": "Hugging Face did not give the model. Check its name, and that the hosts can reach it.",
    r"larger than the available KV cache": 'There is too little HBM for its context. Pass args=["--max-model-len=N"].',
    r"RESOURCE_EXHAUSTED|No available memory for the cache|GiB exceeds|CUDA out of memory": (
        f"There is too little HBM for the model. {_SMALLER}"
    ),
    r"error: (unrecognized arguments|argument )": "A flag is wrong. Correct args; `vllm serve --help=all` lists them.",
    r"No such file or directory: 'vllm'": "The image has no vLLM. Leave image= out of the slice that serves.",
}
_HEADS = re.compile(r"attention heads \((\d+)\) must be divisible by tensor parallel size")
_LONGEST_CONTEXT = re.compile(r"estimated maximum model length is (\d+)")
_PREFIX = re.compile(r"\x1b\[[\d;]*m|^\(\w+ pid=\d+\) |ERROR \d\d-\d\d [\d:]+ \[[^]]*\] ")
_ERROR = re.compile(r"[\w.]*(Error|Exception): ")
_SHOWN = 12


def stage(record: ServiceRecord, lines: Sequence[str]) -> str:
    for line in reversed(lines):
        if line.startswith(_OURS) and (line is lines[-1] or record.kind == "model"):
            return line
        if record.kind == "model" and (found := next((it for sign, it in STAGES.items() if sign in line), None)):
            return found
    doing = next((line for line in lines if line.startswith(AWAITS_PORT)), "Starting the server")
    return f"{doing}. It last said: {_plain(lines[-1])[:150]}" if lines and lines[-1] != doing else doing


def cause(record: ServiceRecord, failure: Failure) -> str:
    lines = [line for line in map(_plain, failure["lines"]) if line.strip()]
    for line in [*lines, failure["how"]] if record.kind == "model" else ():
        if cure := _cure(record, line):
            return f"{cure}\nIt said: {line.strip()}"
    # vLLM ends with an error that only points back to the first.
    first = [line for line in lines[:-_SHOWN] if _ERROR.match(line)][:1] if record.kind == "model" else []
    shown = "".join(f"\n  {line}" for line in [*first, *["…"] * len(first), *lines[-_SHOWN:]])
    return f"{failure['how'].rstrip('.')}.{' Its last lines:' * bool(shown)}{shown}"


def _cure(record: ServiceRecord, line: str) -> str | None:
    if heads := _HEADS.search(line):
        tensor = math.gcd(int(heads[1]), record.shape.devices)
        args = f'"--tensor-parallel-size={tensor}", "--data-parallel-size={record.shape.devices // tensor}"'
        return f"Its {heads[1]} attention heads do not divide among the devices. Pass args=[{args}]."
    cure = next((cure for sign, cure in _CURES.items() if re.search(sign, line)), None)
    longest = _LONGEST_CONTEXT.search(line)
    return cure.replace("=N", f"={longest[1]}") if cure and longest else cure


def _plain(line: str) -> str:
    return _PREFIX.sub("", _PREFIX.sub("", line))
