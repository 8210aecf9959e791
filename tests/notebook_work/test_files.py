"""Files to and from the hosts of a live job."""

import os
import random
import tracemalloc
import zlib

import pytest

from tests.places import eventually
from tpu_nb._session import landing
from tpu_nb._session.call import Call
from tpu_nb._worker.folders import Entry
from tpu_nb.errors import TpuError

TREE = {
    "a.bin": 9_000_001,
    "empty": 0,
    "one mib": 1 << 20,
    "deep/é $(x)/b.txt": 5,
    **{f"many/{n}": n for n in range(600)},
}


def contents(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, size in TREE.items():
        (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(random.Random(name).randbytes(size))
    (tmp_path / "source/empty").chmod(0o755)
    return tmp_path / "source"


@pytest.fixture
def midway(monkeypatch):
    """Call it with what happens once, in the next transfer, after its third megabyte."""

    def midway(act):
        add, left = landing.Progress.add, [act]

        def add_and_act(progress, size):
            add(progress, size)
            if progress.done > 3 << 20 and left:
                left.pop()()

        monkeypatch.setattr(landing.Progress, "add", add_and_act)

    return midway


def test_a_folder_goes_to_every_host_and_comes_back_though_the_link_is_cut(tpu, source, midway):
    cut = tpu._session.connector.job.link.cut
    midway(cut)
    tpu.upload("source", "data/set")
    sums = tpu.run("import zlib; print(zlib.crc32(open('data/set/a.bin', 'rb').read()))").stdout
    assert sums == [f"{zlib.crc32((source / 'a.bin').read_bytes())}\n"] * 4
    midway(cut)
    back = tpu.download("data/set", host=3)
    assert str(back) == "set" and contents(back) == contents(source) and os.access(back / "empty", os.X_OK)


def test_names_of_single_files(tpu, source):
    tpu.run("open('mine.txt', 'w').write(str(host.index));")
    assert tpu.download("mine.txt", host=2).read_text() == "2"
    assert str(tpu.download("mine.txt", "source")) == "source/mine.txt"
    assert str(tpu.download("mine.txt", "new/")) == "new/mine.txt"
    tpu.upload("mine.txt", "into/")
    assert tpu.run("!cat into/mine.txt").stdout == ["2"] * 4
    for call, words in [
        (lambda: tpu.download("nothing"), "failed on host 0: No such file"),
        (lambda: tpu.download("."), "no name of its own"),
        (lambda: tpu.upload("nothing"), "cannot be uploaded: No such file"),
        (lambda: tpu.upload("mine.txt", "a/../../x"), "outside the hosts' working folder"),
        (lambda: tpu.upload("mine.txt", "~/x"), "outside the hosts' working folder"),
        (lambda: tpu.upload("mine.txt", "mine.txt/x"), "failed on hosts 0-3: mine.txt/x could not be written"),
    ]:
        with pytest.raises(TpuError, match=words):
            call()


def test_an_interrupted_transfer_leaves_the_old_file_and_no_part_of_the_new(tpu, source, midway):
    def interrupt():
        raise KeyboardInterrupt

    tpu.upload("source/a.bin", "whole.bin")
    tpu.run("os.mkdir('half'); open('half/a.bin', 'w').write('old');")
    (source.parent / "half").mkdir()
    for transfer in (lambda: tpu.upload("source/a.bin", "half/"), lambda: tpu.download("whole.bin", "half")):
        midway(interrupt)
        with pytest.raises(KeyboardInterrupt, match=r"load of .* was stopped") as stopped:
            transfer()
        assert len(stopped.value._render_traceback_()) == 1
    assert tpu.run("!ls -A half; cat half/a.bin").stdout == ["a.bin\nold"] * 4 and not os.listdir("half")


def test_nor_does_an_interrupt_that_cuts_a_write_short(tpu, source, midway):
    def interrupt():
        tpu._session.connector.job.link.cut()
        raise KeyboardInterrupt

    midway(interrupt)
    with pytest.raises(KeyboardInterrupt):
        tpu.upload("source/a.bin", "cut/")
    assert tpu.run("print(os.listdir('cut'))").stdout == ["[]\n"] * 4


def test_nor_an_upload_whose_notebook_is_gone(tpu, shared_place, workdir, source, midway):
    def take_over():
        eventually(lambda: all(".upload-" in it for it in tpu.run("!ls -A left").stdout))
        other = shared_place.slice(name=tpu.job.name, workdir=workdir)
        eventually(lambda: other.run("print(os.listdir('left'))").stdout == ["[]\n"] * 4)

    midway(take_over)
    with pytest.raises(TpuError, match="Another notebook has attached"):
        tpu.upload("source/a.bin", "left/")


def test_a_download_into_the_project_is_not_sent_back_until_it_is_edited(tpu, workdir):
    tpu.run("os.mkdir('logs'); print('first', host.index, file=open('logs/run.txt', 'w'))")
    tpu.download("logs", workdir / "logs")
    for _ in range(2):
        tpu.run("print('more', file=open('logs/run.txt', 'a'))")
        tpu.download("./logs/run.txt", workdir / "logs")
    assert tpu.run("!cat logs/run.txt").stdout == [f"first {host}\nmore\nmore\n" for host in range(4)]
    (workdir / "logs/run.txt").write_text("edited")
    assert tpu.run("!cat logs/run.txt").stdout == ["edited"] * 4


def test_a_file_that_grows_comes_as_it_stood_and_one_that_is_rewritten_is_refused(tpu, source, midway, capsys):
    tpu.run("open('growing', 'wb').truncate(60 << 20);", hosts=[0])
    midway(lambda: tpu.run("open('growing', 'a').write('more');", hosts=[0]))
    assert tpu.download("growing").stat().st_size == 60 << 20
    assert "Host 0 is still writing growing" in capsys.readouterr().err
    midway(lambda: tpu.run("open('growing', 'r+').write('other');", hosts=[0]))
    with pytest.raises(TpuError, match="growing has changed meanwhile"):
        tpu.download("growing", "second")
    assert not os.path.exists("second")


def test_an_uploaded_module_is_reloaded(tpu, source):
    for number in (1, 2):
        (source / "sent.py").write_text(f"N = {number}")
        tpu.upload("source/sent.py")
        assert tpu.run("import sent; print(sent.N)").stdout[0] == f"{number}\n"


def test_memory_stays_bounded(tpu, source):
    tpu.run("open('large', 'wb').truncate(200 << 20);", hosts=[0])
    tracemalloc.start()
    try:
        tpu.upload(tpu.download("large"))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["../escaped", "{}/escaped", "link/escaped"])
def test_a_remote_name_cannot_leave_the_target(tmp_path, name):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/link").symlink_to(tmp_path)
    with pytest.raises(TpuError, match="would land outside"):
        files = [(Entry(name.format(tmp_path), 1), [b"x"])]
        landing.land(files, "remote", tmp_path / "target", landing.Progress(Call(), "", None))
    assert not (tmp_path / "escaped").exists()


@pytest.mark.slow
def test_files_that_nobody_fetched_are_named_once_at_the_end(tpu, source, workdir, capsys):
    tpu.stop()
    (workdir / "sent.txt").write_text("x")
    tpu.run("for name in ('taken.png', f'left-{host.index % 2}.png'): open(name, 'w').close()")
    tpu.download("taken.png")
    tpu.upload("source/empty")
    capsys.readouterr()
    tpu.stop()
    tpu.stop()
    assert capsys.readouterr().err.count("nobody fetched, and they are gone: left-0.png, left-1.png. ") == 1
