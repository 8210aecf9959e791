import re

import pytest

from tests.places import ROOT


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_docs_example_of_ray_data_feeding_jax_trainer(offline):
    [code] = re.findall(r"## Ray Data\n.*?```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    job = offline.slice("v5e-8", storage="gs://runs").submit_ray(code)
    job.wait()
    rows = [int(line.text.split()[0]) for line in job.logs(grep=r"^\d+ rows")]
    assert rows == [512, 512] and len(list(job.logs(grep="slope 3.0"))) == 2
