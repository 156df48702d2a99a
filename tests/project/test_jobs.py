"""The benchmark of whole jobs, for a few steps each. No test looks at how long they take."""

import json
import math

import pytest

from benchmarks import jobs


def eager(fn):
    return fn


@pytest.mark.parametrize("name", jobs.JOBS)
def test_every_contender_gets_the_same_model_and_batches(name):
    passes = [jobs.Pass(jobs.JOBS[name], eager, "cpu", steps=2) for _ in range(2)]
    for at in range(2):
        for own in passes:
            own.take_step(at)
    assert passes[0].values == passes[1].values
    assert all(map(math.isfinite, passes[0].values)) and len(set(passes[0].values)) == 2


def test_a_contender_that_raises_or_is_wrong_gets_no_time():
    jits = {"eager": eager, "raising": lambda fn: lambda x: 1 / 0, "wrong": lambda fn: lambda x: fn(x) * 1.01}
    results = jobs.race(jobs.routed_experts, jits, steps=2)
    assert "ZeroDivisionError" in results["raising"].failed and "differ from eager's" in results["wrong"].failed
    assert [who for who, result in results.items() if result.steady is not None] == ["eager"]
    assert "| experts | raising | fails: ZeroDivisionError" in jobs.markdown({"experts": results})


def test_the_command_from_end_to_end(tmp_path, capsys):
    path = tmp_path / "jobs.json"
    options = ["--steps=4", "--without=compile", "--backend=interpreter", "--default-malloc", f"--json={path}"]
    assert jobs.main(["routed_experts", *options]) == 0
    row = json.loads(path.read_text())["jobs"]["routed_experts"]
    assert list(row) == ["eager", "tgrad"]
    assert (row["tgrad"]["failed"], row["tgrad"]["traces"], row["tgrad"]["eager_calls"]) == (None, 2, 0)
    assert "| routed_experts | tgrad |" in capsys.readouterr().out


def test_an_unknown_job(capsys):
    with pytest.raises(SystemExit):
        jobs.parse(["llama"])
    assert "choose from llama_variable_length" in capsys.readouterr().err
