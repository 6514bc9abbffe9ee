"""Programs in ordinary NumPy style, none adapted to the tracer. They are tests and benchmarks."""

from tensorconv.bench.corpus import linear_algebra, machine_learning, signals, simulation
from tensorconv.bench.corpus.program import Program

PROGRAMS: dict[str, Program] = {
    program.function.__name__: program
    for module in (linear_algebra, simulation, signals, machine_learning)
    for program in module.PROGRAMS
}
