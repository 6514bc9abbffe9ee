"""A cached call sees each change to the state that its body reads, and misses only then."""

import collections
import contextlib
import dataclasses
import functools
import gc
import sys
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest

import tensorconv as tc

X = np.array([1.0, 2.0])
PRELUDE = """
import array, collections, contextlib, dataclasses, enum, functools, logging, os, sys
import threading, types
from unittest import mock
import numpy as np
import tensorconv as tc

def module(source):
    created = types.ModuleType("other")
    exec(source, vars(created))
    return created

G = 2
"""

# Each program defines `f`. The statement after it changes what `f` returns.
PROGRAMS = {
    "module attribute": (
        "config = module('RATE = 2')\nf = lambda x: x * config.RATE",
        "config.RATE = 3",
    ),
    "another module's global": (
        "lib = module('K = 2\\ndef scale(x): return x * K')\nf = lambda x: lib.scale(x)",
        "lib.K = 3",
    ),
    "attribute that only another module reads": (
        "lib = module('def scale(o, x): return x * o.k')\no = types.SimpleNamespace(k=2)\n"
        "def f(x):\n o.k += 0\n return lib.scale(o, x)",
        "o.k = 3",
    ),
    "decorator without wraps": (
        "lib = module('def timed(f): return lambda x: f(x)')\nf = lib.timed(lambda x: x * G)",
        "G = 3",
    ),
    "override of an inherited member": (
        "class A: k = 2\nclass B(A): pass\nb = B()\nf = lambda x: x * b.k",
        "B.k = 3",
    ),
    "super": (
        "class A:\n def m(self, x): return x * G\n"
        "class B(A):\n def m(self, x): return super().m(x)\nf = B().m",
        "A.m = lambda self, x: -x",
    ),
    "classmethod": (
        "class A:\n k = 2\n @classmethod\n def m(cls, x): return x * cls.k\nf = A.m",
        "A.k = 3",
    ),
    "staticmethod": (
        "class A:\n @staticmethod\n def m(x): return x * G\nf = lambda x: A.m(x)",
        "G = 3",
    ),
    "property": (
        "class A:\n @property\n def k(self): return G\na = A()\nf = lambda x: x * a.k",
        "G = 3",
    ),
    "cached property": (
        "class A:\n @functools.cached_property\n def k(self): return 2\n"
        "a = A()\na.k\nf = lambda x: x * a.k",
        "a.k = 3",
    ),
    "member named by a string": ("class A: k = 2\nf = lambda x: x * getattr(A, 'k')", "A.k = 3"),
    "member with an add method": (
        "class A: ops = np\nf = lambda x: A.ops.add(x, x)",
        "A.ops = types.SimpleNamespace(add=np.subtract)",
    ),
    "hasattr": (
        "o = types.SimpleNamespace(k=1)\ndef f(x):\n if hasattr(o, 'k'):\n  return x\n"
        " o.k = 1\n return -x",
        "del o.k",
    ),
    "constructor of a base": (
        "class A:\n def __init__(self): self.k = G\nclass B(A): pass\n"
        "table = {'b': B}\nf = lambda x: x * table['b']().k",
        "G = 3",
    ),
    "enum method": (
        "class E(enum.Enum):\n A = 1\n def m(self, x): return x * G\ne = E.A\nf = lambda x: e.m(x)",
        "G = 3",
    ),
    "callable object": (
        "class A:\n def __call__(self, x): return x * self.k\nf = A()\nf.k = 2",
        "f.k = 3",
    ),
    "nested cached __call__": (
        "class A:\n @tc.function\n def __call__(self, x): return x * G\n"
        "a = A()\nf = lambda x: a(x)",
        "G = 3",
    ),
    "nested cached object": (
        "class A:\n k = 2\n def m(self, x): return x * self.k\n"
        "a = A()\ninner = tc.function(a.m)\nf = lambda x: inner(x)",
        "a.k = 3",
    ),
    "attribute of a cached function": (
        "inner = tc.function(lambda x: x)\ninner.k = 2\nf = lambda x: x * inner.k",
        "inner.k = 3",
    ),
    "partial": ("w = np.ones(2)\nf = functools.partial(lambda w, x: x * w, w)", "w[0] = 3"),
    "default": ("w = [2]\ndef g(x, w=w): return x * w[0]\nf = lambda x: g(x)", "w[0] = 3"),
    "singledispatch": (
        "g = functools.singledispatch(lambda k: 0)\ng.register(int, lambda k: G)\n"
        "f = lambda x: x * g(1)",
        "G = 3",
    ),
    "vectorize": ("g = np.vectorize(lambda k: k * G)\nf = lambda x: x * g(1)", "G = 3"),
    "context manager": (
        "@contextlib.contextmanager\ndef scope(): yield G\n"
        "def f(x):\n with scope() as k: return x * k",
        "G = 3",
    ),
    "slots": ("class A: __slots__ = ('k',)\na = A()\na.k = 2\nf = lambda x: x * a.k", "a.k = 3"),
    "dataclass": (
        "@dataclasses.dataclass\nclass A: k: int\na = A(2)\nf = lambda x: x * a.k",
        "a.k = 3",
    ),
    "frozen dataclass": (
        "@dataclasses.dataclass(frozen=True)\nclass A: k: int\na = A(2)\nf = lambda x: x * a.k",
        "a = A(3)",
    ),
    "namedtuple": (
        "class A(collections.namedtuple('A', 'k')):\n def m(self, x): return x * self.k * G\n"
        "f = A(2).m",
        "G = 3",
    ),
    "logger": (
        "log = logging.getLogger('model')\ndef f(x):\n log.debug('%s', x)\n return x * G",
        "G = 3",
    ),
    "lock": ("lock = threading.Lock()\ndef f(x):\n with lock: return x * G", "G = 3"),
    "thread-local": (
        "local_state = threading.local()\nlocal_state.k = 2\nf = lambda x: x * local_state.k",
        "local_state.k = 3",
    ),
    "context variable": (
        "import contextvars\nk = contextvars.ContextVar('k')\nf = lambda x: x * k.get(2)",
        "k.set(3)",
    ),
    "bytearray": ("b = bytearray([2])\nf = lambda x: x * b[0]", "b[0] = 3"),
    "array.array": ("b = array.array('d', [2])\nf = lambda x: x * b[0]", "b[0] = 3"),
    "ChainMap": ("c = collections.ChainMap({'k': 2})\nf = lambda x: x * c['k']", "c['k'] = 3"),
    "dict view": ("d = {'k': 2}\nview = d.values()\nf = lambda x: x * sum(view)", "d['k'] = 3"),
    "weak reference": (
        "import weakref\nclass A: k = 2\na = A()\nr = weakref.ref(a)\nf = lambda x: x * r().k",
        "a.k = 3",
    ),
    "weak proxy": (
        "import weakref\nclass A: k = 2\na = A()\np = weakref.proxy(a)\nf = lambda x: x * p.k",
        "a.k = 3",
    ),
    "dict with attributes": (
        "class A(dict): __getattr__ = dict.__getitem__\na = A(k=2)\nf = lambda x: x * a.k",
        "a['k'] = 3",
    ),
    "object that looks its attributes up": (
        "class A:\n def __getattr__(self, name): return table[name]\n"
        "a, table = A(), {'k': 2}\nf = lambda x: x * a.k",
        "table['k'] = 3",
    ),
    "add method inside a frozen dataclass": (
        "@dataclasses.dataclass(frozen=True)\nclass A: ops: object\n"
        "a = A(np)\nf = lambda x: a.ops.add(x, x)",
        "a = A(types.SimpleNamespace(add=np.subtract))",
    ),
    "installed package": (
        "lib = module('K = 2')\nlib.__name__, lib.__file__ = 'app.lib', 'site-packages/lib.py'\n"
        "__name__, __file__ = 'app.main', 'site-packages/main.py'\nf = lambda x: x * lib.K",
        "lib.K = 3",
    ),
    "mock's attribute": (
        "m = mock.MagicMock(k=2)\nf = lambda x: (m.note(x), x * m.k)[1]",
        "m.k = 3",
    ),
    "mock's result": ("m = mock.Mock(return_value=2)\nf = lambda x: x * m()", "m.return_value = 3"),
    "mock as a spy": ("m = mock.Mock(spec=dict)\nf = lambda x: (m.get(1), x * G)[1]", "G = 3"),
    "replaced code": (
        "def g(x): return x * 2\nf = lambda x: g(x)",
        "g.__code__ = (lambda x: x * 3).__code__",
    ),
    "replaced code of the body": ("f = lambda x: x * 2", "f.__code__ = (lambda x: -x).__code__"),
    "replaced defaults": (
        "def g(x, k=2): return x * k\nf = lambda x: g(x)",
        "g.__defaults__ = (3,)",
    ),
    "replaced keyword defaults": (
        "def g(x, *, k=2): return x * k\nf = lambda x: g(x)",
        "g.__kwdefaults__['k'] = 3",
    ),
    "replaced constructor": (
        "class A:\n def __init__(self): self.k = 2\nf = lambda x: x * A().k",
        "A.__init__ = lambda self: setattr(self, 'k', 3)",
    ),
    "import in the body": (
        "sys.modules['config'] = other = module('RATE = 2')\n"
        "def f(x):\n import config\n return x * config.RATE",
        "other.RATE = 3",
    ),
    "from-import in the body": (
        "sys.modules['config'] = module('RATE = 2')\n"
        "def f(x):\n from config import RATE\n return x * RATE",
        "sys.modules['config'] = module('RATE = 3')",
    ),
    "method with a computed name": (
        "class A:\n name = 'up'\n def act_up(self, x): return x * G\n"
        " def m(self, x): return getattr(self, 'act_' + self.name)(x)\nf = A().m",
        "G = 3",
    ),
    "replaced method with a computed name": (
        "class A:\n def act_up(self, x): return x\n"
        "a, name = A(), 'up'\nf = lambda x: getattr(a, 'act_' + name)(x)",
        "A.act_up = lambda self, x: -x",
    ),
    "new class attribute": ("class A: pass\nf = lambda x: x * getattr(A, 'k', 2)", "A.k = 3"),
    "new module attribute": ("m = module('')\nf = lambda x: x * getattr(m, 'k', 2)", "m.k = 3"),
    "new special method": (
        "class A: pass\na = A()\nf = lambda x: x * bool(a)",
        "A.__len__ = lambda self: 0",
    ),
    "instance attribute that shadows": (
        "class A: k = 2\na = A()\nf = lambda x: x * a.k",
        "a.k = 3",
    ),
    "global that shadows a builtin": ("f = lambda x: x * abs(-2)", "abs = lambda k: k"),
    "state that only __eq__ reads": (
        "class A:\n def __eq__(self, other): return G == other\n"
        "a = A()\nf = lambda x: x * (a == 2)",
        "G = 3",
    ),
    "attribute of an enum member": (
        "class E(enum.Enum): A = 1\nE.A.k = 2\nf = lambda x: x * E(1).k",
        "E.A.k = 3",
    ),
    "identity of an enum member": (
        "class E(enum.Enum): A, B = 1, 2\ne = E.A\nf = lambda x: x * (e is E.A)",
        "e = E.B",
    ),
    "object in a frozendict": (
        "import builtins\no = types.SimpleNamespace(k=2)\n"
        "d = vars(builtins).get('frozendict', types.MappingProxyType)({'o': o})\n"
        "f = lambda x: x * d['o'].k",
        "o.k = 3",
    ),
    "Polynomial": (
        "p = np.polynomial.Polynomial([1.0, 2.0])\nf = lambda x: x * p(2.0)",
        "p.coef[0] = 5",
    ),
    "Event": ("e = threading.Event()\nf = lambda x: x * e.is_set()", "e.set()"),
    "read-only array that is unlocked": (
        "w = np.ones(2)\nw.flags.writeable = False\nf = lambda x: x * w",
        "w.flags.writeable = True; w[0] = 3; w.flags.writeable = False",
    ),
    "patched library function": (
        "f = lambda x: np.tanh(x)",
        "monkeypatch.setattr(np, 'tanh', np.sin)",
    ),
    "format field": (
        "class A: k = 2\na = A()\nf = lambda x: x * int('{0.k}'.format(a))",
        "a.k = 3",
    ),
    "class pattern": (
        "class A: k = 2\na = A()\ndef f(x):\n match a:\n  case A(k=k): return x * k",
        "a.k = 3",
    ),
    "traversed dataclass": (
        "@dataclasses.dataclass\nclass A: k: int\na = A(2)\n"
        "f = lambda x: x * dataclasses.astuple(a)[0]",
        "a.k = 3",
    ),
    "unused attribute of any type": (
        "class A:\n def m(self, x): return x * self.k\n"
        "a = A()\na.k, a.rng, a.lock = 2, np.random.default_rng(), threading.Lock()\nf = a.m",
        "a.k = 3",
    ),
    "impure branch that is not taken": (
        "def f(x):\n if G > 5:\n  np.save(input(), x)\n return x * G",
        "G = 3",
    ),
    "base of a view": ("w = np.ones(4)\nview = w[:2]\nf = lambda x: x * view.base[3]", "w[3] = 3"),
    "name of a function": ("def g(): ...\nf = lambda x: x * len(g.__name__)", "g.__name__ = 'gg'"),
    "flags of an array": (
        "w = np.ones(2)\nf = lambda x: x * w.flags.writeable",
        "w.setflags(write=False)",
    ),
    "print options": (
        "w = np.array([1.2345])\nf = lambda x: x * len(str(w))",
        "stack.enter_context(np.printoptions(precision=1))",
    ),
    "registry of an abstract class": (
        "import abc\nclass B(abc.ABC): pass\nclass A: pass\nf = lambda x: x * isinstance(A(), B)",
        "B.register(A)",
    ),
    "os.environ": (
        "monkeypatch.setenv('TRACED_RATE', '2')\nf = lambda x: x * int(os.environ['TRACED_RATE'])",
        "os.environ['TRACED_RATE'] = '3'",
    ),
    "file": (
        "path.write_text('2')\nf = lambda x: x * int(path.read_text())",
        "path.write_text('3')",
    ),
    "globals()": ("f = lambda x: x * globals()['G']", "G = 3"),
    "eval": ("f = lambda x: x * eval('G')", "G = 3"),
    "lru_cache": (
        "g = functools.lru_cache(lambda: G)\nf = lambda x: x * g()",
        "G = 3; g.cache_clear()",
    ),
    "queue": (
        "import queue\nq = queue.SimpleQueue()\nf = lambda x: x * q.qsize()",
        "q.empty() and q.put(1)",
    ),
    "logger level": (
        "log = logging.Logger('a')\nf = lambda x: x * log.getEffectiveLevel()",
        "log.setLevel(10)",
    ),
    "callback of a ufunc": (
        "g = np.frompyfunc(lambda k: k * G, 1, 1)\nf = lambda x: x * g(1)",
        "G = 3",
    ),
}
# What a compiler obtains from a library is part of its kernel.
LIBRARY_STATE = {"print options", "registry of an abstract class"}
# These use something that no guard covers, or have a side effect, so they run as plain Python.
UNCACHEABLE = {
    *("singledispatch", "context manager", "lock"),
    *("mock's attribute", "mock's result", "mock as a spy", "os.environ", "file", "globals()"),
    *("eval", "lru_cache", "queue", "logger level", "callback of a ufunc", "flags of an array"),
}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as exit_stack:
        yield exit_stack


