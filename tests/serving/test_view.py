"""A service's view and its box for a prompt, in JupyterLab. The stand-in repeats the prompt."""

from playwright.sync_api import expect

from tests.browser.conftest import lab  # noqa: F401
from tests.serving.conftest import with_stand_in


def test_a_reply_stays_text(lab, kube):  # noqa: F811
    with_stand_in(kube).serve("org/model").wait(timeout=120)
    connect = f"tpu_nb.connect('kube://', kubeconfig={kube.variables['KUBECONFIG']!r})"
    view = lab.view(f"import tpu_nb\n{connect}.service('model')")
    expect(view).to_contain_text("Service model is ready")
    view.locator("input[type=text]").fill(prompt := "<img src=x> *bold* $x^2$ \\(y\\)")
    view.get_by_role("button", name="Send").click()
    expect(view.locator(".tpu-nb-reply")).to_contain_text(prompt)
    expect(view).to_contain_text(" ms")
    expect(view.locator(".tpu-nb-reply")).to_contain_text(prompt)
    assert view.locator(".tpu-nb-reply *").count() == 0
