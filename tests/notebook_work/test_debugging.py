"""Input, breakpoints and post-mortems, through the notebook's prompt."""

import re

import nbformat
import pytest

from tests.notebooks import NOTEBOOKS
from tests.places import eventually
from tpu_nb.errors import HostLost, RemoteError, TpuError

FAIL = """
def step(batch, scale):
    assert host.index not in (1, 2), "bad shard"
    return float(total(batch))
step(x, 10 * host.index)
"""


def interrupt():
    raise KeyboardInterrupt


def nobody():
    raise EOFError


def test_each_question_is_asked_once_and_reaches_every_host_that_asks(tpu, types):
    prompts = types("Ada", "hush", "one", "two")
    code = "import getpass\ntime.sleep(host.index / 5)\ngot = [input('Name? '), getpass.getpass('Key? ')]"
    tpu.run(f"{code}\nif host.index % 2: got += [input('More? ') for _ in range(2)]")
    assert prompts == ["Name? ", "hidden Key? ", "More? ", "More? "]
    assert tpu.pull("got", each=True) == [["Ada", "hush"], ["Ada", "hush", "one", "two"]] * 2
    assert not list(tpu.job.logs(grep="hush"))


@pytest.mark.parametrize("code", ["input()", "breakpoint()\npass"])
def test_with_nobody_to_type_it_fails_at_once(tpu, types, code):
    types(nobody)
    with pytest.raises(RemoteError, match="EOFError: Nobody can type: the notebook takes no input"):
        tpu.run(code)
    with pytest.raises(RemoteError, match="runs in the background"):
        tpu.start(code).wait()


@pytest.mark.parametrize("code", ["while True: input()", "for n in range(9):\n    breakpoint()\n    float(total(x))"])
def test_ctrl_c_at_a_prompt_stops_the_cell(tpu, types, code):
    types(interrupt)
    with pytest.raises(KeyboardInterrupt, match="All hosts have stopped"):
        tpu.run(code)
    assert tpu.run("print(total(x))").stdout[0] == "496.0\n"


@pytest.mark.slow
def test_a_python_that_dies_before_it_answers_the_debugger_is_told(tpu, types):
    types("__import__('os').kill(__import__('os').getpid(), 9)")
    with pytest.raises(HostLost, match="SIGKILL"):
        tpu.run("breakpoint()\npass")


def test_one_prompt_moves_all_stopped_hosts_through_a_collective(tpu, types, capsys):
    prompts = types("p mine", "host 3", "p mine", "all mine + 1", "n", "", "p whole", "x", "x.shape", "x.sum()", "c")
    tpu.run("mine = 10 * host.index\nbreakpoint()\nwhole = float(total(x))\nwhole += 1\nwhole += 1")
    shown = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert prompts == ["ipdb on host 0> "] * 2 + ["ipdb on host 3> "] * 9
    assert "\n0\n" in shown and "\n30\n[host 0] 1\n[host 1] 11\n" in shown and "\n496.0\n" in shown
    assert "[24., 25., 26., 27., 28., 29., 30., 31.]" in shown and "this host's part here: [24:32] of [32]" in shown
    assert "(32,)\n" in shown and "220.0" in shown
    assert tpu.pull("whole", each=True) == [498] * 4


def test_the_prompt_keeps_a_sharded_array_whole_and_says_whom_an_assignment_reaches(tpu, types, capsys):
    types("x = x * 2", "!box['x'] += 1", "part = x * 2", "gain = 5", "c")
    tpu.run("gain, box = 1, {'x': x}\nbreakpoint()\npass")
    shown = capsys.readouterr()
    assert shown.out.count("would become one host's part") == 2 and "`all gain = 5` is for each" in shown.err
    assert tpu.pull("x").sum() == tpu.pull("box")["x"].sum() == 496 and tpu.pull("gain", each=True) == [5, 1, 1, 1]


def test_debug_opens_a_background_failure_that_nobody_waited_for(tpu, shell, types, capsys):
    cell, prompts = tpu.start("def f(secret): 1 / 0\nf(41)"), types("p secret + 1", "q")
    eventually(lambda: cell.done)
    shell.run_cell("%debug")
    assert prompts == ["ipdb on host 0> "] * 2 and "\n42\n" in capsys.readouterr().out


def test_a_breakpoint_on_one_host_is_no_stall_and_health_says_where_it_is(tpu, types, capsys):
    seen = []
    types(lambda: seen.append(repr(tpu.health())) or "w", "c")
    tpu.run("def f():\n    if host.index == 2: breakpoint()\n    return float(total(x))\nf();")
    assert "waiting for host 2" in seen[0] and "stopped in the debugger" in seen[0]
    assert not re.search("tpu_nb/|IPython/", capsys.readouterr().out)


