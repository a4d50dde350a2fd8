"""Options, timing and tables that the benchmarks share."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_reported = []


def run(parts):
    """Run the parts named on the command line, or all. Each is a function of the options."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(by_name))
    parser.add_argument("--data", type=Path, help="the folder that holds uci/, tables/ and images/")
    parser.add_argument("--only", nargs="+", help="just these data sets or methods")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--validation", action="store_true", help="leave the test rows unseen")
    parser.add_argument("--tfp", help="a Python that has TensorFlow Probability")
    parser.add_argument("--baseline", type=Path, help="the src folder of an earlier release")
    parser.add_argument("--output", type=Path, help="a file for the tables, in Markdown")
    options = parser.parse_args()
    for name in options.parts or by_name:
        print(f"\n## {name}", flush=True)
        by_name[name](options)
    if options.output:
        options.output.write_text("".join(_reported), "utf-8")


def chosen(names, options):
    return [name for name in names if not options.only or name in options.only]


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def fastest(function, repeats=3):
    return min(timed(function)[1] for _ in range(repeats))


def command(*arguments):
    """Seconds and peak gigabytes of one run of the command line."""
    # A child's peak starts at its parent's size, so a small process stands between.
    launch = [sys.executable, "-c", MEASURE, sys.executable, "-m", "dubio", *map(str, arguments)]
    seconds, kilobytes = subprocess.run(launch, capture_output=True, check=True).stdout.split()[-2:]
    return {"Seconds": float(seconds), "GB": int(kilobytes) / 1e6}


def geometric_mean(values):
    return float(np.exp(np.log(values).mean()))


def report(rows, heading="", *, geometric=(), mean=(), digits=3):
    """Print `{row: {column: value}}`, with a last row for each mean of the named columns."""
    frame = pd.DataFrame.from_dict(rows, orient="index")
    summaries = {
        "Geometric mean": {name: geometric_mean(frame[name].dropna()) for name in geometric},
        "Mean": {name: frame[name].mean() for name in mean},
    }
    lines = [(heading, *frame.columns), ("---", *["--:"] * frame.shape[1])]
    for label, row in (rows | {k: own for k, own in summaries.items() if own}).items():
        lines.append((label, *(_shown(row.get(name, np.nan), digits) for name in frame.columns)))
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(table, flush=True)
    _reported.append(f"{table}\n")


def _shown(value, digits):
    if isinstance(value, str):
        return value
    if np.isnan(value):
        return ""
    if isinstance(value, int | np.integer) or abs(value) >= 10 ** (digits - 1):
        return f"{value:,.0f}"
    # Ratios near one would lose what tells them apart.
    return f"{value:.3f}" if 1 <= value < 1.1 else f"{value:#.{digits}g}"


def progress(name, row):
    """Long parts show each row as it comes."""
    print(name, {key: _shown(value, 3) for key, value in row.items()}, file=sys.stderr, flush=True)


def mean_of(scores):
    return pd.DataFrame(scores).mean().to_dict()


def tensorflow_probability(options, case, x, y):
    if not options.tfp:
        sys.exit("this part needs --tfp")
    job = json.dumps({"case": case, "x": x.tolist(), "y": y.tolist()})
    script = Path(__file__).with_name("wavy_tfp.py")
    done = subprocess.run([options.tfp, script], input=job, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])
