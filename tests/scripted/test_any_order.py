"""Seeded schedules over the session, the link and the hub. `make schedules` plays many."""

import contextlib

import pytest

from tests.scripted.schedule import play
from tpu_nb._session import session, states
from tpu_nb._session.step import Step
from tpu_nb._session.workdir import Workdir

pytestmark = pytest.mark.timeout(0)  # each schedule has a limit of its own

IN_A_TEST = 250


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        option = metafunc.config.getoption
        count = option("--schedules") or (100 if option("--quick") else 500)
        seeds = range(option("--seed"), option("--seed") + count)
        parts = [seeds[at : at + IN_A_TEST] for at in range(0, len(seeds), IN_A_TEST)]
        metafunc.parametrize("seeds", parts, ids=lambda it: f"{it[0]}-{it[-1]}")


def test_schedules(seeds):
    failures = []
    for seed in seeds:
        try:
            play(seed)
        except AssertionError as failure:
            failures.append(failure)
    if failures:
        raise ExceptionGroup("Schedules failed", failures)


def forget_files_on_their_way(monkeypatch):
    """So an edit that is undone after Ctrl-C stays on the hosts."""
    monkeypatch.setattr(Workdir, "sending", lambda self, changes: None)


def replay_on_the_old_files(monkeypatch):
    run = session.Session._run

    def without_changes(self, connection, *arguments):
        with monkeypatch.context() as patch:
            if isinstance(connection.state, states.Replaying):
                patch.setattr(Workdir, "changes", lambda self: Step({}))
            return run(self, connection, *arguments)

    monkeypatch.setattr(session.Session, "_run", without_changes)


def let_pulls_overtake(monkeypatch):
    """So one of two threads never gets its answer."""
    turn = session.Call.turn

    def unless_a_pull(self, lock, reason, *more):
        return contextlib.nullcontext() if "pull" in reason else turn(self, lock, reason, *more)

    monkeypatch.setattr(session.Call, "turn", unless_a_pull)


@pytest.mark.slow
@pytest.mark.parametrize("put_back", [forget_files_on_their_way, replay_on_the_old_files, let_pulls_overtake])
def test_they_find_a_fault(put_back, monkeypatch):
    put_back(monkeypatch)
    with pytest.raises(AssertionError, match=r"Seed \d+ fails") as failure:
        for seed in range(3000):
            play(seed, patience=10)
    print(failure.value, repr(failure.value.__cause__))
