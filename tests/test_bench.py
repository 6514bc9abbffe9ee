import json

import pytest
from results import run_python

import tensorconv as tc
from tensorconv.bench.cases import Case, Job
from tensorconv.bench.timing import ResultMismatchError, Timing, measure_case, summarize_jobs

RUN_WITHOUT_PEERS = """
import sys
sys.modules.update(dict.fromkeys(["jax", "optree", "tree", "tensorflow", "torch", "pyarrow"]))
from tensorconv.bench.__main__ import main
main({!r})
"""


def test_main_with_json_reports_selected_cases():
    arguments = ["-k", "VALUES: 3 FLOATS", "-k", "assert_same_structure: 6", "--json", "--rounds=1"]
    report = json.loads(run_python(RUN_WITHOUT_PEERS.format(arguments)))
    assert report["core"] == tc.CORE
    assert [case["case"] for case in report["cases"]] == ["3 floats", "6 leaves"]
    assert list(report["cases"][0]["baselines"]) == ["NumPy"]


def test_main_with_input_file_names_core_and_file(tmp_path):
    path = tmp_path / "custom.json"
    path.write_text('{"a": [1, null]}', "utf-8-sig")
    output = run_python(RUN_WITHOUT_PEERS.format(["--input", str(path), "-k", "flatten:"]))
    assert f"{tc.CORE} core" in output
    assert "| flatten: custom.json" in output


@pytest.mark.parametrize("baseline", ["np.array([2])", "np.array([1.0])", "[np.array([1])]"])
def test_measure_case_with_different_results_raises(baseline):
    with pytest.raises(ResultMismatchError, match="wrong gives another result"):
        measure_case(Case(Job("job"), "case", dict, "tc.asarray([1])", {"wrong": baseline}), 1)


def test_summarize_jobs_compares_with_fastest_baseline():
    def make_timing(fastest):
        case = Case(Job("job", 4, 2), "case", dict, "", {})
        return Timing(case, 1.0, {"fast": fastest, "slow": 99.0})

    (summary,) = summarize_jobs([make_timing(2), make_timing(18)])
    assert summary[1:] == (pytest.approx(6), 2)
    assert summary.is_met
    assert not summarize_jobs([make_timing(1.5), make_timing(24)])[0].is_met
