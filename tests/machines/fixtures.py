"""The pytest plugin that offers machines to log in to."""

import contextlib
import os
import platform

import pytest

from tests.testbed import why_unavailable


@pytest.fixture(scope="session")
def yard():
    from tests.machines.yard import Yard

    if reason := why_unavailable(needs_cgroups=False):
        reason = reason.replace("the test cluster", "running sshd in namespaces")
        if os.environ.get("CI") == "true" and platform.machine() == "x86_64":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    with contextlib.closing(Yard()) as yard:
        yield yard
