"""A saved model keeps its answers: through migrations, and whatever becomes of the code."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import saved_models
from safetensors import safe_open

import dubio
from dubio import storage

SAVED = saved_models.FOLDER
FILES = sorted(SAVED.glob("*/*/*.dubio"))

# These are facts, or say how a file is read. None of them is a choice that could be tuned.
FIXED = {
    "_DAY",
    "SECONDS_A_DAY",
    "_DAYS_BEFORE_1970",
    "WEEK",
    "YEAR",
    "CONSTANT",
    "IGNORED",
    "SIZE",
    "SIGNAL",
    "SPREAD",
    "_LOG_FLOOR",
    "_SCRAMBLE",
    "_SELU_FLOOR",
    "_OPSET",
    "MAX_BYTES",
    "MAX_HEADER_BYTES",
}


def name_of(path):
    return path.relative_to(SAVED).with_suffix("").as_posix()


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_a_saved_model_gives_the_same_answers(path):
    saved_models.check(saved_models.load(path), path)


@pytest.mark.parametrize("path", sorted(SAVED.glob("1/*.dubio")), ids=name_of)
def test_format_1_may_leave_out_optional_fields(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    answers = dubio.load(path).predict_frame(dubio.read_table(path.parent / "rows.csv"))
    for name, values in expected.items():
        exact = isinstance(values[0], str)
        assert answers[name].tolist() == (values if exact else pytest.approx(values, 1e-5, 1e-9))


@pytest.fixture(scope="module")
def saved_again(tmp_path_factory):
    """Each old file, and the same model in today's format."""
    folder = tmp_path_factory.mktemp("again")
    paths = {old: folder / old.relative_to(SAVED) for old in FILES}
    for old, new in paths.items():
        new.parent.mkdir(parents=True, exist_ok=True)
        saved_models.load(old).save(new)
    return paths


def test_a_migrated_model_can_be_saved_again(saved_again):
    for old, new in saved_again.items():
        with safe_open(new, "pt") as file:
            assert file.metadata()["dubio"] == str(storage.FORMAT_VERSION)
        saved_models.check(saved_models.load(new), old)


def test_the_schema_changes_only_with_the_version(saved_again):
    recorded = SAVED / str(storage.FORMAT_VERSION) / "schema.json"
    assert saved_models.schema(saved_again.values()) == json.loads(recorded.read_text()), (
        "what a file holds has changed: see 'Changing the file format' in docs/architecture.md"
    )


def test_each_format_has_saved_models():
    assert {int(path.parts[-3]) for path in FILES} == set(range(1, storage.FORMAT_VERSION + 1))


def is_tunable(statement):
    """An assignment of numbers at the top of a module or a class, or a field's default."""
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return False
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    values = getattr(statement.value, "elts", [statement.value])
    numbers = all(type(getattr(value, "value", None)) in (int, float) for value in values)
    return numbers and ast.unparse(target) not in FIXED | saved_models.ACCURACY


def retuned(source):
    tree = ast.parse(source)
    scopes = [tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))]
    for statement in filter(is_tunable, (line for scope in scopes for line in scope.body)):
        for number in getattr(statement.value, "elts", [statement.value]):
            number.value *= 2
    return ast.unparse(tree)


def test_retuning_every_constant_moves_no_saved_model(tmp_path):
    copy = shutil.copytree(Path(dubio.__file__).parent, tmp_path / "dubio")
    for module in copy.rglob("*.py"):
        module.write_text(retuned(module.read_text("utf-8")), "utf-8")
    code = (
        f"import dubio, saved_models as s; assert dubio.__file__.startswith({str(tmp_path)!r})\n"
        "for path in s.FOLDER.glob('*/*/*.dubio'): s.check(s.load(path), path)"
    )
    search_path = os.pathsep.join(map(str, [tmp_path, SAVED.parent]))
    environment = os.environ | {"PYTHONPATH": search_path}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
