"""Installs with uv, compiled code that outlasts a restart, and bulk data that hosts pass on."""

import contextlib
import functools
import os
import signal
import sysconfig
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.places import eventually, in_background, write_wheel
from tpu_nb._worker.supervisor import uv
from tpu_nb.errors import HostLost, SliceUnavailable

COMPILE = """
import jax, numpy as np
from tpu_nb import host
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event) if event.endswith("cache_hits") else None)
def deep(x):
    for n in range(60):
        x = jax.nn.softmax(x * factor + n) + x.sum() / 99
    return x.max() * factor
rows = jax.NamedSharding(host.mesh(), jax.P("fsdp"))
spread = jax.make_array_from_callback((8,), rows, lambda index: np.arange(8.0)[index])
found = [(float(jax.jit(deep)(x)), len(hits)) for x in (spread, np.arange(8.0))]
"""
WITH_UV = {"PATH": f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"}
NAMES = ["first", "second", "third"]


@pytest.mark.parametrize("storage", [None, pytest.param("gs://runs", marks=pytest.mark.slow)])
def test_every_host_reuses_what_it_compiled_and_never_for_other_code(local, storage):
    tpu = local.slice("v5e-8", storage=storage)

    def after_a_restart(factor):
        tpu.restart()
        assert tpu.run(COMPILE, inputs={"factor": factor}).stderr == ["", ""]
        first, second = tpu.pull("found", each=True)
        assert first == second
        return zip(*first, strict=True)

    (values, cold), (again, warm), (other, changed) = map(after_a_restart, (2, 2, 3))
    assert values == again != other and (cold, warm, changed) == ((0, 0), (1, 2), (0, 0))


@contextlib.contextmanager
def index(folder, *names):
    """Its URL, and what it was asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    asked = []
    folder.mkdir()
    for name in names:
        write_wheel(folder / name, name, needs="numpy")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", asked
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_only_pips_index_is_asked_and_what_is_there_is_not_installed_again(local, tmp_path, installer):
    """With pip, neither the host nor the index has uv."""
    with index(tmp_path / "own", *NAMES) as (own, asked), index(tmp_path / "other", *NAMES, "fourth") as (other, wrong):
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {other}\n[install]\nindex_url = {own}\n")
        (tmp_path / "uv.toml").write_text(f'index-url = "{other}"')
        variables = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "PIP_FIND_LINKS": "", "PATH": "/usr/bin:/bin"}
        variables |= {"UV_INDEX": other, "UV_CONFIG_FILE": str(tmp_path / "uv.toml")}
        variables |= WITH_UV if installer == "uv" else {}
        code = "import numpy, third, importlib.metadata as m; print(m.distribution('third').read_text('INSTALLER'))"
        for is_first in (True, False):
            with local.slice("v5e-8", init_jax=False, env=variables, pip=NAMES) as tpu:
                assert [it.strip() for it in tpu.run(code).stdout] == [installer] * 2
                tpu.run(f"assert numpy.__file__ == {np.__file__!r} and len(m.files('numpy')) > 100")
            assert bool(asked) == is_first
            asked.clear()
        with pytest.raises(SliceUnavailable, match="No matching distribution found for fourth"):
            local.slice("v5e-4", init_jax=False, env=variables, pip=[*NAMES, "fourth"]).run("pass")
    assert not wrong


@pytest.mark.parametrize(
    "setting", ["global.extra-index-url='http://b'", ":env:.constraint='c.txt'", "install.pre='1'", ":env:.proxy='p'"]
)
def test_a_setting_that_uv_would_miss_leaves_the_work_to_pip(setting):
    plain = ":env:.index-url='http://me:hush@a'\nglobal.index-url='http://c'\n:env:.no-index='0'\nlist.format='json'\n"
    assert uv.as_for_uv(plain) == ([], {"UV_DEFAULT_INDEX": "http://me:hush@a"})
    assert uv.as_for_uv(plain + setting) is None


@pytest.mark.parametrize("line", ["--extra-index-url http://b", "-i http://b", "a @ http://b", "./a", "a==1 --hash=x"])
def test_so_does_a_line_that_is_more_than_a_name(line):
    assert uv.is_worth_it(["jax[tpu]==1.0"], lambda name: None) and not uv.is_worth_it(["jax", line], lambda name: None)


@pytest.mark.slow
def test_files_and_values_reach_every_host_whole_through_the_others(local, tmp_path):
    dice = np.random.default_rng(0)
    contents = {f"{size}.bin": dice.bytes(size) for size in (0, 5, 256 << 10, (256 << 10) + 1, 1 << 20, 3_333_333)}
    for folder in ("work", "up"):
        (tmp_path / folder).mkdir()
        for name, content in contents.items():
            (tmp_path / folder / name).write_bytes(content)
    tpu = local.slice("v5e-32", init_jax=False, workdir=tmp_path / "work")
    tpu.upload(tmp_path / "up")
    code = "for name, it in contents.items(): assert open(name, 'rb').read() == open(f'up/{name}', 'rb').read() == it"
    assert len(tpu.run(code, inputs={"contents": contents}).stdout) == 8


@pytest.mark.slow
def test_a_forwarder_that_dies_in_a_push_is_told_as_any_host_is(local):
    tpu, data, verdicts = local.slice("v5e-16", init_jax=False), np.arange(8 << 20), []
    for victim in (1, 2):  # of which only the first passes data on
        tpu.push(data=data)
        said = tpu.run("import os; print(os.environ['TPU_NB_SUPERVISOR'], data.sum())").stdout
        assert {int(line.split()[1]) for line in said} == {data.sum()}
        os.kill(pid := int(said[victim].split()[0]), signal.SIGSTOP)
        push = in_background(tpu.push, data=data)
        eventually(lambda: tpu._session.connector.job.link._sending.locked())
        os.kill(pid, signal.SIGKILL)
        error = push.exception(120)
        assert isinstance(error, HostLost)
        verdicts.append(str(error).replace(f"ost {victim}", "ost N"))
    assert verdicts[0] == verdicts[1] and "ost N" in verdicts[0]
