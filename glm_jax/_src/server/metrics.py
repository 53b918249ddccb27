"""Prometheus metrics, under vLLM's names so that its dashboards and AIPerf read them."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from glm_jax._src.core.model_config import PAGE_SIZE
from glm_jax._src.engine.deltas import Delta, EngineStats
from glm_jax._src.engine.engine import Engine
from glm_jax._src.server.budget import Budget
from glm_jax._src.server.limiter import Limiter

# Fine steps of our own, and vLLM's edges too, so that an alert on one of its `le` values works.
_FINE = [step * 10.0**power for power in range(-3, 4) for step in (1, 1.5, 2, 3, 5, 7.5)]
_FIRST_TOKEN = [*_FINE, 0.04, 0.06, 0.08, 0.25, 2.5, 40, 80, 160, 640, 2560]
_PER_TOKEN = [*_FINE, 0.025, 0.075, 0.15, 0.3, 0.4, 2.5, 40, 80]
_REQUEST = [*_FINE, 0.3, 0.8, 2.5, 40, 60, 120, 240, 480, 960, 1920, 7680]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_NUM_STEP_BUCKETS = 15

_HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _FIRST_TOKEN),
    "inter_token_latency_seconds": ("Between two steps of one request.", _PER_TOKEN),
    "request_time_per_output_token_seconds": ("A request's mean time per token.", _PER_TOKEN),
    "request_queue_time_seconds": ("In the engine's queue.", _REQUEST),
    "request_prefill_time_seconds": ("From leaving the queue to the first token.", _REQUEST),
    "request_decode_time_seconds": ("From the first token to the last.", _REQUEST),
    "request_inference_time_seconds": ("From leaving the queue to the last token.", _REQUEST),
    "e2e_request_latency_seconds": ("From arrival to the last token.", _REQUEST),
    "request_prompt_tokens": ("Prompt length.", _TOKENS),
    "request_prefill_kv_computed_tokens": ("Prompt tokens that were not cached.", _TOKENS),
    "request_generation_tokens": ("Reply length.", _TOKENS),
    "request_max_num_generation_tokens": ("The longest reply among a prompt's choices.", _TOKENS),
    "request_params_max_tokens": ("The maximum that a request set.", _TOKENS),
    "request_params_n": ("Choices for a prompt.", (1, 2, 5, 10, 20)),
}


@dataclasses.dataclass(slots=True)
class SequenceTimes:
    """One sequence's progress, by `time.perf_counter`. 0 is not yet."""

    arrival: float
    queued: float = 0.0
    admitted: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    num_tokens: int = 0
    num_cached_tokens: int = 0
    finished: bool = False


