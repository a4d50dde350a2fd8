import os
import re
import shutil
import subprocess

import pytest
from helpers import houses

import dubio


def states(page):
    return re.findall(r'class="verdict (\w+)"', page)[:3]


@pytest.fixture
def report(command, house_model, tmp_path):
    def write(table, price, model=house_model):
        model.save("model")
        table.assign(price=price).to_csv("new.csv", index=False)
        command("evaluate", "model", "new.csv", "--report", "report.html")
        return (tmp_path / "report.html").read_text()

    return write


def test_a_model_passes_on_its_own_distribution(report, town_model):
    assert states(report(*houses(2000, seed=1))) == ["pass"] * 3
    assert states(report(*houses(2000, seed=1), town_model)) == ["pass"] * 3
    assert "fail" not in states(report(*houses(12, seed=2)))


def test_a_shifted_column_is_named(report):
    table, price = houses(1000, seed=1)
    page = report(table.assign(area=table.area + 40), price)
    assert states(page)[:2] == ["fail"] * 2
    assert re.search(r'class="verdict fail"(?:(?!class="verdict).)*<li>area: ', page, re.DOTALL)
    assert re.findall(r"<li>(\w+): \d+% of rows would", page) == ["area"]


def test_a_failing_slice_is_named(report):
    table, price = houses(1500, seed=1)
    assert "<ul><li>town is birch" in report(table, price + 40 * (table.town == "Birch")).lower()


@pytest.mark.usefixtures("brief_training")
def test_names_stay_text(report, tmp_path):
    name = "<script>document.title='run'</script>"
    table, price = houses(100)
    table = table.rename(columns={"area": name})
    page = report(table, price, dubio.Regressor().fit(table, price))
    assert "<script" not in page
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("the rest needs Chromium")
    options = [
        "--headless",
        "--disable-background-networking",
        "--disable-component-update",
        "--dump-dom",
    ]
    options += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [
        browser,
        *options,
        f"--user-data-dir={tmp_path}/profile",
        (tmp_path / "report.html").as_uri(),
    ]
    document = subprocess.run(arguments, capture_output=True, text=True, timeout=60).stdout
    assert "<th>&lt;script&gt;" in document
    assert "<script" not in document


def test_only_the_columns_that_the_model_uses_are_shown(command, tmp_path):
    table, price = houses(200)
    emails = [f"owner{number}@example.com" for number in range(200)]
    table.assign(email=emails, salary=987654, price=price).to_csv("rows.csv", index=False)
    fitting = ["--target", "price", "--drop", "salary", "--time-limit", "1", "-o", "model"]
    command("fit", "rows.csv", *fitting)

    def page(*options):
        command("evaluate", "model", "rows.csv", "--report", "page.html", *options)
        return (tmp_path / "page.html").read_text()

    usual = page()
    assert "<th>area</th>" in usual
    assert "<th>price</th>" in usual
    assert "example.com" not in usual
    assert "<th>salary</th>" not in usual
    assert page("--show", "email").count("@example.com") == 10
