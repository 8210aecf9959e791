import pytest

from tests.places import HOST, eventually
from tpu_nb.errors import RemoteError, TpuError

SHARE = """
from tpu_nb import host as this
(this.storage / str(host)).write_text(open("data/words.txt").read() + open("more/words.txt").read())
"""
SAVE = """
from tpu_nb import host
(host.storage / "ckpt").mkdir(exist_ok=True)
(host.storage / f"ckpt/{host.index}").write_bytes(bytes([host.index]) * 3_000_000)
if host.index == 0: (host.storage / "ckpt-$(HOME) é").write_text("beside")
"""


def test_storage_is_shared_and_mounts_are_read(place, tmp_path):
    if place.testbed:
        stored, data = place.testbed.bucket("runs") / "team", place.testbed.claim(place.namespace, "sets")
        stored.mkdir()
        options = {"storage": "gs://runs/team", "mounts": {"data": "pvc://sets/a", "more": "pvc://sets/b"}}
    else:
        top = place.yard.shared if place.yard else tmp_path
        stored, data = top / "stored", top / "sets"
        options = {"storage": stored, "mounts": {"data": data / "a", "more": data / "b"}}
    for name in "ab":
        (data / name).mkdir(parents=True)
        (data / name / "words.txt").write_text(name)
    tpu = place.slice(init_jax=False, **options)
    job = tpu.submit(HOST + SHARE + "print('written')", name="First run")
    assert job.result() == {}
    [folder] = [path for path in stored.iterdir() if path.name.startswith("first-run")]
    assert [(folder / str(host)).read_text() for host in range(4)] == ["ab"] * 4
    assert [line.text for line in job.logs()] == ["written"] * 4  # and nothing of a sidecar's


@pytest.mark.parametrize("kind", ["gs", "pvc"])
def test_download_from_storage(place, tmp_path, kind):
    if place.testbed:
        place.testbed.bucket("runs") if kind == "gs" else place.testbed.claim(place.namespace, "runs")
        place.testbed.kubectl("taint", "node", place.testbed.nodes[-1], "google.com/tpu-")  # for the pod that reads
    storage = f"{kind}://runs"
    if place.yard:  # where a shared folder takes a claim's place
        place.yard.folder_for_all("buckets/runs")
        storage = storage if kind == "gs" else place.yard.shared / "runs"
    check_download(place.slice(init_jax=False, storage=storage), storage, tmp_path)
    eventually(lambda: not place.running())


def test_download_from_a_folder(local, tmp_path):
    check_download(local.slice(init_jax=False, storage=tmp_path / "runs"), tmp_path / "runs", tmp_path)


def check_download(tpu, storage, here):
    job = tpu.submit(SAVE, name="saver")
    job.wait()
    assert job.storage == f"{storage}/saver"
    folder = job.download("ckpt", here / "all")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        str(n): bytes([n]) * 3_000_000 for n in range(4)
    }
    assert job.download(f"{job.storage}/ckpt-$(HOME) é", here / "one").read_text() == "beside"
    assert len(list(job.download(".", here / "whole").iterdir())) == 2
    for wrong, words in [("nothing", "No such file"), ("../other", "outside")]:
        with pytest.raises(TpuError, match=words):
            job.download(wrong, here / "never")


def test_host_storage_says_what_it_needs(local):
    with pytest.raises(RemoteError, match="This job has no storage"):
        local.slice("v5e-4", init_jax=False).run("from tpu_nb import host; host.storage")
    with pytest.raises(TpuError, match="only on a host"):
        from tpu_nb.host import storage  # noqa: F401


def test_volume_that_pods_cannot_have_fails_at_once(kube, tmp_path):
    for storage, words in ((tmp_path, "Pods cannot see"), ("pvc://missing", "claim that is not there")):
        with pytest.raises(TpuError, match=words):
            kube.slice(storage=storage).run("pass", timeout=60)
