"""The checks. `.ci/run` and the GitHub workflow both run these sessions."""

import functools
import os
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "uv|venv"

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
DEFAULT_PYTHON = (ROOT / ".python-version").read_text().strip()
OLDEST_PYTHON = PROJECT["project"]["requires-python"].removeprefix(">=")
PYTHONS = [OLDEST_PYTHON, f"{OLDEST_PYTHON}t", DEFAULT_PYTHON, f"{DEFAULT_PYTHON}t"]
CORES = ["compiled", "pure"]
SOURCES = ["wheel", "sdist", "git"]
NO_COMPILER = {"CC": "/bin/false"}


def get_group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


@functools.cache
def get_build_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def build_distribution(session: nox.Session, kind: str, variant: str = "", **env: str) -> str:
    """Build the sdist, or a wheel from it, once per run, so that no stale build output is used."""
    output_directory = Path(get_build_directory().name, kind, variant)
    if not output_directory.exists():
        session.install("build", "pip")
        if kind == "sdist":
            command = "build", "--sdist", "-o", output_directory, ROOT
        else:
            sdist = build_distribution(session, "sdist")
            command = "pip", "wheel", "--no-deps", "--no-cache-dir", "-w", output_directory, sdist
        session.run("python", "-m", *command, env=env, silent=True)
    return str(next(output_directory.iterdir()))


def build_wheel(session: nox.Session, core: str = "compiled") -> str:
    variant = f"{session.python}-compiled" if core == "compiled" else "pure"
    return build_distribution(session, "wheel", variant, TENSORCONV_CORE=core)


def run_pytest(session: nox.Session, core: str, *arguments: str, **env: str) -> None:
    command = "pytest", "-q", "-n", "auto", "--core", core, *arguments, *session.posargs
    session.run(*command, env={"TENSORCONV_CORE": core, **env})


@nox.session(python=PYTHONS)
@nox.parametrize("core", CORES, ids=CORES)
def tests(session: nox.Session, core: str) -> None:
    """Run the suite on a wheel that was built with compilation, or without."""
    session.install(build_wheel(session, core), *get_group("test"))
    run_pytest(session, core)


@nox.session(python=PYTHONS[:2])
def oldest_numpy(session: nox.Session) -> None:
    """Run the suite with the oldest Python and the oldest NumPy that the package declares."""
    (numpy,) = PROJECT["project"]["dependencies"]
    session.install(build_wheel(session), numpy.replace(">=", "=="), *get_group("test"))
    run_pytest(session, "compiled")


@nox.session(python=DEFAULT_PYTHON)
def peers(session: nox.Session) -> None:
    """Test with the real libraries on both cores, and run each benchmark once."""
    session.install(build_wheel(session), *get_group("peers"))
    # The Hugging Face client passes this timeout to epoll, which overflows above 2**31 ms.
    timeout = int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "10"))
    session.env["HF_HUB_ETAG_TIMEOUT"] = str(min(timeout, 2**31 // 1000))
    for core in CORES:
        run_pytest(session, core, "--peers", "tests/peers", "tests/test_docs.py")
    session.run("python", "-P", "-m", "tensorconv.bench", "--rounds", "0", silent=True)
    for script in "actor_loop", "loader_loop":
        session.run("python", f"benchmarks/{script}.py", "--quick", silent=True)


@nox.session(python=OLDEST_PYTHON)
def older_peers(session: nox.Session) -> None:
    """Test with the libraries that have no build for the default Python, on both cores."""
    session.install(build_wheel(session), *get_group("older-peers"))
    for core in CORES:
        run_pytest(session, core, "--peers", "tests/older_peers")


@nox.session(python=DEFAULT_PYTHON, venv_backend="venv")
@nox.parametrize("source", SOURCES, ids=SOURCES)
def install(session: nox.Session, source: str) -> None:
    """Install from one kind of source, with a compiler and without, and compare the results."""
    if source == "wheel":
        pure_wheel = build_distribution(session, "wheel", "no-compiler", **NO_COMPILER)
        requirements = [build_wheel(session), pure_wheel]
    elif source == "sdist":
        requirements = [build_distribution(session, "sdist")] * 2
    else:
        requirements = [f"git+{ROOT.as_uri()}"] * 2
    session.install("numpy")
    session.chdir(session.create_tmp())
    results = set()
    for requirement, env, core in zip(requirements, [{}, NO_COMPILER], CORES, strict=True):
        session.install("--force-reinstall", "--no-deps", "--no-cache-dir", requirement, env=env)
        output = session.run("python", ROOT / "benchmarks" / "demo.py", silent=True)
        if f"{core} core" not in output or (core == "pure") != ("compiling failed" in output):
            session.error(f"{requirement} should give the {core} core:\n{output}")
        results.add(output.split("\n\n", 1)[1].partition("Time for")[0])
    if len(results) != 1:
        session.error(f"the results differ: {results}")


@nox.session(python=DEFAULT_PYTHON)
def sanitizers(session: nox.Session) -> None:
    """Run the suite under AddressSanitizer and UndefinedBehaviorSanitizer. It needs GCC."""
    flags = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    options = {"CFLAGS": f"-O1 {flags}", "LDFLAGS": flags, "TENSORCONV_CORE": "compiled"}
    wheel = build_distribution(session, "wheel", "sanitized", **options)
    session.install(wheel, *get_group("test"))
    libraries = [
        session.run("gcc", f"-print-file-name={name}", external=True, silent=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_pytest(
        session,
        "compiled",
        "--capture=sys",
        LD_PRELOAD=" ".join(libraries),
        # CPython frees nothing at exit, and its own allocator would hide a use after free.
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
        PYTHONMALLOC="malloc",
    )


@nox.session(python=DEFAULT_PYTHON)
def lint(session: nox.Session) -> None:
    """Run the linters, the type checkers and the check of the import order."""
    session.install(*get_group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("cython-lint", *ROOT.glob("tensorconv/**/*.pyx"), *ROOT.glob("tensorconv/**/*.pxd"))
    session.run("mypy")
    session.run("mypy", "tests/user_code.py")
    session.run("pyright", "tests/user_code.py")
    session.run("lint-imports", silent=True)


@nox.session(python=DEFAULT_PYTHON)
def docs(session: nox.Session) -> None:
    """Build the manual into site/."""
    session.install(build_wheel(session, "pure"), *get_group("docs"))
    session.run("mkdocs", "build", "--strict", "--quiet")
