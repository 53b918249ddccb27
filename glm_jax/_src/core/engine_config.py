"""Engine settings. Each field is a keyword of `LLM` and, with dashes, a flag of the CLI."""

import dataclasses
import math
from typing import Any, Literal, get_args, get_origin

from glm_jax._src.core.errors import ConfigError

MAX_SPECULATIVE_TOKENS = 5
GIB = 2**30

DenseWeightDtype = Literal["auto", "bfloat16", "fp8"]
KernelChoice = Literal["auto", "portable"]


@dataclasses.dataclass(frozen=True)
class EngineConfig:
    """What the user asked for. None leaves the choice to the engine: see `Runner.sizes`."""

    model: str | None = None
    tensor_parallel_size: Literal[1, 2, 4, 8] = 1
    pipeline_parallel_size: int = 1
    share_gpu: bool = False
    single_rank: bool = False
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501

    moe_finalize: Literal["auto", "fused", "unfused"] = "auto"
    disable_custom_all_reduce: bool = False
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8"] = "auto"
    dense_weight_dtype: DenseWeightDtype = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    # For a Hugging Face id: a branch, tag or commit, and another cache folder than HF_HOME's.
    revision: str | None = None
    download_dir: str | None = None

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    long_prefill_token_threshold: int = 0
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float = 0.92

    num_speculative_tokens: int | None = None
    synthetic_acceptance_length: float | None = None
    enable_prefix_caching: bool = True
    kv_offloading_size: float = 0.0
    # Seeds the draw of a seed for each request that brings none.
    seed: int | None = None
    # Takes precedence over the checkpoint's generation_config.json.
    override_generation_config: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    # Layers whose entering residual stream is returned with each request. The one after the last
    # stands for the final state, after its norm.
    aux_hidden_state_layers: tuple[int, ...] = ()
    enable_return_routed_experts: bool = False
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    kernels: KernelChoice = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "aux_hidden_state_layers", tuple(self.aux_hidden_state_layers))
        for field in dataclasses.fields(self):
            choices = get_args(field.type)
            if get_origin(field.type) is Literal and getattr(self, field.name) not in choices:
                self._refuse(field.name, "one of " + ", ".join(map(str, choices)))
        for name in (
            "pipeline_parallel_size",
            "nnodes",
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "kv_cache_tokens",
        ):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                self._refuse(name, "a whole number of at least 1")
        threshold = self.long_prefill_token_threshold
        if not isinstance(threshold, int) or threshold < 0:
            self._refuse("long_prefill_token_threshold", "a whole number of at least 0")
        if self.node_rank not in range(self.nnodes):
            self._refuse("node_rank", f"from 0 to {self.nnodes - 1}")
        if not 0 < self.gpu_memory_utilization <= 1:
            self._refuse("gpu_memory_utilization", "above 0 and at most 1")
        if not 0 <= self.kv_offloading_size < math.inf:
            self._refuse("kv_offloading_size", "0 or more GiB")
        if self.num_speculative_tokens not in (None, *range(MAX_SPECULATIVE_TOKENS + 1)):
            self._refuse("num_speculative_tokens", f"from 0 to {MAX_SPECULATIVE_TOKENS}")
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.enable_return_routed_experts and self.kv_offloading_size:
            raise ConfigError(
                "enable_return_routed_experts cannot be combined with kv_offloading_size: pages on "
                "the host keep no routes"
            )
        if self.moe_finalize == "fused" and self.disable_custom_all_reduce:
            raise ConfigError(
                "--moe-finalize fused needs the workspace that --disable-custom-all-reduce "
                "turns off"
            )
        if self.single_rank and (
            self.share_gpu or self.pipeline_parallel_size > 1 or self.nnodes > 1
        ):
            raise ConfigError(
                "--single-rank runs one rank alone; it cannot be combined with --share-gpu, "
                "--pipeline-parallel-size or --nnodes"
            )

    def _refuse(self, name: str, expected: str) -> None:
        flag = "--" + name.replace("_", "-")
        raise ConfigError(f"{flag} must be {expected}, not {getattr(self, name)!r}")
