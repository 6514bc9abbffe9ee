"""Time an RL actor over Gymnasium environments with three batching libraries. It needs the peers.

Each step stacks the observations, runs a small policy, unstacks its output and steps the
environments. Every 32 steps the transitions become one batch.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import optree
from gymnasium.vector.utils import concatenate, create_empty_array

import tensorconv as tc

ENVIRONMENT_COUNT, UNROLL_LENGTH = 16, 32
WEIGHTS = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)


class Implementation(NamedTuple):
    """The batching functions that the actor calls."""

    stack_observations: Callable[[Any], Any]
    unstack_outputs: Callable[[Any], Any]
    stack_transitions: Callable[[Any], Any]


class Measurement(NamedTuple):
    """The durations of one run, and its last batch."""

    total_seconds: float
    batching_seconds: float
    batch: Any


def make_environment() -> gym.Env:
    return gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1"), flatten=False)


OBSERVATION_SPACE = make_environment().observation_space


def run_policy(observations: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    logits = observations["obs"] @ WEIGHTS
    return {"action": logits.argmax(axis=1), "logits": logits}


def stack_with_optree(rows: list[Any]) -> Any:
    return optree.tree_map(lambda *column: np.array(column), *rows)


def unstack_with_optree(batch: Any) -> list[Any]:
    columns, treedef = optree.tree_flatten(batch)
    return [treedef.unflatten(row) for row in zip(*columns, strict=True)]


def stack_with_gymnasium(rows: list[Any]) -> Any:
    return concatenate(OBSERVATION_SPACE, rows, create_empty_array(OBSERVATION_SPACE, len(rows)))


IMPLEMENTATIONS = {
    "tensorconv": Implementation(tc.stack, tc.unstack, tc.stack),
    "optree": Implementation(stack_with_optree, unstack_with_optree, stack_with_optree),
    "Gymnasium + optree": Implementation(
        stack_with_gymnasium, unstack_with_optree, stack_with_optree
    ),
}


def measure_actor(implementation: Implementation, unroll_count: int) -> Measurement:
    environments = [make_environment() for _ in range(ENVIRONMENT_COUNT)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(environments)]
    batching_seconds = 0.0

    def call_timed(function: Callable[[Any], Any], argument: Any) -> Any:
        nonlocal batching_seconds
        call_start = time.perf_counter()
        result = function(argument)
        batching_seconds += time.perf_counter() - call_start
        return result

    start = time.perf_counter()
    for _ in range(unroll_count):
        transitions = []
        for _ in range(UNROLL_LENGTH):
            outputs = run_policy(call_timed(implementation.stack_observations, observations))
            for index, output in enumerate(call_timed(implementation.unstack_outputs, outputs)):
                env = environments[index]
                observation, reward, terminated, truncated, _ = env.step(output["action"])
                step = {"obs": observations[index], "policy": output, "reward": reward}
                transitions.append(step | {"done": terminated})
                observations[index] = env.reset()[0] if terminated or truncated else observation
        batch = call_timed(implementation.stack_transitions, transitions)
    return Measurement(time.perf_counter() - start, batching_seconds, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run one short round")
    round_count, unroll_count = (1, 1) if parser.parse_args().quick else (7, 10)
    rounds = [
        {name: measure_actor(each, unroll_count) for name, each in IMPLEMENTATIONS.items()}
        for _ in range(round_count)
    ]
    expected = rounds[0]["tensorconv"].batch
    scale = 1e6 / (unroll_count * UNROLL_LENGTH)
    print(f"| Library | One step of {ENVIRONMENT_COUNT} environments | Of which batching |")
    print("| --- | ---: | ---: |")
    for name in IMPLEMENTATIONS:
        best = min((each[name] for each in rounds), key=lambda run: run.total_seconds)
        tc.nest.map_structure(np.testing.assert_array_equal, best.batch, expected)
        total, batching = best.total_seconds * scale, best.batching_seconds * scale
        print(f"| {name} | {total:.0f} us | {batching:.0f} us |")


if __name__ == "__main__":
    main()
