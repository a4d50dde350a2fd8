"""Run a page's Python blocks in order.

As a script, it also renews the output and the figure that follow each block:

    python docs/pages.py docs/layers.md      # pages that need outside data read it from ./data
"""

import io
import re
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
from matplotlib import pyplot

OUTSIDE_DATA = "This page needs outside data"
_BLOCK = re.compile(
    r"(?<!not run -->\n)^```python\n(?P<code>.*?)^```\n"
    r"(?P<output>\n```text\n.*?^```\n)?(?P<figure>\n!\[[^\n]*\]\((?P<image>.*?)\))?",
    re.M | re.S,
)


def run(page, renew=False):
    """The variables that the page's code leaves behind."""
    matplotlib.use("agg")
    scope = {"__name__": "page"}

    def ran(block):
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(block["code"], page.name, "exec"), scope)
        if renew and block["image"] and pyplot.get_fignums():
            if len(pyplot.gcf().axes) == 1:
                pyplot.gcf().set_size_inches(7.5, 3.4)
            pyplot.savefig(page.parent / block["image"], dpi=100)
        pyplot.close("all")
        lines = "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())
        output = f"\n```text\n{lines}```\n" if block["output"] else ""
        return f"```python\n{block['code']}```\n{output}{block['figure'] or ''}"

    text = _BLOCK.sub(ran, page.read_text("utf-8"))
    if renew:
        page.write_text(text, "utf-8")
    return scope


if __name__ == "__main__":
    data = Path("data").resolve()
    for page in [Path(name).resolve() for name in sys.argv[1:]]:
        with TemporaryDirectory() as folder, chdir(folder):  # Pages save models as they go.
            Path("data").symlink_to(data)
            run(page, renew=True)
