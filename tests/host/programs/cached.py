"""Call the kernel that test_cache.py adds to a copy of the package, on the dtypes named."""

import json
import os
import sys

import numpy as np

try:
    import fastcmv.outer as outer
except ImportError as error:
    print(json.dumps({"refused": str(error)}))
    sys.exit()

found = {"values": [outer.total(np.arange(4, dtype=dtype)) for dtype in sys.argv[1:]]}
found["loaded"] = sum(outer.total.stats.cache_hits.values())
try:
    os.mkdir(f"{outer.__file__}.{os.getpid()}")
except PermissionError:
    found["read_only"] = True
print(json.dumps(found))