@pytest.mark.parametrize("module_name", ["user", None])
@pytest.mark.parametrize("program", PROGRAMS)
def test_function_state_change_gives_plain_result(
    program, module_name, monkeypatch, tmp_path, stack
):
    source, change = PROGRAMS[program]
    monkeypatch.setitem(sys.modules, "config", None)
    namespace = {"monkeypatch": monkeypatch, "path": tmp_path / "rate", "stack": stack}
    namespace |= {"__name__": module_name} if module_name else {}
    exec(PRELUDE + source, namespace)
    plain = namespace["f"]
    cached, before = tc.function(plain), plain(X).tolist()
    with warnings.catch_warnings():
        if program in UNCACHEABLE:
            warnings.simplefilter("ignore", tc.FallbackWarning)
        assert [cached(X).tolist() for _ in range(3)] == [before] * 3
        assert cached.cache_info().misses == (3 if program in UNCACHEABLE else 1)
        warnings.simplefilter("ignore", tc.FallbackWarning)
        exec(change, namespace)
        actual = cached(X).tolist()
    exec(change, namespace)
    assert actual == plain(X).tolist() != before


@pytest.mark.parametrize("program", sorted(PROGRAMS.keys() - UNCACHEABLE - LIBRARY_STATE))
def test_specialize_state_change_compiles_again(program, monkeypatch):
    source, change = PROGRAMS[program]
    monkeypatch.setitem(sys.modules, "config", None)
    exec(PRELUDE + source, namespace := {"__name__": "user", "monkeypatch": monkeypatch})
    plain = namespace["f"]

    @tc.specialize
    def cached(x):
        result = plain(np.array([1.0, 2.0])).tolist()
        return lambda x: result

    before = plain(X).tolist()
    assert ([cached(X) for _ in range(3)], cached.cache_info().misses) == ([before] * 3, 1)
    exec(change, namespace)
    actual = cached(X)
    exec(change, namespace)
    assert actual == plain(X).tolist() != before


