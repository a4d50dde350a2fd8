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
    options = parser.parse_args()
    for name in options.parts or by_name:
        print(f"\n## {name}", flush=True)
        by_name[name](options)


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
    return {"s": float(seconds), "GB": int(kilobytes) / 1e6}


def geometric_mean(values):
    return float(np.exp(np.log(values).mean()))


def report(rows):
    """Print `{row: {column: value}}` and return it as a frame."""
    frame = pd.DataFrame(rows).T
    print(frame.to_string(float_format="{:.4g}".format), flush=True)
    return frame


def mean_of(scores):
    return pd.DataFrame(scores).mean().to_dict()


def tensorflow_probability(options, case, x, y):
    job = json.dumps({"case": case, "x": x.tolist(), "y": y.tolist()})
    script = Path(__file__).with_name("wavy_tfp.py")
    done = subprocess.run([options.tfp, script], input=job, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])
