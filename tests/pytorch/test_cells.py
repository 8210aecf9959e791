"""A live job of eight ranks. The tests that are not slow share one start."""

import gzip
import json
import re

import ml_dtypes
import numpy as np
import pytest

from tests.places import eventually, ipython
from tpu_nb.errors import HostLost, RemoteError, TpuError


def test_each_rank_has_torchruns_variables_and_output_merges(tpu, capsys):
    tpu.run("found = [os.environ[it] for it in ('RANK', 'LOCAL_RANK', 'GROUP_RANK', 'WORLD_SIZE', 'LOCAL_WORLD_SIZE')]")
    assert tpu.pull("found", each=True) == [[str(rank), str(rank % 4), str(rank // 4), "8", "4"] for rank in range(8)]
    capsys.readouterr()
    tpu.run("print(total())\nif rank == 5: print('alone', host.index, host.count)")
    assert capsys.readouterr().out == "[ranks 0-7 on hosts 0, 1] 28\n[rank 5 on host 1] alone 1 2\n"
    assert [(line.host, line.rank) for line in tpu.job.logs(grep="alone")] == [(1, 5)]


def test_a_scripts_own_set_up_and_tear_down_do_no_harm(tpu):
    assert tpu.run("dist.init_process_group('nccl'); dist.destroy_process_group(); print(total())").stdout[0] == "28\n"


def test_pull_gives_a_dtensor_whole(tpu):
    tpu.run("""
        numbers = torch.arange(35.0).reshape(5, 7)
        layouts = [Shard(0), Shard(1), Replicate()]
        state = {f"{a} {b}": spread(numbers, a, b) for a in layouts for b in layouts}
        state["half"] = spread((numbers / 7).bfloat16(), Shard(1), Shard(0))
        state["turned"] = spread(numbers, Shard(0), Shard(1)).t()
        mine = torch.tensor([rank + 1.0])
        partial = {op: DTensor.from_local(mine, mesh, [Partial(op)] * 2) for op in ("sum", "avg", "max")}
        partial["of x"], partial["rows"] = x.sum(), x.sum(0)
        oracle = {name: it.full_tensor() for name, it in partial.items()}
    """)
    state, numbers = tpu.pull("state"), np.arange(35, dtype="float32").reshape(5, 7)
    assert state.pop("half").tobytes() == (numbers / 7).astype(ml_dtypes.bfloat16).tobytes()
    assert state.pop("turned").tolist() == numbers.T.tolist()
    assert len(state) == 9 and all(it.tolist() == numbers.tolist() for it in state.values())
    found, oracle = ({name: it.tolist() for name, it in tpu.pull(which).items()} for which in ("partial", "oracle"))
    assert found == oracle and (found["sum"], found["of x"]) == ([36], 496)


def test_a_last_value_runs_no_collective_and_is_not_taken_for_the_whole(tpu, capsys):
    tpu.run("x.sum()")
    assert "DTensor(shape=(), dtype=torch.float32, placements=(Partial(sum), Partial(sum))" in capsys.readouterr().out
    assert tpu.run("print(total())").stdout[0] == "28\n"
    with pytest.raises(RemoteError, match=r"only a part of it.*full_tensor"):
        tpu.run("host.report(loss=x.sum())")


def test_the_views_know_ranks_and_nothing_opens_jax(tpu):
    picture, view = tpu.topology(of="x"), tpu.health()
    assert "8 shards on 8 devices" in repr(picture)
    layout = picture._feed.latest.layout
    assert layout.shards == {(h, d): ((2 * h, 2 * h + 2), (2 * d, 2 * d + 2)) for h in range(2) for d in range(4)}
    assert "data 2 × model 4" in repr(tpu.topology(of="mesh"))
    view.refresh()
    health = view._feed.latest
    assert [host.host for host in health.hosts] == [0, 1] and all(host.ram > 4e8 for host in health.hosts)
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        tpu.run("1 / 0")
    assert tpu.run("print([it for it in sys.modules if it.startswith('jax')])").stdout == ["[]\n"] * 8
    tpu.run("import jax._src.xla_bridge as bridge")  # as libraries do
    tpu.health(), tpu.topology(), tpu.pull("x"), tpu.push(y=np.ones(3))
    assert tpu.run("print(bridge.backends_are_initialized())").stdout == ["False\n"] * 8


@pytest.mark.slow
def test_the_first_cause_and_who_waits_and_keep(tpu):
    tpu.run("weights = {'x': x * 2, 'mine': torch.tensor(rank).bfloat16()}")
    with pytest.raises(RemoteError) as failure:
        tpu.run("if rank == 5: raise OSError('no shard')\ntotal()")
    assert str(failure.value).startswith("rank 5 on host 1 raised OSError: no shard")
    assert re.search(r"Ranks 0-4, 6 and 7.* (waiting|stuck)", str(failure.value))
    tpu.restart(keep=["weights"])
    assert tpu.run("print(int(weights['mine']), int(weights['x'].sum().full_tensor()))").stdout == [
        f"{rank} 992\n" for rank in range(8)
    ]


@pytest.mark.slow
def test_a_rank_that_skips_a_collective_is_named(tpu):
    with pytest.raises(TpuError, match=r"(?si)waiting for rank 2 on host 0"):
        tpu.run("if rank != 2: total()", timeout=10)
    tpu.restart()


@pytest.mark.slow
def test_a_rank_that_dies_is_the_cause(tpu):
    with pytest.raises(HostLost, match=r"(?i)^[^\n]*rank 6 on host 1[^\n]*SIGKILL"):
        tpu.run("if rank == 6: os.kill(os.getpid(), 9)\ntotal()")
    assert tpu.run("print(total())").stdout[0] == "28\n"


@pytest.mark.slow
@pytest.mark.parametrize("pause", ["pass", "time.sleep(rank / 200)"])
def test_stop_leaves_the_ranks_in_step(tpu, pause):
    for _ in range(3):
        tpu.run("steps = 0")
        cell = tpu.start(f"while True:\n    {pause}\n    total()\n    steps += 1")
        eventually(lambda: tpu.pull("steps", each=True)[0] > 5)
        tpu.interrupt()
        assert tpu.run("print(total())").stdout == ["28\n"] * 8 and cell.done


@pytest.mark.slow
def test_the_debugger(tpu, types, capsys):
    prompts = types("p rank", "rank 5", "p rank", "x", "n", "n", "p whole", "c")
    tpu.run("breakpoint()\nwhole = total()\npass")
    shown = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert prompts == ["ipdb on rank 0 on host 0> "] * 2 + ["ipdb on rank 5 on host 1> "] * 6
    assert "\n0\n" in shown and "\n5\n" in shown and "\n28\n" in shown and "[2:4, 2:4] of [4, 8]" in shown


@pytest.mark.slow
def test_an_edited_module_is_reloaded_in_every_rank(tpu, workdir):
    source = "import torch\nclass Net(torch.nn.Module):\n    def forward(self): return {}\n"
    (workdir / "net.py").write_text(source.format(1))
    tpu.run("from net import Net; model = Net()")
    (workdir / "net.py").write_text(source.format(22))
    assert tpu.run("print(model())").stdout == ["22\n"] * 8


@pytest.mark.slow
def test_hosts_chooses_all_the_ranks_of_a_host(tpu):
    tpu.run("ran = False")
    tpu.run("ran = True", hosts=[1])
    assert tpu.pull("ran", each=True) == [False] * 4 + [True] * 4


def test_files_travel_once_for_each_host(tpu, tmp_path):
    (tmp_path / "in.txt").write_text("up")
    tpu.upload(tmp_path / "in.txt")
    tpu.run("text = open('in.txt').read()\nif rank == 6: open('out.txt', 'w').write(text + ' and down')")
    assert tpu.download("out.txt", tmp_path / "out.txt", host=1).read_text() == "up and down"


@pytest.mark.slow
def test_profile_brings_back_each_ranks_trace(tpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ipython() as shell:
        shell.user_ns["tpu"] = tpu
        shell.run_cell_magic(
            "tpu", "--on tpu --profile", "with torch.profiler.record_function(f'part {rank}'): total()"
        )
    traces = [json.loads(gzip.decompress(it.read_bytes())) for it in tmp_path.rglob("*.pt.trace.json.gz")]
    parts = [it["name"] for trace in traces for it in trace["traceEvents"] if it["name"].startswith("part ")]
    assert sorted(parts) == [f"part {rank}" for rank in range(8)]


@pytest.mark.slow
def test_the_restart_that_an_error_suggests_goes_on_training(tpu, capsys):
    tpu.run(
        """
        torch.manual_seed(0)
        ddp = torch.nn.parallel.DistributedDataParallel(raw := torch.nn.Linear(5, 3))
        adam = torch.optim.Adam(parameters := list(ddp.parameters()), 0.1)
        decay = torch.optim.lr_scheduler.ExponentialLR(adam, 0.5)
        def learn():
            (loss := ddp(torch.ones(5)).square().sum()).backward()
            adam.step(); adam.zero_grad(); decay.step()
            return loss.item()
        """,
        setup="model",
    )
    tpu.restart()
    expected = tpu.run("print([learn() for _ in range(5)][2:])").stdout
    tpu.restart()
    with pytest.raises(RemoteError) as failure:
        tpu.run("learn(); learn(); a, b, c, d, e = torch.ones(5, 99); 1 / (rank - 1); total()")
    tpu.restart(keep=json.loads(re.search(r"keep=(\[.*\])", str(failure.value))[1]))
    assert tpu.run("print([learn() for _ in range(3)])").stdout == expected
    tpu.run("ddp.eval(); raw.bias.requires_grad = False; raw.weight.grad = torch.ones(3, 5)")
    tpu.restart(keep=["raw"])
    tpu.run("assert raw is ddp.module and not (raw.training or raw.bias.requires_grad) and raw.weight.grad.sum() == 15")
    assert "not its optimizer `adam`, which now has lost its state" in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_under_fsdp_is_of_its_class_after_an_edit(tpu, workdir):
    (workdir / "net.py").write_text(source := "import torch\nclass Net(torch.nn.Sequential): pass\n")
    tpu.run("import net; from torch.distributed.fsdp import fully_shard")
    tpu.run("sharded = fully_shard(net.Net(torch.nn.Linear(7, 5)), mesh=mesh)")
    (workdir / "net.py").write_text(f"{source}MORE = 1")
    tpu.run("assert net.MORE and isinstance(sharded, net.Net); sharded(torch.ones(7)).sum().backward()")


@pytest.mark.slow
def test_a_model_under_fsdp_and_its_optimizer_are_kept(tpu):
    tpu.run(
        """
        from torch.distributed.fsdp import fully_shard
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(7, 5), mesh=mesh)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        def step():
            (loss := model(torch.ones(7)).square().sum()).backward()
            optimizer.step(); optimizer.zero_grad()
            return loss.item()
        """,
        setup="model",
    )
    expected = tpu.run("print([step() for _ in range(4)][2:])").stdout
    tpu.restart()
    tpu.run("step(); step();")
    tpu.restart(keep=["model", "optimizer"])
    assert tpu.run("print([step() for _ in range(2)])").stdout == expected
    with pytest.raises(TpuError, match=r"under FSDP or DDP.*state_dict"):
        tpu.pull("model")
    with pytest.raises(TpuError, match=r"optimizer of DTensors.*state_dict"):
        tpu.pull("optimizer")
    tpu.run("state = model.state_dict()")
    assert {name: it.shape for name, it in tpu.pull("state").items()} == {"weight": (5, 7), "bias": (5,)}
