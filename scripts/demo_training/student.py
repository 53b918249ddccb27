"""What is trained: a small `GlmForCausalLM`, and a probe that is not exported."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from demo_training.batches import MAX_POSITIONS
from demo_training.words import CODE_NAMES
from glm_jax import GlmForCausalLM

VOCABULARY = 1024
LAYERS = 4  # The MTP layer comes after these.
CONFIG = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "max_position_embeddings": MAX_POSITIONS,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 1,
    "attention_bias": False,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "qk_head_dim": 128,
    "v_head_dim": 64,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 10_000, "rope_type": "default"},
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 64,
    "indexer_rope_interleave": True,
    "indexer_types": ["full", "shared", "full", "shared"],
    "index_share_for_mtp_iteration": True,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


class Student(nnx.Module):
    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)

        def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name.endswith("k_norm.bias"):
                return np.where(np.arange(shape[0]) < CONFIG["qk_rope_head_dim"], 0.5, 0)
            if len(shape) == 1:
                return np.full(shape, not name.endswith("bias"))
            if name.endswith("embed_tokens"):
                # Attending by position alone needs a constant input, and no projection has a bias.
                return 0.7 * rng.standard_normal(shape) + 0.4 * rng.standard_normal(shape[1])
            gain = 0.2 if name.endswith(("o_proj", "down_proj", "lm_head")) else 0.7
            return gain * shape[-1] ** -0.5 * rng.standard_normal(shape)

        self.glm = nnx.eval_shape(
            lambda: GlmForCausalLM.from_config(CONFIG, rngs=nnx.Rngs(0), param_dtype=jnp.float32)
        )
        self.name_probe = nnx.Param(jnp.zeros((len(CODE_NAMES), CONFIG["hidden_size"])))
        # On the host, so that nothing but the training step is compiled.
        for path, variable in nnx.to_flat_state(nnx.state(self)):
            name = ".".join(map(str, path)).removesuffix(".weight")
            variable.set_value(jax.device_put(initial(name, variable.shape).astype(np.float32)))
