"""A stand-in for FastDeploy on CPU Paddle: its signatures, its habits, and its layout for three small families.

STAND_IN_ERA picks the signatures: old (2.0, 2.1), mid (2.3) or new (2.4 and later). See faults.py for the rest.
"""

import os

from fastdeploy import faults

ERA = os.environ.get("STAND_IN_ERA", "new")

# Like FastDeploy, it makes a log folder when it is imported, and talks on standard output.
os.makedirs(os.environ.get("FD_LOG_DIR", "log"), exist_ok=True)
print("stand-in: imported")
faults.at("import")
