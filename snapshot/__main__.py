"""`python -m snapshot`, which imports what the `snapshot` command would."""

import os
import sys

# Python has put the working directory first, where a FastDeploy checkout's source folder would hide its wheel.
if not getattr(sys.flags, "safe_path", False) and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from snapshot.cli import main

main()
