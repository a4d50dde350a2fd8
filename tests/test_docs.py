import re
from pathlib import Path
from unittest import mock

import pages
import pytest
import torch

import dubio
from dubio.tabular.methods import METHODS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = [
    p
    for p in PAGES
    if "```python" in p.read_text("utf-8") and pages.OUTSIDE_DATA not in p.read_text("utf-8")
]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(METHODS):  # One page adds a method.
        scope = pages.run(page)
    assert "dubio" in scope
    if page.stem == "layers":
        check_the_tutorial(scope)


def check_the_tutorial(scope):
    x = torch.tensor([[-20.0], [20.0], [60.0]])
    for name in ("noisy_line", "both"):
        noise = scope[name].predict(x).aleatoric_std
        assert 2 * noise[0] < noise[2]
    doubt = scope["uncertain_line"].predict(x).epistemic_std
    assert 1.5 * doubt[1] < doubt[[0, 2]].min()
    doubt = scope["both"].predict(x).epistemic_std
    assert 0 < 1.5 * doubt[1] < doubt[2]
    assert (scope["curve"].predict(scope["x"]).mean - scope["truth"]).square().mean() < 1.5**2


def test_every_public_name_is_in_the_reference_and_has_a_docstring():
    entries = re.findall(
        r"^::: dubio\.(\w+)(?:\n.*\n +members: \[(.*)\])?",
        (ROOT / "docs" / "reference.md").read_text("utf-8"),
        re.M,
    )
    assert {name for name, _ in entries} == set(dubio.__all__)
    for name, members in entries:
        owner = getattr(dubio, name)
        assert owner.__doc__, name
        for member in getattr(owner, "__all__", re.findall(r"\w+", members)):
            assert getattr(owner, member).__doc__, f"{name}.{member}"
