"""The session, the link and the hub, with scripted hosts and no processes."""

import pytest

pytest.register_assert_rewrite("tests.scripted.schedule")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    for module in ("call", "cells", "requests", "live_job"):
        monkeypatch.setattr(f"tpu_nb._session.{module}.POLL", 0.005)
    monkeypatch.setattr("tpu_nb._session.import_path.notebook_folders", list)  # a sixth of a schedule's time
    monkeypatch.setattr("tpu_nb._session.live_job._EXIT_GRACE", -1.99)  # scripted hosts have nothing to flush
