"""Errors in the worker's own code, and a secret that has gone. None may leave a job hanging on its slice."""

import pytest

from tests.places import eventually
from tpu_nb.errors import HostLost, TpuError

CANNOT_LISTEN = """
    import asyncio
    async def refuse(*arguments, **options):
        raise OSError(98, "Address already in use")
    asyncio.BaseEventLoop.create_server = refuse
"""
CANNOT_READ_TASK = """
    import pathlib
    def read(path, read=pathlib.Path.read_bytes):
        if path.name == "task":
            raise OSError(5, "Input/output error")
        return read(path)
    pathlib.Path.read_bytes = read
"""
CANNOT_MEASURE = """
    import os
    def sysconf(name, real=os.sysconf):
        return 1 / 0 if name == "SC_CLK_TCK" and os.getenv("TPU_NB_HOST_IN_SLICE") == "1" else real(name)
    os.sysconf = sysconf
"""


@pytest.mark.parametrize(
    ("fault", "words"), [(CANNOT_LISTEN, "Address already in use"), (CANNOT_READ_TASK, "Input/output error")], ids=len
)
def test_a_detached_job_whose_hub_cannot_start_fails_with_the_cause(place, fault, words):
    job = place.slice(init_jax=False, env=place.at_start(fault)).submit("pass")
    with pytest.raises(HostLost, match=f"Host 0 was lost: .*worker failed with OSError.*{words}"):
        job.wait(timeout=120)
    assert all(it.job is None for it in place.cluster.slices())


def test_a_live_job_whose_hub_cannot_listen_fails_with_the_cause(local):
    with pytest.raises(HostLost, match=r"(?s)Host 0 was lost: .*Address already in use.*failed"):
        local.slice("v5e-8", init_jax=False, env=local.at_start(CANNOT_LISTEN)).run("pass", timeout=120)
    eventually(lambda: not local.leftovers())


def test_an_error_in_a_supervisors_background_task_is_told_and_the_job_comes_back(local):
    tpu = local.slice("v5e-8", init_jax=False, env=local.at_start(CANNOT_MEASURE))
    tpu.run("a = 1")
    repr(tpu.health())
    with pytest.raises(HostLost, match="Host 1 was lost: tpu_nb's worker failed with ZeroDivisionError"):
        tpu.run("a")
    assert tpu.run("print('a' in globals())").stdout == ["False\n"] * 2
    assert any("in sysconf" in line.text for line in tpu.job.logs(host=1))


def test_a_python_whose_side_thread_dies_is_reported_and_replaced(local):
    tpu = local.slice("v5e-4", init_jax=False)
    deafen = "import time, tpu_nb._worker.executor.interrupt as it; it.Interrupter.order = lambda *_: 1 / 0"
    with pytest.raises(HostLost, match=r"(?s)exited with code 70.*ZeroDivisionError"):
        tpu.run(f"{deafen}; time.sleep(600)", timeout=5)
    assert tpu.run("print(1)").stdout == ["1\n"]


@pytest.mark.parametrize("replaced", [False, True])
def test_attaching_to_a_job_whose_secret_is_gone_says_so(place, replaced):
    assert place.kernel("attach(name='night', init_jax=False).run('pass')").wait() == 0
    if place.testbed:
        [secret] = [name for name in place.kubectl("get", "secrets", "-o", "name").split() if "ledger" not in name]
        place.kubectl(
            *(["patch", secret, "-p", '{"stringData": {"token": "new"}}'] if replaced else ["delete", secret])
        )
    else:
        jobs = place.yard.machines[0].home / ".tpu_nb/machine/jobs" if place.yard else place.home / "jobs/default"
        token = jobs / "night/token"
        token.write_text("new") if replaced else token.unlink()
    cause = "do not accept the secret" if replaced else "has been deleted"
    with pytest.raises(TpuError, match=rf"{cause}.*cluster.job\('night'\).cancel\(\)"):
        place.slice(name="night")
    job = place.cluster.job("night")
    assert "does not answer" in repr(job.health())
    job.cancel()
    assert job.status == "cancelled" and all(it.job is None for it in place.cluster.slices())
