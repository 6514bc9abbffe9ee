"""Runs tests in a child process with time and memory limits, so that a crash is a failure.

One process runs many tests, because starting it takes longer than most of them do.
"""

import atexit
import ctypes
import faulthandler
import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from concurrent.futures import Future
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 120
MEMORY_LIMIT_BYTES = 4 << 30
IS_SANITIZED = os.name == "posix" and hasattr(ctypes.CDLL(None), "__asan_init")
# AddressSanitizer maps terabytes for itself, and only Linux enforces the limit.
HAS_MEMORY_LIMIT = sys.platform == "linux" and not IS_SANITIZED

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


class ChildProcess:
    def __init__(self):
        tests = str(Path(__file__).parent.parent)
        source = f"import sys; sys.path.append({tests!r}); import safety.child as child\n"
        source += "child.handle_requests()"
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-X", "faulthandler", "-c", source],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"},
        )
        atexit.register(self.close)

    def run(self, *request):
        """Return the failure's description, or `None`."""
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if response := self.process.stdout.readline():
            return json.loads(response)
        status = self.process.wait()
        self.log.seek(0)
        return f"the child ended with status {status}\n{self.log.read(6000)}"

    def close(self):
        atexit.unregister(self.close)
        with self.process, self.log:
            self.process.kill()


get_child_process = functools.cache(ChildProcess)


def in_child(test):
    """Make a test run in the child. Its arguments must be serializable as JSON."""
    module = f"safety.{Path(test.__code__.co_filename).stem}"

    @functools.wraps(test)
    def send_request(**arguments):
        if failure := get_child_process().run(module, test.__name__, arguments):
            get_child_process().close()
            get_child_process.cache_clear()
            pytest.fail(failure, pytrace=False)

    return send_request


def handle_requests():
    if HAS_MEMORY_LIMIT:
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    responses, sys.stdout = sys.stdout, sys.stderr
    warnings.simplefilter("error")
    for request in sys.stdin:
        module, name, arguments = json.loads(request)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        failure = None
        try:
            test = getattr(importlib.import_module(module), name).__wrapped__
            gc.freeze()  # A collection then costs only what the test made.
            test(**arguments)
        except BaseException:
            failure = traceback.format_exc(-12)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(failure), file=responses, flush=True)


def run_in_threads(*functions):
    """Run each function in a thread of its own, all at once, and return their results."""
    futures, barrier = [Future() for _ in functions], threading.Barrier(len(functions))

    def run(function, future):
        barrier.wait()
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threads = [
        threading.Thread(target=run, args=pair) for pair in zip(functions, futures, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [future.result() for future in futures]


def run_on_small_stack(function):
    """Run a function in a 256 KiB thread, with the recursion limit disabled."""
    # A sanitizer's frames are several times as large.
    size = threading.stack_size((2048 if IS_SANITIZED else 256) << 10)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**6)
    try:
        return run_in_threads(function)[0]
    finally:
        sys.setrecursionlimit(limit)
        threading.stack_size(size)
