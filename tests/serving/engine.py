"""A real engine and a real model, on top of the tests' PyTorch."""

import os
import sys

from tests.pytorch import software
from tests.testbed import install
from tests.testbed.util import locked, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PACKAGES = ["transformers==5.27.1", "accelerate"]  # the rest of its extra comes with Ray Serve


def prefix():
    def fill(folder):
        variables = os.environ | software.variables()
        run(sys.executable, "-m", "pip", "install", "--prefix", folder, *_PACKAGES, env=variables)
        variables["PYTHONPATH"] += os.pathsep + software.packages(folder)
        fetch = (
            "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
        )
        snapshot = run(sys.executable, "-c", fetch, MODEL, "*.json", "model.safetensors", "merges.txt", env=variables)
        run("cp", "--recursive", "--dereference", snapshot.split()[-1], folder / "model")

    folder = install.CACHE / f"engine-python-{software.MINOR}"
    with locked(install.CACHE / "engine.lock"):
        install._once(folder, "installing transformers, and a model", fill)
    return folder


def variables(place=None):
    """Under which a Python finds it: on the hosts of this place, or on this machine."""
    found, folder = software.variables(place), prefix()
    if place and place.testbed:
        if not (place.testbed.wheels / folder.name).exists():
            run("cp", "--archive", "--link", folder, place.testbed.wheels)
        folder = f"/wheels/{folder.name}"
        found["HF_HUB_OFFLINE"] = "1"
    return found | {"PYTHONPATH": f"{software.packages(folder)}{os.pathsep}{found['PYTHONPATH']}"}


def command(port=8000, folder=None):
    """That serves the model, by default in a pod, and the name that it has there."""
    model = str(folder or f"/wheels/{prefix().name}/model")
    flags = [f"--port={port}", "--device=cpu", "--dtype=float32"]
    return ["python", "-m", "transformers.cli.transformers", "serve", model, *flags], model
