import pytest

from tests.notebook_work.conftest import types  # noqa: F401
from tests.places import local_place
from tests.pytorch import software

BASICS = """
import os, sys, time
import torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from tpu_nb import host
rank = dist.get_rank()
mesh = host.mesh(ici={"data": 2, "model": 4})
spread = lambda tensor, *placements: distribute_tensor(tensor, mesh, placements, src_data_rank=None)
x = spread(torch.arange(32.0).reshape(4, 8), Shard(0), Shard(1))
def total():
    dist.all_reduce(mine := torch.tensor(rank))
    return int(mine)
"""


def torch_slice(place, shape="v4-16", **options):
    return place.slice(shape, framework="torch", env=software.variables(place), **options)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def tpu(tmp_path_factory, workdir):
    """Eight ranks on two hosts."""
    with local_place(tmp_path_factory) as place:
        tpu = torch_slice(place, workdir=workdir, stall_after=2)
        tpu.run(BASICS, setup="basics")
        yield tpu
