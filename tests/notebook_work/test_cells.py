"""Cells on some hosts, in the background, and with no `%%tpu`."""

import re

import numpy as np
import pytest
from IPython.core.completer import provisionalcompleter

from tests.places import eventually, in_background, read_until
from tpu_nb.errors import RemoteError, TpuError, WaitTimeout

TRAIN = """
train = jax.jit(lambda state: jax.tree.map(lambda it: it + 1 + 0 * jnp.sum(it), state), donate_argnums=0)
state = {"params": [x * 0, x * 0], "count": total(x) * 0}
"""
LOOP = "while True:\n    state = train(state)\n    time.sleep(0.003 * host.index)"


def test_a_cell_on_some_hosts(tpu, shell):
    result = tpu.run("only = host.index + n; print(only)", hosts=[3, 1], inputs={"n": 10}, outputs=["only"])
    assert result.stdout == ["", "11\n", "", "13\n"] and result.outputs == {"only": 11}
    shell.run_cell("%%tpu --on tpu --hosts 0, 2-3\nonly = 0").raise_error()
    assert tpu.pull("only", each=True) == [0, 11, 0, 0]
    for wrong in ([], [4], "0", [True]):
        with pytest.raises(TpuError, match="A host is a number from 0 to 3"):
            tpu.run("pass", hosts=wrong)


def test_a_collective_on_some_hosts_names_the_option(tpu):
    with pytest.raises(
        RemoteError, match=r"waiting for hosts 1 and 3 .* --hosts \(hosts=\) ran this cell only"
    ) as caught:
        tpu.run("float(total(x))", hosts=[0, 2])
    assert caught.value.waiting == [0, 2]
    tpu.restart()


def test_each_pull_from_a_donating_loop_is_of_one_step(tpu):
    tpu.run(TRAIN + "state = train(state)")
    cell, steps = tpu.start(LOOP), []
    for _ in range(8):
        state = tpu.pull("state")
        assert np.ptp(np.hstack([*state["params"], state["count"]])) == 0
        steps.append(float(state["count"]))
    assert tpu.pull("state.params[1]").min() > steps[-1] > steps[1] and not cell.done
    assert "4 hosts" in repr(tpu.topology(of="state.params[0]"))
    with pytest.raises(WaitTimeout, match=r"Waiting for Cell \d+, which runs in the background"):
        tpu.run("pass", timeout=0.5)
    with pytest.raises(WaitTimeout):
        cell.wait(timeout=0)
    cell.interrupt()
    with pytest.raises(RemoteError, match="was interrupted"):
        cell.wait()
    assert cell.done and tpu.run("print(total(x))").stdout[0] == "496.0\n"


def test_a_cell_does_not_donate_what_an_earlier_pull_is_still_reading(tpu):
    tpu.run(TRAIN + "class Slow:\n    def __reduce__(self): print('being read'); time.sleep(1); return int, ()")
    tpu.run("both = [Slow(), state]")
    pull = in_background(tpu.pull, "both")
    eventually(lambda: list(tpu.job.logs(grep="^being read")))
    tpu.run("state = train(state)")
    assert pull.result()[1]["count"] == 0


def test_a_pull_does_not_trouble_the_codes_own_ctrl_c_or_its_children(tpu):
    cell = tpu.start(
        "import signal\nheard, begun = [], x\nsignal.signal(signal.SIGINT, lambda *_: heard.append(1))\n"
        "for _ in range(2):\n    assert os.system('sleep 2') == 0"
    )
    eventually(lambda: "busy" in repr(tpu.health()))
    assert tpu.pull("x").sum() == 496
    cell.wait()
    assert tpu.pull("heard") == []


