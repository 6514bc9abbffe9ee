"""Loading the pure core beside the compiled one, in one process."""

import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from unittest import mock

import tensorconv

_ALIAS = "pure_tensorconv"
_PACKAGE_NAME = re.compile(r'(?<=from )tensorconv\b|(?<=import )tensorconv\b|(?<=")tensorconv[."]')


class _AliasImporter(importlib.machinery.SourceFileLoader):
    """Imports a second copy of the package as `_ALIAS`, so that lazy imports stay in that copy."""

    def get_code(self, fullname: str) -> CodeType:
        source = _PACKAGE_NAME.sub(r"pure_\g<0>", Path(self.path).read_text("utf-8"))
        return compile(source, self.path, "exec")

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, *submodules = name.split(".")
        if package != _ALIAS:
            return None
        stem = Path(tensorconv.__file__).parent.joinpath(*submodules)
        file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if not file.exists():
            return None
        loader: Any = cls(name, str(file))
        return importlib.util.spec_from_file_location(name, file, loader=loader)


@functools.cache
def load_cores() -> dict[str, ModuleType]:
    """Return the package by core name: the one in use and, if that is compiled, a pure copy."""
    cores: dict[str, ModuleType] = {tensorconv.CORE: tensorconv}
    if tensorconv.CORE == "compiled":
        sys.meta_path.insert(0, _AliasImporter)
        with mock.patch.dict(os.environ, TENSORCONV_CORE="pure"):
            cores["pure"] = importlib.import_module(_ALIAS)
    return cores
