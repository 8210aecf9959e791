"""What a detached job leaves: files, storage, rich outputs, and itself as a notebook."""

import json

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tests.notebooks import outputs_of, text_of
from tests.places import eventually
from tpu_nb.errors import RemoteError, TpuError

PICTURE = "display({'image/png': 'aGk=', 'text/plain': '<Figure>', 'text/html': '<script>x</script>'}, raw=True)"
WRITE = """
from pathlib import Path
from tpu_nb import host
Path("out/deep").mkdir(parents=True)
for name in ("out/deep/a.txt", "b.csv", "forgotten.txt"):
    Path(name).write_text(str(host.index))
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, *cells):
    nbformat.write(new_notebook(cells=list(cells)), path)
    return path


@pytest.mark.core_on_kubernetes
def test_a_notebook_runs_with_its_inputs_and_comes_back_with_outputs_and_files(place, tmp_path):
    path = save(
        tmp_path / "Train.ipynb",
        new_markdown_cell("# Title"),
        new_code_cell("%load_ext tpu_nb\n%tpu on"),
        new_code_cell("rate, token = 1, ''", metadata={"tags": ["parameters"]}),
        new_code_cell(f"%%tpu\nprint('rate', rate)\n{PICTURE}\nrate * 2"),
        new_code_cell(WRITE),
    )
    inputs = {"rate": 3, "token": "hush"}
    job = place.slice(init_jax=False).submit(path, inputs=inputs, outputs="rate", files=["out", "*.csv"])
    assert job.result() == {"rate": 3}
    found = place.cluster.job(job.name)
    written = found.notebook("run.ipynb")
    nbformat.validate(notebook := nbformat.read(written, 4))
    assert [cell.get("execution_count") for cell in notebook.cells] == [None, None, 1, 2, 3, 4]
    assert text_of(notebook.cells[4].outputs) == "[hosts 0-3] rate 3\n[hosts 0-3]\n<Figure>[hosts 0-3] 6\n"
    assert notebook.cells[4].outputs[1].data["image/png"] == "aGk=" and "hush" not in written.read_text()
    html = found._repr_mimebundle_()["text/html"]
    assert "data:image/png;base64,aGk=" in html and "<script" not in html
    assert (found.download("out") / "deep/a.txt").read_text() == found.download("b.csv").read_text() == "0"
    with pytest.raises(TpuError, match=r"no file 'forgotten.txt'. It kept b.csv, out/deep/a.txt"):
        found.download("forgotten.txt")


def test_a_notebooks_cell_runs_on_the_hosts_that_its_flag_names(local, tmp_path, capsys):
    cells = ["from tpu_nb import host", "%%tpu --hosts 1 --profile\nprint('on', host.index)", "print('all')"]
    tpu = local.slice("v5e-8", init_jax=False)
    job = tpu.submit(save(tmp_path / "x.ipynb", *map(new_code_cell, cells)))
    assert "--profile has no effect" in capsys.readouterr().err
    _, some, every = nbformat.read(job.notebook("run.ipynb"), 4).cells
    assert (text_of(some.outputs), text_of(every.outputs)) == ("[host 1] on 1\n", "[hosts 0, 1] all\n")
    with pytest.raises(TpuError, match=r"Cell 1 of y\.ipynb: A host is a number from 0 to 1"):
        tpu.submit(save(tmp_path / "y.ipynb", new_code_cell("%%tpu --hosts 0, 2\npass")))


def test_a_failed_job_gives_its_notebook_and_its_files(local, tmp_path, capsys):
    cells = map(new_code_cell, [WRITE, "print('before')\nassert host.index != 1", "print('after')"])
    job = local.slice("v5e-8", init_jax=False).submit(save(tmp_path / "x.ipynb", *cells), files=["b.csv", "none*"])
    _, failed, never = nbformat.read(job.notebook("run.ipynb"), 4).cells
    assert text_of(failed.outputs) == "[hosts 0, 1] before\n" and "Cell 2, line 2" in failed.outputs[-1].evalue
    assert never.execution_count is None and job.download("b.csv").read_text() == "0"
    told = capsys.readouterr().err
    assert "'none*' matches nothing" in told and "they are gone: forgotten.txt, out/deep/a.txt." in told
    with pytest.raises(RemoteError):
        job.wait()


def test_a_running_job_shows_its_latest_plot_and_a_flood_keeps_its_ends(local):
    code = f"""
import time
from IPython.display import clear_output
display("old"); clear_output()
for n in range(200_000): print("line", n)
{PICTURE}
time.sleep(600)
"""
    job = local.slice("v5e-4", init_jax=False).submit(code)
    eventually(lambda: "<Figure>" in job._repr_mimebundle_()["text/plain"])
    job.cancel()
    text = text_of(outputs_of(job.notebook("run.ipynb")))
    assert "line 0\n" in text and "line 199999\n" in text and "'old'" not in text and len(text) < 300_000


def test_files_past_the_limit_fail_the_job(local, monkeypatch):
    monkeypatch.setattr("tpu_nb._backends.folders.OUTPUTS_LIMIT", 1000)
    job = local.slice("v5e-4", init_jax=False).submit("open('big', 'w').write('x' * 2000)", files="big")
    with pytest.raises(TpuError, match=r"The code ran, but its files could not be kept: .* the limit is 1000 bytes"):
        job.wait()
    assert job.history()[-1].name == job.status == "failed"


@pytest.mark.parametrize("content", ["", "[]", json.dumps({"cells": [{}]}), json.dumps({"worksheets": []})])
def test_a_file_that_is_no_notebook_is_refused(local, tmp_path, content):
    (tmp_path / "x.ipynb").write_text(content)
    with pytest.raises(TpuError, match="is not a Jupyter notebook"):
        local.slice().submit(tmp_path / "x.ipynb")
