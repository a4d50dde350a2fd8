"""Run a page's Python blocks in order. As a script, also save the figure that follows each block.

python docs/pages.py docs/layers.md      # pages that need outside data read it from ./data
"""

import re
import sys
from pathlib import Path

import matplotlib
from matplotlib import pyplot

OUTSIDE_DATA = "This page needs outside data"
_BLOCK = re.compile(
    r"(?<!not run -->\n)^```python\n(.*?)^```\n"
    r"(?:\n```text\n.*?^```\n)?(?:\n!\[.*?\]\((.*?)\))?",
    re.M | re.S,
)


def run(page, save=False):
    """The variables that the page's code leaves behind."""
    matplotlib.use("agg")
    scope = {"__name__": "page"}
    for code, image in _BLOCK.findall(page.read_text("utf-8")):
        exec(compile(code, page.name, "exec"), scope)
        if save and image and pyplot.get_fignums():
            if len(pyplot.gcf().axes) == 1:
                pyplot.gcf().set_size_inches(7.5, 3.4)
            pyplot.savefig(page.parent / image, dpi=100)
        pyplot.close("all")
    return scope


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run(Path(name), save=True)
