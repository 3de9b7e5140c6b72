"""The command line: a thin face. The command NAME is `command` in `cuecard/cli/NAME.py`."""

import sys

INTERRUPTED = 130  # what shells report for Ctrl-C


def main(prog_name: str | None = None) -> None:
    """The process. It imports nothing first, so that even an early Ctrl-C shows no traceback."""
    try:
        import gc
        import signal

        # The default of 700 spends a tenth of a large command's time on objects that all live on.
        gc.set_threshold(20_000)
        from cuecard.cli.commands import cuecard

        try:
            cuecard(prog_name=prog_name)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # what is left is only tidying up
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
