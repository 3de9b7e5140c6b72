"""`python -m cuecard`."""

import os
import sys

# Python has put the working folder first, where a project's own `json.py` would be run.
if sys.path and sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from cuecard.cli import main

main(prog_name="cuecard")