class Tagged(np.ndarray):
    pass


@dataclasses.dataclass
class Optimizer:
    w: object
    t: int = 0

    def step(self, x):
        self.t += 1
        return x * self.w / self.t


@pytest.mark.filterwarnings("ignore::tensorconv.FallbackWarning")
@pytest.mark.parametrize("w", [6, np.array(6), tc.constant(6), tc.Variable(6)])
def test_function_field_assignment_reaches_caller(w):
    optimizer, step = Optimizer(w), tc.function(Optimizer.step)
    for _ in range(2):
        optimizer.t = 0
        assert [step(optimizer, X)[0].item() for _ in range(3)] == [6, 3, 2]
    assert optimizer.w is w


@pytest.mark.filterwarnings("ignore::tensorconv.FallbackWarning")
@pytest.mark.parametrize("container", [list, collections.deque])
@pytest.mark.parametrize("convert", [np.asarray, tc.constant, lambda a: a.view(Tagged)])
def test_function_container_mutation_reaches_caller(container, convert):
    cached = tc.function(lambda state: state["queue"].pop() * state.pop("k", 1))
    for _ in range(2):
        items = [convert(X * k) for k in (1, 2, 3)]
        state = {"queue": container(items), "k": 10}
        assert [cached(state)[0].item() for _ in range(2)] == [30, 2]
        assert state == {"queue": container(items[:1])}


