"""A decorated program behaves as the plain one, whatever calls and changes came before."""

import warnings

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from results import normalize_result

import tensorconv as tc

TERMS = [
    *("x", "k", "G", "cell[0]", "obj.k", "obj.w", "table['a']", "helper(x)", "obj.method(x)"),
    *("Config.rate", "x.shape[0]", "x.sum()", "x[::-1]", "first(d)", "np.asarray(v * 1)", "other"),
    *("len(log)", "isinstance(k, float)", "np.array([x[0], k])[1]", "getattr(obj, name)", "x[0]"),
]
FORMS = "({} + {})", "({} * {})", "np.maximum({}, {})", "np.where({} > 1, {}, 0)"
REPLAYABLE_STATEMENTS = [
    *("pass", "v.assign_add(1)", "y = y + inner(x)", "y = x * 1.0", "z = y", "y += 1", "y = z"),
    *("x += 1", "x[0] = other[-1]", "other[:] = x[::-1] * 2", "np.add(x, other, out=x)"),
    *("z = x[:1]", "z *= 2", "d['w'] += 1", "y = np.zeros(len(x)); y[0] = k", "z = obj.w"),
    *("y = y if k > 1 else -y", "z = other", "z = d"),
]
OTHER_STATEMENTS = [
    *("log.append(1)", "obj.k += 1", "obj.last = x", "table['a'] += 1", "d['b'] = x", "obj.k = 1"),
    *("y = y if x[0] > 1 else -y", "y = y * (x is other)", "table['done'] = x[0] > 1"),
]
MODULE = """
class Config:
    rate = 3
class Model:
    def method(self, x):
        return x * self.k + G
obj = Model()
obj.k, obj.w, obj.last, name = 1, np.ones(1), None, "k"
G, table, log, v = 2, {{"a": np.ones(1), "done": np.False_}}, [], tc.Variable(0)
def helper(x):
    return x - G
def first(d):
    return next(iter(d.values()))
@decorate
def inner(x):
    return x + G
def create(cell):
    @decorate
    def f(x, other, d, obj, k=1):
        y = z = x + 0.5
        {}
        return {{"b": {}, "a": (y, z, k)}}
    return f
cell = [1]
f = create(cell)
"""
CHANGES = [
    *("G += 1", "G = 2.0", "cell[0] = 4", "obj.k = 1", "obj.k = True", "obj.w[0] += 1"),
    *("obj.w = np.ones(1, 'f4')", "table['a'] *= 2", "Config.rate += 1", "v.assign(5)"),
    *(
        "helper = abs",
        "v = tc.Variable(7)",
        "name = 'w'",
        "obj.method = np.negative",
        "log.clear()",
    ),
    "first.__code__ = (lambda d: d['w']).__code__",
]
ALIASES = {
    "separate": lambda x, namespace: (x, x + 1),
    "same": lambda x, namespace: (x, x),
    "reversed": lambda x, namespace: (x, x[::-1]),
    "state": lambda x, namespace: (namespace["obj"].w[:], x[:1]),
}

expressions = st.recursive(
    st.sampled_from(TERMS),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=4,
)
statements = st.sampled_from(REPLAYABLE_STATEMENTS * 3 + OTHER_STATEMENTS)


def describe_call(namespace, x, other, d, k):
    """Return the result or the error of a call, its aliasing, and all that it can have changed."""
    try:
        result = namespace["f"](x, other, d, namespace["obj"], k=k)
    except (TypeError, ValueError) as error:
        result = {"a": (type(error), None)}
    arrays = [x, other, namespace["obj"].w, *result["a"][:2]]
    aliasing = [(a is b, np.shares_memory(a, b)) for a in arrays for b in arrays]
    state = [vars(namespace["obj"]), namespace["table"], namespace["log"], namespace["v"].item()]
    return normalize_result([result, x, other, d, state]), aliasing, result["a"][1] is d


class DecoratedAgainstPlain(RuleBasedStateMachine):
    @initialize(
        expression=expressions,
        body=st.lists(statements, min_size=1, max_size=3),
        reduce_retracing=st.booleans(),
        dtype=st.sampled_from(["f4", "f8", "i8"]),
    )
    def define_program(self, expression, body, reduce_retracing, dtype):
        source, self.dtype = MODULE.format("\n        ".join(body), expression), dtype
        cache = tc.function(to="numpy", reduce_retracing=reduce_retracing, maxsize=3)
        self.namespaces = [
            {"np": np, "tc": tc, "decorate": decorate, "__name__": "user"}
            for decorate in (cache, lambda function: function)
        ]
        for namespace in self.namespaces:
            exec(source, namespace)

    @rule(change=st.sampled_from(CHANGES))
    def change_state(self, change):
        for namespace in self.namespaces:
            exec(change, namespace)

    @rule(
        size=st.integers(1, 3),
        k=st.sampled_from([1, True, 1.0, -0.0, 2.5]),
        keys=st.permutations("wb"),
        calls=st.lists(
            st.tuples(st.integers(0, 3), st.sampled_from([*ALIASES])), min_size=2, max_size=3
        ),
    )
    def call_repeatedly(self, size, k, keys, calls):
        for start, alias in calls:
            descriptions = []
            for namespace in self.namespaces:
                x = np.arange(start, start + size, dtype=self.dtype)
                d = {key: x * ord(key) for key in keys}
                with warnings.catch_warnings(action="ignore"):
                    descriptions.append(
                        describe_call(namespace, *ALIASES[alias](x, namespace), d, k)
                    )
            assert descriptions[0] == descriptions[1]


TestDecoratedAgainstPlain = DecoratedAgainstPlain.TestCase
TestDecoratedAgainstPlain.settings = settings(
    max_examples=settings().max_examples // 3, stateful_step_count=10
)
