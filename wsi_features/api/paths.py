"""How a Python program may give a path."""

import os

StrPath = str | os.PathLike[str]
