import json

import compare_serving
import numpy as np
import pytest


def record(turn, first_token_ms, decode_ms, **about):
    """Shaped as AIPerf 0.13 writes it."""
    metadata = {
        "session_num": turn,
        "conversation_id": f"session_{turn // 10}",
        "turn_index": turn % 10,
        "request_start_ns": turn,
        "benchmark_phase": "profiling",
    }
    metrics = {
        "time_to_first_token": {"value": first_token_ms, "unit": "ms"},
        "request_latency": {"value": first_token_ms + decode_ms, "unit": "ms"},
    }
    return {"metadata": metadata | about, "metrics": metrics}


def write(path, records):
    path.mkdir(parents=True, exist_ok=True)
    (path / "profile_export.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return path


def made_up_run(path, seed, decode_scale=1.0, turns=300):
    """Turns differ a hundredfold, runs by 3% a turn. Only pairing can see a change of 2%."""
    decode = np.random.default_rng(0).lognormal(7, 1, turns)
    rng = np.random.default_rng(seed)
    noise = rng.lognormal(0, 0.03, (2, turns))
    times = zip(decode * noise[0], decode * noise[1] * decode_scale)
    records = [record(turn, *pair) for turn, pair in enumerate(times)]
    rng.shuffle(records)
    return write(path, records)


def test_planted_two_percent_is_recovered_and_noise_is_not_a_change(tmp_path, capsys):
    for point in ("c16", "c4"):
        made_up_run(tmp_path / "a" / point, 1)
        made_up_run(tmp_path / "b" / point, 2, decode_scale=0.98 if point == "c4" else 1)
        made_up_run(tmp_path / "again" / point, 3)
    runs = [tmp_path / "a", tmp_path / "b", "--repeat", tmp_path / "again"]
    compare_serving.main([*map(str, runs), "--output", str(tmp_path)])

    planted, *unchanged = json.loads((tmp_path / "comparison.json").read_text())["rows"]
    decode = planted["decode"]
    assert (planted["point"], planted["pairs"], decode["verdict"]) == ("c4", 300, "faster")
    assert 0.97 < decode["low"] < 0.98 < decode["high"] < 0.99
    # Half of each turn is the first token, which did not change.
    assert planted["latency"]["low"] < 0.99 < planted["latency"]["high"]
    assert [row["decode"]["verdict"] for row in unchanged] == ["no change"] * 3
    assert capsys.readouterr().out == (tmp_path / "comparison.md").read_text()
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_interval_covers_the_truth_about_95_times_in_100(monkeypatch):
    monkeypatch.setattr(compare_serving, "_RESAMPLES", 200)
    runs = np.random.default_rng(0).lognormal(0, 0.03, (200, 2, 61))
    sampled = [compare_serving.median_ratio(*pair)["verdict"] for pair in runs]
    assert 178 <= sampled.count("no change") <= 197


def test_change_no_larger_than_the_drift_between_baselines_is_not_claimed(tmp_path):
    scales = {"a": 1, "b": 0.98, "again": 1.04}
    runs = [made_up_run(tmp_path / name, i + 1, s) for i, (name, s) in enumerate(scales.items())]
    assert compare_serving.compare(*runs)[0]["decode"]["verdict"] == "within noise"


def test_only_turns_that_both_runs_finished_are_paired(tmp_path):
    # The conversation is replayed twice, and its second time is the slower.
    twice = [record(t % 10, 5, 100 * (1 + t // 10), request_start_ns=t) for t in range(20)]
    flawed = [
        record(0, 5, 1, benchmark_phase="warmup", request_start_ns=-1),
        twice[0] | {"error": {"code": 503}},
        record(1, 5, 1, was_cancelled=True),
        *twice[2:],
    ]
    [row] = compare_serving.compare(
        write(tmp_path / "a", twice), write(tmp_path / "b", flawed), None
    )
    assert (row["pairs"], row["unpaired"]) == (18, 2)
    assert row["decode"] == {"ratio": 1, "low": 1, "high": 1, "verdict": "no change"}


def test_unusable_runs_are_named(tmp_path):
    one, other = write(tmp_path / "a", [record(0, 1, 1)]), write(tmp_path / "b", [record(1, 1, 1)])
    assert compare_serving.compare(one, one, None)[0]["decode"]["verdict"] == "too few turns"
    with pytest.raises(SystemExit, match="finished in both"):
        compare_serving.compare(one, other, None)
    with pytest.raises(SystemExit, match="does not hold AIPerf"):
        compare_serving.compare(one, write(tmp_path / "c", [{}]), None)
    with pytest.raises(SystemExit, match="There is no"):
        compare_serving.compare(one, tmp_path / "absent", None)
