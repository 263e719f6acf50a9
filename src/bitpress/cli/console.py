"""What commands show: progress, sizes and failures."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 5


def printable(text: str) -> str:
    """Names come from files, so what a terminal would act on or cannot show is escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the command with a line on stderr. Signals to stop unwind too, so partial output is removed."""
    stops = [stop for stop in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(stop) == signal.SIG_DFL]
    for stop in stops:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error)
        if isinstance(error, OSError) and error.strerror:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise SystemExit(f"error: {printable(cause)}") from None
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)


@contextmanager
def progress(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with bytes done. Shows a bar on a terminal, and rare lines in a log."""
    if sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (
            verb,
            bars.BarColumn(),
            bars.DownloadColumn(),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
        )
        with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(verb, total=total)
            yield lambda size: bar.advance(task, size)
        return
    done, shown = 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, shown
        done += size
        if time.monotonic() - shown > _QUIET_SECONDS:
            print(f"{verb}: {size_text(done)} of {size_text(total)}", file=sys.stderr, flush=True)
            shown = time.monotonic()

    yield advance
