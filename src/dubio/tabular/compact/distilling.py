"""From a fitted model and some rows to a compact model, and how closely it follows."""

from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubio._base.checks import as_matrix
from dubio._base.chunks import chunk_slices
from dubio.files.table import Table
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.tabular.compact import questions
from dubio.tabular.compact.student import FittedStudent, Student
from dubio.tabular.compact.teaching import Lessons, Size, taught
from dubio.tabular.fitting.fitted import Fitted, Targets
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.fitting.labels import FittedLabels
from dubio.tabular.problem import MemberScore

# From the real row that each of the user's columns comes from, to the answers of their own model.
Ask = Callable[[Tensor], Tensor | None]

MIN_ROWS = 20
# Of training's rows, the share that the given rows may lack. Few rows lack more by chance.
_LACKING_SHARE, _LACKING_ROWS = 0.05, 16
_CHECKED_SHARE, _MAX_CHECKED = 0.12, 1000
# For a teacher of 1,000 rows. Both grow more slowly than the rows, as the time of a fit does.
_QUESTIONS, _QUESTION_GROWTH, _MAX_QUESTIONS = 12_000, 0.45, 120_000
_STEPS, _STEP_GROWTH, _MAX_STEPS = 550, 0.4, 5000
_MIN_MEDIUM_STEPS = 800
_CHUNK_ROWS = 4096
_SMALL = Size(width=32, frequencies=2, max_cosines=24, max_frequency=1.0)
_MEDIUM = Size(width=96, frequencies=12, max_cosines=128, max_frequency=6.0)
_LARGE = Size(160, 16, 192, 6.0, batch_rows=512, learning_rate=0.008)
# Shares of the score. Past the first and the last, the next larger network is taught.
_SLIGHT_HARM, _NOTABLE_HARM, _SERIOUS_HARM = 0.01, 0.03, 0.04
_CHECKED_PROBITS = torch.special.ndtri((torch.arange(20).double() + 0.5) / 20)


def compacted(
    fitted: Fitted[Targets], table: Table, read: Callable[[Table], Inputs]
) -> Fitted[Targets]:
    """`table` has training's names for its columns, and `read` gives a table's inputs."""
    _check(fitted, len(table.frame))
    if isinstance(fitted, FittedLabels):
        labels = [compacted(own, table, read) for own in fitted.labels]
        return replace(fitted, labels=labels, core=labels[0].core, holds_rows=False)
    inputs = read(table)
    _check_spread(fitted, inputs.cells)
    names = [column.name for column in fitted.encoder.columns]

    def ask(origins: Tensor) -> Tensor | None:
        if fitted.given is None:
            return None
        pairs = zip(names, origins.T.numpy(), strict=False)
        columns = {
            n: table.frame[n].iloc[own].reset_index(drop=True)
            for n, own in pairs
            if n in table.frame
        }
        return read(
            Table(pd.DataFrame(columns), table.named, table.separator, table.decimal)
        ).answers

    student = _student_of(fitted, inputs.cells, ask)
    if fitted.forecast is None or fitted.timeline is None or inputs.stamps is None:
        return student
    cells = fitted.forecast.inputs.of(inputs.cells, fitted.timeline.times(inputs.stamps))
    forecast = replace(fitted.forecast, model=_student_of(fitted.forecast.model, cells, ask))
    return replace(student, forecast=forecast)


def _check(fitted: Fitted[Targets], n_rows: int) -> None:
    if isinstance(fitted, FittedStudent):
        raise ValueError("this model is compact already")
    if fitted.ignorance is None:
        raise ValueError("a model from dubio 0.1.0 cannot be compacted; fit it again")
    if fitted.vocabularies or fitted.sparse_columns is not None:
        raise ValueError("a model that reads all the words of a text cannot be compacted")
    if n_rows < MIN_ROWS:
        raise ValueError(f"compact needs {MIN_ROWS} rows, such as those of training; got {n_rows}")


def _check_spread(fitted: Fitted[Targets], cells: Tensor) -> None:
    """The student would be sure and wrong about kinds of row that it was never taught."""
    advice = "pass the training rows, or a random sample of them"
    for column in fitted.encoder.beside_training(cells, fitted.profiles):
        if (share := column.lacking_share()) > _LACKING_SHARE + _LACKING_ROWS / len(cells):
            raise ValueError(
                f"these rows hardly have the values of {column.name!r} that {share:.0%} of the "
                f"training rows had, so a compact model could not learn them; {advice}"
            )
    # The user's own model can only be asked about values that these rows hold.
    if fitted.given is not None and (absent := questions.absent_levels(fitted.encoder, cells)):
        lead, codes = absent[0]
        value = lead.column.label(float(codes[0]))
        raise ValueError(f"none of these rows has {value!r} in {lead.column.name!r}; {advice}")


def _lessons(
    teacher: Fitted[Targets], cells: Tensor, rows: Tensor, ask: Ask, count: int, boldness: float
) -> Lessons:
    origins = questions.sources(len(rows), len(teacher.encoder.columns), count, boldness)
    varied = questions.varied(
        teacher.encoder, cells[rows], origins, boldness, with_absent_levels=teacher.given is None
    )
    asked = Inputs(varied, None, ask(rows[origins]))
    chunks = chunk_slices(varied, _CHUNK_ROWS)
    return Lessons.joined([Lessons.of(teacher, asked[own]) for own in chunks])