def test_function_mutation_of_own_kwargs_replays():
    cached = tc.function(lambda **options: options.pop("x") * options.pop("k"))
    assert [cached(x=X, k=2).tolist() for _ in range(2)] == [[2, 4]] * 2
    assert cached.cache_info().misses == 1


@pytest.mark.parametrize("look_up", [dict.get, dict.__getitem__])
def test_function_argument_with_getattr_is_guarded(look_up):
    class Settings:
        def __getattr__(self, name):
            return look_up(table, name)

    cached, settings, table = tc.function(lambda settings: X * settings.k), Settings(), {}
    for k in 2, 2, 3:
        table["k"] = k
        assert cached(settings)[0].item() == k
    assert cached.cache_info().misses == 2


def test_function_partial_argument_is_guarded_by_contents():
    def scale(x, k):
        return x * k

    cached = tc.function(lambda fn, x: fn(x))
    assert [cached(functools.partial(scale, k=k), X)[0].item() for k in (2, 3, 2)] == [2, 3, 2]
    assert cached.cache_info().misses == 2


def test_function_assertion_replays():
    @tc.function
    def check_shape(x):
        assert x.shape == (2,)
        return x

    assert (check_shape(X).tolist(), check_shape(X).tolist()) == ([1, 2], [1, 2])
    assert check_shape.cache_info().misses == 1


