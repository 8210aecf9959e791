"""Running the tutorials as a scheduled job would. `python -m tests.notebooks PATH...` saves fresh outputs in them."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
import papermill

from tests.places import CPU, ROOT
from tests.pytorch import software
from tests.serving import engine
from tpu_nb._model.spec import current_user

NOTEBOOKS = ROOT / "notebooks"
TUTORIALS = sorted([*NOTEBOOKS.glob("*.ipynb"), *NOTEBOOKS.glob("*/notebooks/*.ipynb")])


def name_of(tutorial):
    return tutorial.relative_to(NOTEBOOKS).parts[0]


def copy_into(folder, path):
    """The path of the copy. A tutorial that lies in a project brings that with it."""
    if path.parent.parent.parent != NOTEBOOKS:
        return Path(shutil.copy(path, folder))
    return Path(shutil.copytree(path.parents[1], Path(folder, name_of(path))), "notebooks", path.name)


def execute(name, folder, **parameters):
    """All the outputs of one run."""
    copy = copy_into(folder, NOTEBOOKS / name)
    papermill.execute_notebook(NOTEBOOKS / name, copy, parameters, cwd=copy.parent, progress_bar=False)
    return outputs_of(copy)


def outputs_of(path):
    return [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", ())]


def text_of(outputs):
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def variables_for(path):
    return os.environ | {"10": software.variables, "11": engine.variables}.get(path.name[:2], dict)()


def nbval(path, folder):
    """Runs a copy in `folder`, with the command that the docs give. Returns the finished process."""
    options = ["--nbval", "--nbval-sanitize-with", NOTEBOOKS / "nbval.cfg", "--nbval-current-env", "-p", "nbval.plugin"]
    command = [sys.executable, "-m", "pytest", "-q", *options, copy_into(folder, path)]
    variables = variables_for(path) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the others take seconds to load
    return subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)


def save_outputs(path):
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
        options = {"coalesce_streams": True, "store_widget_state": False, "record_timing": False}
        start = str(copy_into(folder, path).parent)
        variables = variables_for(path) | CPU | {"TPU_NB_HOME": home}
        nbclient.NotebookClient(notebook, **options).execute(cwd=start, env=variables)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # a status line leaves an empty display
            cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
    path.write_text(nbformat.writes(notebook).replace(current_user(), "user@host") + "\n")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        save_outputs(Path(argument).resolve())