class Metrics:
    def __init__(self, model: str, engine: Engine, limiter: Limiter, backlog: Budget) -> None:
        self._labels = {"model_name": model, "engine": "0"}
        self._engine, self._limiter, self._backlog = engine, limiter, backlog
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)
        self._histograms = {
            name: prometheus_client.Histogram(
                f"vllm:{name}",
                text,
                self._labels,
                buckets=sorted({*edges}),
                registry=self._registry,
            ).labels(**self._labels)
            for name, (text, edges) in _HISTOGRAMS.items()
        }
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

    def record_delta(self, times: SequenceTimes, delta: Delta, now: float) -> None:
        if times.first_token:
            self._observe(inter_token_latency_seconds=now - times.last_token)
        else:
            times.admitted, times.first_token = delta.admission_time, now
            times.num_cached_tokens = delta.num_cached_tokens
            self._observe(time_to_first_token_seconds=now - times.arrival)
        times.last_token = now
        times.num_tokens += len(delta.token_ids)

    def record_end(self, times: SequenceTimes, reason: str, num_prompt_tokens: int) -> None:
        self.finished[reason].inc()
        decode_time = times.last_token - times.first_token
        self._observe(
            request_queue_time_seconds=times.admitted - times.queued,
            request_prefill_time_seconds=times.first_token - times.admitted,
            request_decode_time_seconds=decode_time,
            request_inference_time_seconds=times.last_token - times.admitted,
            e2e_request_latency_seconds=times.last_token - times.arrival,
            request_prompt_tokens=num_prompt_tokens,
            request_prefill_kv_computed_tokens=num_prompt_tokens - times.num_cached_tokens,
            request_generation_tokens=times.num_tokens,
        )
        if times.num_tokens > 1:
            self._observe(
                request_time_per_output_token_seconds=decode_time / (times.num_tokens - 1)
            )

    def record_request(
        self, sequences: Sequence[SequenceTimes], n: int, max_tokens: int | None
    ) -> None:
        if max_tokens is not None:
            self._observe(request_params_max_tokens=max_tokens)
        for start in range(0, len(sequences), n):
            longest = max(times.num_tokens for times in sequences[start : start + n])
            self._observe(request_max_num_generation_tokens=longest, request_params_n=n)

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats, limiter, backlog = self._engine.stats(), self._limiter, self._backlog
        host_usage = stats.host_pages_used / max(stats.host_pages_total, 1)
        for name, description, value in [
            ("vllm:num_requests_running", "Requests in the batch.", stats.num_running),
            ("vllm:num_requests_waiting", "Requests waiting for room.", stats.num_waiting),
            ("vllm:kv_cache_usage_perc", "Share of pages held, 0 to 1.", stats.kv_cache_usage),
            ("vllm:cpu_cache_usage_perc", "Share of host pages filled, 0 to 1.", host_usage),
            ("vllm:kv_offload_cpu_cache_usage_perc", "Share of host pages filled.", host_usage),
            ("glm_jax:open_sequences", "Sequences that count as queued.", limiter.num_sequences),
            ("glm_jax:backlog_bytes", "Open requests' bodies and unsent output.", backlog.used),
        ]:
            yield self._sample(GaugeMetricFamily, name, description, value)

        missed = stats.prefix_cache_queries - stats.prefix_cache_hits
        cached = stats.prefix_cache_hits + stats.host_cache_hits
        for name, description, value in [
            ("vllm:prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
            ("vllm:prompt_tokens_cached", "Prompt tokens found in a cache.", cached),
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
            ("glm_jax:backlog_drops", "Requests that held too much.", backlog.num_dropped),
        ]:
            yield self._sample(CounterMetricFamily, name, description, value)

        yield from self._breakdowns(stats)
        yield self._step_sizes(stats)
        yield self._cache_config(stats)

    def _breakdowns(self, stats: EngineStats) -> Iterator[Metric]:
        """The metrics that have one more label."""
        on_device, on_host = stats.prefix_cache_hits, stats.host_cache_hits
        sources = {
            "local_compute": stats.prompt_tokens - on_device - on_host,
            "local_cache_hit": on_device,
            "external_kv_transfer": on_host,
        }
        positions = {str(i): count for i, count in enumerate(stats.accepted_per_position)}
        tiers = {"device": on_device, "host": on_host}
        reasons = {"capacity": stats.num_waiting, "deferred": 0}
        # Without this one, vLLM's status board shows a server as down.
        states = {"awake": 1, "weights_offloaded": 0, "discard_all": 0}
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for family, name, label, values in [
            (counter, "spec_decode_num_accepted_tokens_per_pos", "position", positions),
            (counter, "prompt_tokens_by_source", "source", sources),
            (counter, "prompt_tokens_cached_by_source", "source", tiers),
            (gauge, "num_requests_waiting_by_reason", "reason", reasons),
            (gauge, "engine_sleep_state", "sleep_state", states),
        ]:
            metric = family(f"vllm:{name}", f"For each {label}.", labels=[*self._labels, label])
            for key, value in values.items():
                metric.add_metric([*self._labels.values(), key], value)
            yield metric

    def _step_sizes(self, stats: EngineStats) -> Metric:
        metric = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "Tokens in a step.", labels=list(self._labels)
        )
        counts = list(itertools.accumulate(stats.steps_by_size))
        buckets = [(str(2.0**i), counts[i]) for i in range(_NUM_STEP_BUCKETS)]
        metric.add_metric(
            [*self._labels.values()], [*buckets, ("+Inf", counts[-1])], stats.step_tokens
        )
        return metric

    def _cache_config(self, stats: EngineStats) -> Metric:
        config = self._engine.config
        labels = self._labels | {
            "block_size": str(PAGE_SIZE),
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": str(config.enable_prefix_caching),
            "gpu_memory_utilization": str(config.gpu_memory_utilization),
            "num_gpu_blocks": str(stats.pages_total),
            "num_cpu_blocks": str(stats.host_pages_total),
        }
        metric = GaugeMetricFamily("vllm:cache_config_info", "The cache.", labels=list(labels))
        metric.add_metric(list(labels.values()), 1)
        return metric

    def _sample(self, family: Any, name: str, description: str, value: float) -> Metric:
        metric = family(name, description, labels=list(self._labels))
        metric.add_metric(list(self._labels.values()), value)
        return metric

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)
