"""Run the benchmarks, and write their tables into docs/benchmarks.md.

    python benchmarks/run.py --data DIR                   # every part
    python benchmarks/run.py --data DIR serving split.classes

The page marks the place of each part.
"""

import argparse
import hashlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
PLACE = re.compile(r"^<!-- (\w+\.\w+)(?:, source (\w+))? -->\n.*?^<!-- end -->$", re.M | re.S)


def source_digest():
    """It tells which figures come from today's code."""
    files = sorted((HERE.parent / "src").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def tables_of(name, options):
    """Each part has a process of its own, so that no other affects its time or memory."""
    script, part = name.split(".")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "tables.md")
        arguments = [HERE / f"{script}.py", part, "--output", output, *options]
        subprocess.run([sys.executable, *arguments], check=True)
        return output.read_text("utf-8")


def write(name, digest, tables):
    def replaced(place):
        if place[1] != name:
            return place[0]
        return f"<!-- {name}, source {digest} -->\n\n{tables}<!-- end -->"

    PAGE.write_text(PLACE.sub(replaced, PAGE.read_text("utf-8")), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="SCRIPT[.PART]")
    parser.add_argument("--resume", action="store_true", help="skip parts that are up to date")
    for option in ("--data", "--baseline", "--tfp"):
        parser.add_argument(option, required=option == "--data")
    options = parser.parse_args()
    passed = [f"--{k}={v}" for k in ("data", "baseline", "tfp") if (v := getattr(options, k))]
    digest, failed = source_digest(), []
    places = dict(PLACE.findall(PAGE.read_text("utf-8")))
    known = {*places, *(name.split(".")[0] for name in places)}
    if unknown := set(options.names) - known:
        parser.error(f"the page has no place for {', '.join(unknown)}")
    for name, measured_on in places.items():
        is_wanted = not options.names or {name, name.split(".")[0]} & set(options.names)
        if not is_wanted or (options.resume and measured_on == digest):
            continue
        try:
            write(name, digest, tables_of(name, passed))
        except subprocess.CalledProcessError:
            failed.append(name)
    if failed:
        sys.exit(f"These parts failed, and keep their old figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