def test_function_patch_is_seen_and_reverted():
    cached = tc.function(lambda x: x * Optimizer.t)
    with mock.patch.object(Optimizer, "t", 3), mock.patch("random.random"):
        assert cached(X).tolist() == [3, 6]
    assert (cached(X).tolist(), cached.explain_last_miss()) == ([0, 0], "Optimizer.t: changed")


def test_function_object_without_weak_references_is_freed():
    class Model:
        __slots__ = ("k", "w")

    cached = tc.function(lambda model, x: x * model.k * model.w)
    for k in range(5):
        model = Model()
        model.k, model.w = k, np.ones(2)
        assert cached(model, X)[0].item() == k
    reference = weakref.ref(model.w)
    del model
    gc.collect()
    assert reference() is None


def test_function_cyclic_wrappers_terminate():
    class Endless:
        def __call__(self, x):
            return x

        @property
        def func(self):
            return Endless()

    def identity(x):
        return x

    identity.__wrapped__ = identity.func = identity
    assert tc.function(Endless())(X).tolist() == [1, 2]
    assert tc.function(lambda x: identity(x))(X).tolist() == [1, 2]


def test_function_deep_arguments_and_deep_state_replay():
    class Link:
        pass

    argument, state = X, None
    for _ in range(999):
        argument = [argument]
    for _ in range(20_000):
        state, state.next = Link(), state

    def read_leaf(deep):
        while isinstance(deep, list):
            deep = deep[0]
        return state and deep

    cached = tc.function(read_leaf)
    assert [cached(argument).tolist() for _ in range(2)] == [[1, 2]] * 2
    assert cached.cache_info().misses == 1


