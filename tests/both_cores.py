"""The compiled and the pure core, side by side in one process."""

from results import capture_result

from tensorconv.bench.cores import load_cores


def assert_cores_agree(call):
    """Assert that `call(tc)` gives the same result or error for `tc` on either core."""
    compiled, pure = load_cores()["compiled"], load_cores()["pure"]
    assert (compiled.CORE, pure.CORE) == ("compiled", "pure")
    assert capture_result(call, compiled) == capture_result(call, pure)