def _student_of(teacher: Fitted[Targets], cells: Tensor, ask: Ask) -> FittedStudent[Targets]:
    n_checked = min(int(_CHECKED_SHARE * len(cells)), _MAX_CHECKED)
    checked, rows = torch.randperm(len(cells)).tensor_split([n_checked])
    thousands, n_columns = teacher.rows["used"] / 1000, len(teacher.encoder.columns)
    count = min(int(_QUESTIONS * thousands**_QUESTION_GROWTH), _MAX_QUESTIONS)
    n_steps = min(int(_STEPS * thousands**_STEP_GROWTH), _MAX_STEPS)
    classifies = teacher.targets.head.classifies
    unseen = Inputs(cells[checked], None, ask(checked[:, None].expand(-1, n_columns)))
    wanted = teacher.unmoved(unseen)

    def attempt(size: Size, lessons: Lessons, n_steps: int) -> FittedStudent[Targets]:
        core = taught(lessons, teacher.layout, size, n_steps, classifies=classifies)
        return _checked(teacher, core, unseen, wanted)

    lessons = _lessons(teacher, cells, rows, ask, count, boldness=1)
    students = [attempt(_SMALL, lessons, n_steps)]
    if _harm(students[0]) > _SLIGHT_HARM:
        students.append(attempt(_MEDIUM, lessons, max(2 * n_steps, _MIN_MEDIUM_STEPS)))
    if min(map(_harm, students)) > _SERIOUS_HARM:
        # A precise teacher has fine detail among the real rows, so most new lessons stay there.
        near = _lessons(teacher, cells, rows, ask, 3 * count, boldness=0.25)
        students.append(attempt(_LARGE, Lessons.joined([lessons, near]), 4 * n_steps))
    student = min(students, key=_harm)
    name, harm = next(iter(student.fidelity.items()))
    score = teacher.held_out["log loss" if classifies else "CRPS"][0] * (1 + harm)
    notes = [f"the compact model has about {harm:.0%} {name}; more rows may help"]
    return replace(
        student,
        members=[MemberScore("compact network", 1.0, score)],
        notes=teacher.notes + (notes if harm > _NOTABLE_HARM else []),
    )


def _checked(
    teacher: Fitted[Targets], core: Student, unseen: Inputs, wanted: Predictive
) -> FittedStudent[Targets]:
    kept = {field.name: getattr(teacher, field.name) for field in fields(Fitted)}
    student: FittedStudent[Targets] = FittedStudent(**kept, fidelity={})
    student = replace(student, core=core, given=None, holds_rows=False)
    if isinstance(wanted, RegressionPredictive):
        student = replace(student, core=_allowing_for_errors(core, wanted, student.unmoved(unseen)))
    return replace(student, fidelity=_fidelity(wanted, student.unmoved(unseen)))


def _harm(student: FittedStudent[Targets]) -> float:
    return next(iter(student.fidelity.values()))


def _allowing_for_errors(core: Student, wanted: RegressionPredictive, found: Predictive) -> Student:
    """Otherwise the teacher's calibration would not hold for the student."""
    assert isinstance(found, RegressionPredictive)
    means = [own.mixture.average(own.mixture.moments()[0]) for own in (wanted, found)]
    squares = (means[0] - means[1]).square() / found.mixture.variance()
    return replace(core, own_error=float(squares.clamp(max=25).mean()))


def _fidelity(wanted: Predictive, found: Predictive) -> dict[str, float]:
    """The first entry is the share by which the score would rise, if the teacher were right."""
    epistemic = float((found.epistemic / wanted.epistemic.clamp(min=1e-300)).median())
    if isinstance(wanted, ClassPredictive) and isinstance(found, ClassPredictive):
        probs = wanted.probs
        own, theirs = (-(probs * p.clamp(min=1e-12).log()).sum() for p in (found.probs, probs))
        return {
            "more log loss": float(own / theirs.clamp(min=1e-12) - 1),
            "same label": float((found.likeliest == wanted.likeliest).double().mean()),
            "gap in probability": float((found.probs - probs).abs().amax(1).mean()),
            "epistemic ratio": epistemic,
        }
    assert isinstance(wanted, RegressionPredictive)
    assert isinstance(found, RegressionPredictive)
    draws = [own.target_map(own.latent_quantiles(_CHECKED_PROBITS)) for own in (wanted, found)]

    def distance(first: int, second: int) -> Tensor:
        return as_matrix((draws[first][:, None] - draws[second]).abs().mean((0, 1))).mean(0)

    scores = (2 * distance(0, 1) - distance(1, 1)) / distance(0, 0).clamp(min=1e-300)
    gaps = (found.mean - wanted.mean) / wanted.std.clamp(min=1e-300)
    return {
        "more CRPS": max(float(scores.mean()) - 1, 0.0),
        "gap in standard deviations": float(np.sqrt(gaps.square().mean().item())),
        "spread ratio": float((found.std / wanted.std.clamp(min=1e-300)).median()),
        "epistemic ratio": epistemic,
    }
