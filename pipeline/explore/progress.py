"""A progress bar, for a notebook or a terminal. Short work, and a log file, show none."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from pipeline.explore.markup import FAINT, div, picture, tint

DELAY = 1.0  # Seconds before it appears.
_INTERVAL = 0.2
_WIDTH = 30  # Characters.


@contextmanager
def progress(unit: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of units done. The bar goes when the work ends."""
    draw = _in_notebook() or _in_terminal
    done, due, shown = 0, monotonic() + DELAY, False

    def advance(units: int) -> None:
        nonlocal done, due, shown
        done += units
        if monotonic() >= due:
            due, shown = monotonic() + _INTERVAL, True
            count = f"{done:,} of {total:,}" if total else f"{done:,}"
            draw(f"{count} {unit}", done / total if total else None)

    try:
        yield advance
    finally:
        if shown:
            draw("", None)


def _in_terminal(label: str, share: float | None) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        bar = "" if share is None else f"[{'#' * int(share * _WIDTH):-<{_WIDTH}}] "
        print(f"\r\x1b[K{bar}{label}", end="", file=sys.stderr, flush=True)


def _in_notebook() -> Callable[[str, float | None], None] | None:
    ipython: Any = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    handle = None

    def draw(label: str, share: float | None) -> None:
        nonlocal handle
        ink = f"height:6px;width:{share or 0:.0%};background-color:{tint('blue', 0.85)}"
        bar = div(f"width:280px;background-color:{tint('grey', 0.2)}", div(ink))
        html = picture(*([] if share is None else [bar]), div(FAINT, label))
        shown = {"text/plain": label, "text/html": str(html)}
        if handle is None:
            handle = ipython.display.display(shown, raw=True, display_id=True)
        else:
            handle.update(shown, raw=True)

    return draw
