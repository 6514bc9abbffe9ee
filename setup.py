"""Builds the compiled core, or installs without it and records why."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

PACKAGE = Path("tensorconv")
REQUESTED_CORE = os.environ.get("TENSORCONV_CORE") or "auto"
if REQUESTED_CORE not in ("auto", "compiled", "pure"):
    sys.exit(f"TENSORCONV_CORE must be auto, compiled or pure, not {REQUESTED_CORE!r}")

# CFLAGS replaces Python's own flags, so the optimization level is set here unless it has one.
OPTIMIZATION = [] if " -O" in f" {os.environ.get('CFLAGS')}" else ["-O3"]
FLAGS = [] if sys.platform == "win32" else [*OPTIMIZATION, "-DNDEBUG", "-g0", "-fno-trapping-math"]
FLAGS += ["-fno-plt"] if sys.platform == "linux" else []
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,
    "binding": False,  # The interpreter calls a builtin function faster.
    "embedsignature": True,
    "embedsignature.format": "clinic",
    "cdivision": True,
    "auto_pickle": False,
    "freethreading_compatible": True,
}


def discard_extensions(package: Path, reason: str | None) -> None:
    """Remove what an earlier build left in a package, and record why this one has no extensions."""
    report = package / "not_compiled.txt"
    for path in [*package.rglob("*.so"), *package.rglob("*.pyd"), report]:
        path.unlink(missing_ok=True)
    if reason is not None:
        package.mkdir(parents=True, exist_ok=True)
        report.write_text(reason, "utf-8")


class BuildPython(build_py):
    def run(self) -> None:
        super().run()
        reason = "it was installed with TENSORCONV_CORE=pure" if REQUESTED_CORE == "pure" else None
        discard_extensions(Path(self.build_lib) / PACKAGE, reason)


class BuildExtensions(build_ext):
    """Builds all the extensions or none."""

    def run(self) -> None:
        package = PACKAGE if self.inplace else Path(self.build_lib) / PACKAGE
        try:
            super().run()
        except Exception as error:
            if REQUESTED_CORE == "compiled":
                raise
            self.extensions = []
            discard_extensions(package, f"compiling failed when it was installed: {error}")
        else:
            (package / "not_compiled.txt").unlink(missing_ok=True)

    def build_extensions(self) -> None:
        # One small extension goes first, so that a missing compiler fails before Cython's long run.
        first, *others = self.extensions
        self.cythonize_extensions([first])
        self.build_extension(first)
        self.cythonize_extensions(others)
        self.parallel = self.parallel or os.cpu_count()
        super().build_extensions()

    def cythonize_extensions(self, extensions: list[Extension]) -> None:
        import numpy
        from Cython.Build import cythonize

        # C that was generated from one NumPy's declarations may not compile with another's headers.
        directory = f"build/numpy-{numpy.__version__}"
        translated = cythonize(extensions, build_dir=directory, compiler_directives=DIRECTIVES)
        for extension, result in zip(extensions, translated, strict=True):
            extension.sources = result.sources
            extension.include_dirs += [str(PACKAGE), numpy.get_include()]


EXTENSIONS = [
    Extension(
        ".".join(path.with_suffix("").parts),
        [path.as_posix()],
        depends=[header.as_posix() for header in PACKAGE.rglob("*.h")],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
        ],
        extra_compile_args=FLAGS,
    )
    for path in sorted(PACKAGE.rglob("*.pyx"))
]

setup(
    ext_modules=[] if REQUESTED_CORE == "pure" else EXTENSIONS,
    cmdclass={"build_py": BuildPython, "build_ext": BuildExtensions},
)
