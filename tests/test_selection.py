import os
import shutil
import sys
from pathlib import Path

import pytest
from results import run_python

import tensorconv as tc

PRINT_CORE = """
try:
    import tensorconv as tc
    print(tc.CORE, type(tc.nest.flatten).__name__, type(tc.asarray).__name__, tc.CORE_REASON)
except ImportError as error:
    print(error)
"""


def import_with_core(core, **variables):
    return run_python(PRINT_CORE, env=os.environ | {"TENSORCONV_CORE": core} | variables)


@pytest.fixture
def package_copy(tmp_path):
    """A copy of the package without its extensions."""
    ignore = shutil.ignore_patterns("*.so", "*.pyd", "not_compiled.txt")
    return shutil.copytree(Path(tc.__file__).parent, tmp_path / "tensorconv", ignore=ignore)


def test_hot_functions_belong_to_selected_core():
    kind = "builtin_function_or_method" if tc.CORE == "compiled" else "function"
    hot = tc.nest.flatten, tc.nest.map_structure, tc.nest.is_namedtuple, tc.asarray, tc.stack
    assert {type(function).__name__ for function in hot} == {kind}


def test_import_with_pure_selects_pure_core():
    assert import_with_core("pure") == "pure function function TENSORCONV_CORE=pure"


def test_import_with_unknown_core_raises():
    assert "must be auto, compiled or pure, not 'fast'" in import_with_core("fast")


def test_import_without_extensions_falls_back_unless_compiled_is_required(package_copy):
    path = str(package_copy.parent)
    assert (
        import_with_core("auto", PYTHONPATH=path)
        == "pure function function the extensions are not built"
    )
    assert import_with_core("compiled", PYTHONPATH=path).startswith("TENSORCONV_CORE=compiled, but")


def test_import_with_broken_extension_reports_it(package_copy):
    (package_copy / f"_self_test_c.{'pyd' if os.name == 'nt' else 'so'}").write_text("broken")
    assert "built, but do not load" in import_with_core("auto", PYTHONPATH=str(package_copy.parent))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15")
def test_tensors_are_imported_at_first_use():
    printed = run_python("""
        import sys, tensorconv as tc
        tc.stack([{"x": 1}])
        print("tensorconv.tensors" in sys.modules, tc.stack([1], to="tensor"), "api" in dir(tc))
    """)
    assert printed == "False EagerTensor([1], dtype=int64) True"


def test_import_loads_no_other_library():
    printed = run_python("""
        import sys, numpy
        before = set(sys.modules)
        from tensorconv import *
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*[n for n in added - set(sys.stdlib_module_names) if "cython" not in n])
    """)
    assert set(printed.split()) - {"numpy"} == {"tensorconv"}
