"""Prometheus metrics, under vLLM's names so that its dashboards and AIPerf read them."""

from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from glm_jax._src.engine.deltas import EngineStats
from glm_jax._src.server.limiter import Limiter

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model: str, stats: Callable[[], EngineStats], limiter: Limiter) -> None:
        self._labels = {"model_name": model, "engine": "0"}
        self._stats, self._limiter = stats, limiter
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)

        self.time_to_first_token = self._histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _SECONDS
        )
        self.inter_token_latency = self._histogram(
            "inter_token_latency_seconds", "Between two steps of one request.", _SECONDS
        )
        self.time_per_output_token = self._histogram(
            "request_time_per_output_token_seconds", "A request's mean time per token.", _SECONDS
        )
        self.decode_time = self._histogram(
            "request_decode_time_seconds", "From the first token to the last.", _SECONDS
        )
        self.latency = self._histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _SECONDS
        )
        self.prompt_tokens = self._histogram("request_prompt_tokens", "Prompt length.", _TOKENS)
        self.reply_tokens = self._histogram("request_generation_tokens", "Reply length.", _TOKENS)
        finished = prometheus_client.Counter(
            "vllm:request_success",
            "Finished requests.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self.finished = {
            reason: finished.labels(*self._labels.values(), reason)
            for reason in ("stop", "length", "abort", "error")
        }

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats, limiter = self._stats(), self._limiter
        host_usage = stats.host_pages_used / max(stats.host_pages_total, 1)
        for name, description, value in [
            ("vllm:num_requests_running", "Requests in the batch.", stats.num_running),
            ("vllm:num_requests_waiting", "Requests waiting for room.", stats.num_waiting),
            ("vllm:kv_cache_usage_perc", "Share of pages held, 0 to 1.", stats.kv_cache_usage),
            ("vllm:cpu_cache_usage_perc", "Share of host pages filled, 0 to 1.", host_usage),
            ("glm_jax:open_sequences", "Sequences that count as queued.", limiter.num_sequences),
        ]:
            yield self._sample(GaugeMetricFamily, name, description, value)

        missed = stats.prefix_cache_queries - stats.prefix_cache_hits
        for name, description, value in [
            ("vllm:prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
            ("vllm:generation_tokens", "Generated tokens.", stats.generation_tokens),
            ("vllm:num_preemptions", "Preemptions.", stats.preemptions),
            ("vllm:prefix_cache_queries", "Tokens looked up.", stats.prefix_cache_queries),
            ("vllm:prefix_cache_hits", "Tokens found on the device.", stats.prefix_cache_hits),
            ("vllm:external_prefix_cache_queries", "Tokens not found on the device.", missed),
            ("vllm:external_prefix_cache_hits", "Tokens found on the host.", stats.host_cache_hits),
            ("vllm:spec_decode_num_drafts", "Verify steps of all requests.", stats.num_drafts),
            ("vllm:spec_decode_num_draft_tokens", "Drafted tokens.", stats.num_draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Kept drafts.", stats.num_accepted_tokens),
            ("glm_jax:requests_refused", "Requests that met a full queue.", limiter.num_refused),
        ]:
            yield self._sample(CounterMetricFamily, name, description, value)

        accepted = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Kept drafts at each draft position.",
            labels=[*self._labels, "position"],
        )
        for position, count in enumerate(stats.accepted_per_position):
            accepted.add_metric([*self._labels.values(), str(position)], count)
        yield accepted

    def _sample(self, family: Any, name: str, description: str, value: float) -> Metric:
        metric = family(name, description, labels=list(self._labels))
        metric.add_metric(list(self._labels.values()), value)
        return metric

    def _histogram(self, name: str, description: str, buckets: list) -> prometheus_client.Histogram:
        histogram = prometheus_client.Histogram(
            f"vllm:{name}", description, self._labels, buckets=buckets, registry=self._registry
        )
        return histogram.labels(**self._labels)