def test_background_cells_keep_their_order_and_a_failure_stops_those_behind_it(tpu):
    tpu.run("order = []")
    cells = [tpu.start(f"time.sleep({0.3 - n / 10}); order.append({n}); print({n})") for n in range(3)]
    assert tpu.run("print(order)").stdout[0] == "[0, 1, 2]\n" and cells[1].wait().stdout == ["1\n"] * 4
    tpu.start("time.sleep(0.3); 1 / 0")
    behind = tpu.start("order = None")
    eventually(lambda: behind.done)
    with pytest.raises(RemoteError, match=r"(?s)ZeroDivisionError.*in the background. This call was not made"):
        tpu.pull("order")
    assert tpu.pull("order") == [0, 1, 2]


def test_a_cell_that_is_interrupted_before_its_turn_never_runs(tpu):
    first, second = tpu.start("time.sleep(600)"), tpu.start("never = True")
    second.interrupt()
    assert not first.done
    tpu.interrupt()
    assert tpu.run("print('never' in globals())").stdout[0] == "False\n"


def test_every_cell(tpu, shell, capsys):
    def run(code):
        return shell.run_cell(code, store_history=True).error_in_exec

    assert run("%tpu on tpu\n%time here = 1") is None and shell.user_ns["here"] == 1
    assert run("there = host.index") is None and "there" not in shell.user_ns
    assert re.search(r"line 2, in <module> +1 / 0", str(run("pass\n1 / 0")))
    assert "%%kernel" in str(run("tpu.pull('there')"))
    assert run("%%kernel\n%time there = tpu.pull('there', each=True)") is None
    assert shell.user_ns["there"] == [0, 1, 2, 3] and isinstance(run("%%kernel\n1 / 0"), ZeroDivisionError)
    assert run("%%tpu --on tpu --background cell\nthere = 5") is None and shell.user_ns["cell"].wait()
    assert run("%tpu off") is None and run("after = 1") is None and shell.user_ns["after"] == 1


def test_help_goes_to_the_pager_once(tpu, shell):
    pages = []
    shell.set_hook("show_in_pager", lambda shell, data, *_, **options: pages.append(data["text/plain"]))
    tpu.run("class Thing: 'Is a thing.'\nthing = Thing()\nthing?")
    assert len(pages) == 1 and "Is a thing." in pages[0]


@pytest.mark.slow
def test_tab_offers_keys_and_no_names_that_only_the_notebook_has(tpu, shell):
    def offered(text):
        with provisionalcompleter():
            return [it.text for it in shell.Completer.completions(text, len(text))]

    tpu.run("tree = {'layers': [{'weight': x, 'width': 1}], 'bias': 0}; trees_there = 1")
    shell.user_ns["tree_here"] = 1
    assert offered("%%tpu --on tpu\ntree['layers'][0][\"w") == ["weight", "width"]
    assert offered("%%tpu --on tpu\ntree") == ["tree", "trees_there"]
    shell.run_cell("%tpu on tpu")
    assert offered("print(tree['b") == ["bias"]


def test_a_profile_names_the_slow_host(tpu, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tpu.run("for _ in range(10):\n    time.sleep(0.1 * (host.index == 2))\n    float(total(x))", profile=True)
    shown = capsys.readouterr().out
    assert "Host 2 is the slowest" in shown and re.search(r"Top operations: all-reduce", shown)
    assert float(re.search(r"A step takes ([\d.]+) ms", shown)[1]) >= 100


@pytest.mark.slow
def test_a_second_notebook_pulls_and_watches_without_displacing_the_first(tpu, shared_place, capsys):
    tpu.stop()  # it holds the slice, so this test comes last
    first = shared_place.kernel("""
        tpu = attach(name="shared", init_jax=False)
        tpu.run("import time\\nsteps = [0]\\nprint('started')\\nwhile steps[0] < 80: steps[0] += 1; time.sleep(0.1)")
        print("undisturbed")
    """)
    read_until(first, "started")
    second = shared_place.slice(name="shared")
    assert "Another notebook is working" in capsys.readouterr().err
    assert 0 < second.pull("steps[0]") <= second.pull("steps")[0] and "4 hosts" in repr(second.health())
    assert first.communicate()[0] == "undisturbed\n"
    assert second.run("print(steps)").stdout[0] == "[80]\n"