def test_function_cyclic_state_is_guarded():
    class Node:
        pass

    model = Node()
    for index in range(1000):
        setattr(model, f"layer{index}", layer := Node())
        layer.model, layer.k = model, 2
    cached = tc.function(lambda model: X * model.layer999.model.layer999.k)
    assert cached(model).tolist() == [2, 4]
    layer.k = 3
    assert cached(model).tolist() == [3, 6]


@pytest.mark.filterwarnings("ignore::tensorconv.FallbackWarning")
@pytest.mark.parametrize("body", [lambda model: model.child, lambda model: model.method])
def test_function_result_keeps_no_argument_alive(body):
    class Model:
        def method(self): ...

    cached, model = tc.function(body), Model()
    model.child = Model()
    model.child.parent, reference = model, weakref.ref(model)
    assert cached(model) == cached(model) == body(model)
    del model
    gc.collect()
    assert reference() is None


def test_function_above_other_decorators_replays():
    def bind_rate(inner):
        return functools.wraps(inner)(lambda x: inner(x, 2))

    def forward(inner):
        return functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))

    class Model:
        k = 2
        static = tc.function(staticmethod(bind_rate(lambda x, rate: x * rate)))
        shared = tc.function(classmethod(forward(lambda cls, x: x * cls.k)))
        negative = tc.function(staticmethod(np.negative))

    for owner in Model, Model():
        results = owner.static(X), owner.shared(X), owner.shared(x=X), owner.negative(-2 * X)
        assert [result.tolist() for result in results] == [[2, 4]] * 4
    assert Model.shared.cache_info().misses == 2  # The wrapper can tell a keyword from a position.


@pytest.mark.parametrize("create", [np.ones, lambda n: np.ones(2 * n)[::2]])
def test_function_readonly_view_of_writable_memory_is_guarded(create):
    owner = create(2)
    view = owner[:]
    view.flags.writeable = False
    scale = tc.function(lambda x: x * view)
    assert scale(X).tolist() == scale(X).tolist() == [1, 2]
    owner[0] = 5
    assert scale(X).tolist() == [5, 2]
    assert scale.cache_info() == (1, 2, 128, 1)


def test_function_written_argument_that_overlaps_state_gives_plain_result():
    state = types.SimpleNamespace(w=np.ones(2))

    def add_and_read(x):
        x += 1
        return x * state.w

    cached = tc.function(add_and_read, to="numpy")
    assert [cached(np.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert [cached(state.w[:]).tolist() for _ in range(2)] == [[4, 4], [9, 9]]
