import json
import re
import tomllib

import pytest

from tests.notebooks import NOTEBOOKS, TUTORIALS, code_cells, execute, name_of, nbval, outputs_of, text_of
from tests.places import CPU, eventually
from tests.ray.conftest import offline  # noqa: F401


def test_quickstart_on_kubernetes(kube, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kube.variables["KUBECONFIG"])
    outputs = execute("01-quickstart.ipynb", tmp_path, cluster=kube.target, env=CPU)
    text = text_of(outputs)
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert "[hosts 0-3] 16 devices on 4 hosts\n" in text
    assert "[hosts 0-3] sum: 2016.0\n" in text
    assert "step 100" in text and "[2. 3.]" in text and "simulated" not in text
    eventually(lambda: [job.status for job in kube.cluster.jobs()] == ["cancelled", "succeeded"])


@pytest.mark.timeout(900)
def test_the_project_trains_in_the_bare_image(kube, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kube.variables["KUBECONFIG"])
    kube.testbed.regroup({"pool": "2x4"})
    pins = kube.slice("v5e-8")._live_spec().worker_config(hub_address="", scratch="").pins
    needs = tomllib.loads((NOTEBOOKS / "09-project/pyproject.toml").read_text())["project"]["dependencies"]
    kube.testbed.download_wheels(*(f"{name}=={version}" for name, version in pins.items()), *needs)
    options = {"image": kube.testbed.bare_image, "env": {**CPU, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"}}
    text = text_of(execute("09-project/notebooks/train.ipynb", tmp_path, cluster=kube.target, **options))
    assert "[hosts 0, 1] width 32: loss 0.0\n" in text and "The same loss as live: True" in text


@pytest.mark.parametrize(
    "path",
    [pytest.param(it, marks=[] if name_of(it).startswith("01") else [pytest.mark.slow]) for it in TUTORIALS],
    ids=name_of,
)
def test_tutorial_gives_its_saved_outputs(path, request, tmp_path):
    request.getfixturevalue("offline" if "submit_ray(" in path.read_text() else "local")  # Ray probes metadata servers
    run = nbval(path, tmp_path)
    assert run.returncode == 0 and f"{len(code_cells(path))} passed" in run.stdout, run.stdout


@pytest.mark.parametrize(
    ("number", "lessons"),
    [
        ("01", ["[hosts 0-3] sum: 2016.0\n", "[2. 3.]", "simulated"]),
        ("02", ["feature 1 has a spread of 4.0", "They make up the whole: True"]),
        ("03", ["Host 0 is waiting", "Nothing was run", "host 2 raised OSError: shard-0015 is", "[1. 2. 3.]"]),
        ("05", ["4 shards on 16 devices", "Reported: loss.", "Hosts 0, 1 and 3 are stuck", "was restarted once"]),
        ("06", ["The same loss as undisturbed: True\n2 restarts", "KeyError: 'embedding'"]),
        ("07c", ["'devices': 8", "'slope': 3.0", "[host 0] 4 of 8 devices\n[host 1] 4 of 8 devices\n"]),
        ("08", ["The best rate is 1.0"]),
        ("09", ["../data/train.npy", "is listed in .gitignore", "loss 0.0\n", "The same loss as live: True"]),
        ("11", ["Paris", "is ready", "It is paused", "--tensor-parallel-size=4"]),
        ("10", ["one process: True\nThe same predictions: True", "step 6. The same loss as one process: True"]),
    ],
)
def test_saved_outputs_show_what_the_tutorial_teaches(number, lessons):
    """nbval would accept a wrong answer that has been saved."""
    [path] = (it for it in TUTORIALS if name_of(it).startswith(f"{number}-"))
    text = text_of(outputs_of(path))
    assert [lesson for lesson in lessons if lesson not in text] == []


@pytest.mark.parametrize("path", TUTORIALS, ids=name_of)
def test_saved_notebook_has_parameters_and_clean_outputs(path):
    cells = code_cells(path)
    assert cells[0].metadata.tags == ["parameters"] and 'cluster = "local"' in cells[0].source
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not re.search(r"(?i)nbval[-_]", path.read_text())  # no cell is exempt from the comparison
    outputs = json.dumps(outputs_of(path))
    assert not re.search(r"/(tmp|home|root|Users)/|widget-view|\b(?!user@host)\w+@\w", outputs)
    assert len(outputs) < 100_000
