"""Which tests `make test` runs, and which wait for `make test-full`.

A test that needs the test cluster is slow, unless it is marked `core_on_kubernetes`. So is one that logs in to
machines, unless it is marked `core_on_machines`.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests, and use one test cluster")
    parser.addoption("--everywhere", action="store_true", help="run `no_part_for_kubernetes` tests there too")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    quick = config.getoption("--quick")

    def is_left_out(item):
        if _needs(item, "yard", "ssh"):
            return quick and not item.get_closest_marker("core_on_machines")
        if not _on_kubernetes(item):
            return quick and item.get_closest_marker("slow")
        if item.get_closest_marker("no_part_for_kubernetes") and not config.getoption("--everywhere"):
            return True
        return quick and not item.get_closest_marker("core_on_kubernetes")

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]
    for item in items:
        shares = "cluster" if _on_kubernetes(item) else "machines" if _needs(item, "yard", "ssh") else None
        item.add_marker(pytest.mark.xdist_group((quick and shares) or item.location[0]))
    if quick:  # the longest group starts first
        items.sort(key=lambda item: not _on_kubernetes(item))


def pytest_terminal_summary(config, terminalreporter):
    if config.getoption("--quick"):
        terminalreporter.write_line(
            "Left to `make test-full`: most tests on Kubernetes and over SSH, and all of Kueue, KubeRay, Ray, the "
            "browser, Colab and Binder."
        )


def _on_kubernetes(item):
    return _needs(item, "testbed", "kube")


def _needs(item, fixture, place):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return fixture in item.fixturenames or place in (parameters.get("place"), parameters.get("shared_place"))
