import json
import re

import promql_parser
import pytest
from check_dashboard import queries
from prometheus_client.parser import text_string_to_metric_families

from tests.support.jobs import ROOT


@pytest.fixture(scope="module")
def samples(server):
    server.script("abcdefg")
    server.complete([7] * 200, n=2).raise_for_status()
    server.http.request("BREW", "/a-clients-own-words")
    server.http.post("/v1/completions")
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def test_every_query_of_the_dashboard_parses_and_finds_its_series(samples):
    dashboard = json.loads((ROOT / "scripts/deploy/grafana.json").read_text())
    assert all(list(queries(panel, "m")) for panel in dashboard["panels"])
    for query in queries(dashboard, "m"):
        nodes = []
        promql_parser.walk(promql_parser.parse(query), nodes.append)
        selectors = [getattr(node, "vector_selector", node) for node in nodes]
        selectors = [node for node in selectors if isinstance(node, promql_parser.VectorSelector)]
        sums = [node for node in nodes if isinstance(node, promql_parser.AggregateExpr)]
        grouped_by = {label for node in sums if node.modifier for label in node.modifier.labels}
        assert selectors, query
        for selector in selectors:
            wanted = {matcher.name: matcher.value for matcher in selector.matchers.matchers}
            found = [s.labels for s in samples if s.name == selector.name]
            assert any(
                wanted.items() <= own.items() and grouped_by <= own.keys() for own in found
            ), query


def test_the_manual_lists_every_metric(samples):
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = {re.sub("^vllm:|_(bucket|sum|count)$", "", sample.name) for sample in samples}
    listed = (name for name in names if not name.startswith("process_") and "_created" not in name)
    assert [name for name in listed if f"`{name}`" not in manual] == []


def test_new_metrics_count_what_they_say(samples):
    value = {sample.name.removeprefix("vllm:"): sample.value for sample in samples}
    assert (value["prompt_tokens_total"], value["prompt_tokens_cached_total"]) == (400, 192)
    assert value["iteration_tokens_total_sum"] == 400 - 192 + 2 * 8
    assert (value["request_max_num_generation_tokens_sum"], value["request_params_n_sum"]) == (8, 2)
    seconds = {
        phase: value[f"request_{phase}_time_seconds_sum"]
        for phase in ("queue", "prefill", "decode", "inference")
    }
    assert min(seconds.values()) > 0
    assert seconds["inference"] == pytest.approx(seconds["prefill"] + seconds["decode"])
    assert seconds["queue"] + seconds["inference"] < value["e2e_request_latency_seconds_sum"]
    assert {tuple(s.labels.values()) for s in samples if s.name == "http_requests_total"} == {
        ("/v1/completions", "POST", "2xx"),
        ("/v1/completions", "POST", "4xx"),
        ("none", "other", "4xx"),
    }
