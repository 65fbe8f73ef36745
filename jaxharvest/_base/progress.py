"""The progress bar of a long run."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

from .errors import UsageError
from .extras import require

PATIENCE = 2.0  # Seconds before a run counts as long.


def checked_progress(progress: bool | None) -> bool | None:
    if progress not in (None, True, False):
        raise UsageError(f"`progress` must be True, False or None, but got {progress!r:.60}.")
    return progress if progress is None else bool(progress)


@contextlib.contextmanager
def progress_bar(
    progress: bool | None, title: str, unit: str, total: int | None, done: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the count so far. With None, only a long run gets a bar."""
    start, bar = time.monotonic(), None

    def show(count: int) -> None:
        nonlocal bar, progress
        is_long = time.monotonic() - start > PATIENCE and count != total
        if bar is not None:
            bar.update(count - bar.n)
        elif progress or (progress is None and is_long):
            try:
                tqdm = require("tqdm", "experiments", "A progress bar").tqdm
            except ModuleNotFoundError as error:
                if progress:
                    raise
                progress = False  # A bar that nobody asked for must not end the run.
                warnings.warn(str(error), stacklevel=1)
            else:
                bar = stack.enter_context(tqdm(desc=title, unit=unit, total=total, initial=count))

    with contextlib.ExitStack() as stack:
        show(done)
        yield show
