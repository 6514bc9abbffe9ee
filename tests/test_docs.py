"""Every example in a docstring or a page runs."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import tensorconv as tc

ROOT = Path(__file__).parent.parent
NAMES = {"tc": tc, "np": np, "nest": tc.nest, "tree": tc.tree}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_PEERS = "<!-- The examples on this page need the peers. -->"


def collect_docstrings():
    members_by_docstring = {}
    for info in pkgutil.walk_packages(tc.__path__, "tensorconv."):
        if not info.name.endswith(("_c", ".torch_device", ".jax_device")):
            members = list(vars(importlib.import_module(info.name)).values())
            members += [m for cls in members if isinstance(cls, type) for m in vars(cls).values()]
            for member in members:
                is_own_member = str(getattr(member, "__module__", "")).startswith("tensorconv")
                is_own_member &= inspect.isroutine(member) or inspect.isclass(member)
                if is_own_member and ">>>" in (text := inspect.getdoc(member) or ""):
                    members_by_docstring[text] = member
    return [
        pytest.param(text, member, id=member.__name__)
        for text, member in members_by_docstring.items()
    ]


def run_examples(text, names):
    test = doctest.DocTestParser().get_doctest(text, dict(names), "example", None, 0)
    report = []
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    assert not doctest.DocTestRunner(optionflags=flags).run(test, out=report.append).failed, (
        "".join(report)
    )


@pytest.mark.parametrize(("text", "member"), collect_docstrings())
def test_docstring_examples_pass(text, member):
    run_examples(text, NAMES | {member.__name__: member})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_pass(page, request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # A child process would import the checkout, and not the package.
    text = page.read_text("utf-8")
    assert "```python" not in text, "write examples as pycon, so that they run"
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    if NEEDS_PEERS not in text or request.config.getoption("peers"):
        run_examples(text.replace("```", "\n"), {"__name__": "__main__"})


def test_every_public_function_has_example():
    for module in tc, tc.nest, tc.tree:
        for name in set(module.__all__) - {"install"}:
            if inspect.isroutine(function := getattr(module, name)):
                assert ">>>" in function.__doc__, name