def test_a_breakpoint_on_the_last_line_stops_and_quit_ends_the_cell(tpu, types):
    assert len(prompts := types("c", "q")) == 0
    tpu.run("breakpoint()")
    with pytest.raises(RemoteError, match="you have quit the debugger"):
        tpu.run("breakpoint()\nreached = True")
    assert len(prompts) == 2 and tpu.run("print('reached' in globals())").stdout[0] == "False\n"


def test_jaxs_own_breakpoint(tpu, types, capsys):
    types("p y", "c")
    tpu.run("def f(y):\n    jax.debug.breakpoint()\n    return y\njax.jit(f)(jnp.float32(1234)).block_until_ready();")
    assert "1234." in capsys.readouterr().out


def test_a_post_mortem_works_while_other_hosts_are_stuck(tpu, shell, types, capsys):
    assert isinstance(shell.run_cell(f"%%tpu --on tpu{FAIL}").error_in_exec, RemoteError)
    prompts = types("host 2", "p scale", "batch.max()", "u", "p scale", "host 0", "q", "p scale", "c")
    shell.run_cell("%debug").raise_error()
    tpu.debug(host=1)
    shown = capsys.readouterr()
    assert "\n20\n" in shown.out and "23.0" in shown.out and "NameError" in shown.out and shown.out.endswith("\n10\n")
    assert prompts[1:] == ["ipdb on host 2> "] * 6 + ["ipdb on host 1> "] * 2 and "Hosts 1 and 2 are in" in shown.err
    with pytest.raises(TpuError, match=r"Host 0 did not raise\. Choose hosts 1 or 2"):
        tpu.debug(host=0)
    tpu.restart()


def test_failed_frames_go_at_the_next_cell_and_never_pile_up(tpu):
    tpu.run("def fail():\n    big = jnp.ones(12345)\n    raise ValueError")
    for _ in range(3):
        with pytest.raises(RemoteError):
            tpu.run("assert not any(it.size == 12345 for it in jax.live_arrays())\nfail()")
    tpu.run("assert not any(it.size == 12345 for it in jax.live_arrays())")
    with pytest.raises(TpuError, match="nothing to debug"):
        tpu.debug()


def test_pdb_and_xmode(shell, types):
    def error(mode):
        shell.run_cell(f"%xmode {mode}")
        return str(shell.run_cell("%%tpu --on tpu\nrate = 0\nx.size / rate").error_in_exec)

    assert "line 3: x = Array(float32[32]), rate = 0" in error("Verbose")
    assert error("Minimal") == "hosts 0-3 raised ZeroDivisionError: division by zero"
    prompts = types("q")
    shell.run_cell("%pdb on")
    assert "rate = 0" not in error("Context") and len(prompts) == 1


def test_a_host_that_waits_for_the_user_counts_as_idle(local, types, capsys):
    tpu = local.slice("v5e-4", init_jax=False, idle_timeout=3, stall_after=0.5)
    tpu.run("pass")
    job = tpu.job
    types(lambda: eventually(lambda: job.status == "succeeded") and "c")
    with pytest.raises(HostLost, match="idle_timeout"):
        tpu.run("breakpoint()")
    assert "No output" not in capsys.readouterr().err


@pytest.mark.parametrize("code", ["input()", "breakpoint()\npass"])
def test_nobody_can_type_in_a_detached_job(local, code):
    with pytest.raises(RemoteError, match="Nobody can type in a detached job"):
        local.slice("v5e-8", init_jax=False).submit(code).wait(timeout=60)


@pytest.mark.slow
def test_the_tutorials_lines_find_its_nan(local, types, capsys):
    cells = [cell.source for cell in nbformat.read(NOTEBOOKS / "03-debugging-a-hang.ipynb", 4).cells]
    [model], [failing], [typed] = ([it for it in cells if word in it] for word in ("--setup", "np.nan", "```text"))
    tpu = local.slice()
    tpu.run(model.partition("\n")[2] + "\nparams = jnp.zeros(3)")
    exec(failing, {"tpu": tpu, "RemoteError": RemoteError})
    types(*typed.split("```")[1].splitlines()[1:])
    tpu.debug()
    shown = capsys.readouterr().out
    assert re.findall(r"\[host (\d)\] True", shown) == ["2"] and "array([5, 0])" in shown
