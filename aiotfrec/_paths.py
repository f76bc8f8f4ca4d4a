"""The types of the arguments that name files."""

import os
from collections.abc import Iterable
from typing import Any, TypeAlias

PathLike: TypeAlias = str | bytes | os.PathLike[Any]
Files: TypeAlias = PathLike | Iterable[PathLike]
