"""transformers as the reference. This needs torch, and shares no code with our loader."""

import json

import numpy as np
import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, GlmMoeDsaConfig, GlmMoeDsaForCausalLM

CHUNK = 512  # transformers holds the indexer's scores for every head and pair of tokens.


def decode_matrix(parts):
    """Decodes one module's tensors, keyed by suffix, to float32."""
    weight = parts.get("weight", parts.get("weight_packed"))
    if weight.dtype == torch.uint8:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=weight.device)
        codes = torch.stack([weight & 15, weight >> 4], dim=-1).flatten(1)
        scales = parts["weight_scale"].float() * parts.get("weight_scale_2", 1)
        scales = scales / parts.get("weight_global_scale", 1)
        return torch.cat([magnitudes, -magnitudes])[codes.int()] * scales.repeat_interleave(16, 1)
    if "weight_scale_inv" in parts:
        scales = parts["weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
        return weight.float() * scales[: weight.shape[0], : weight.shape[1]]
    return weight.float() * parts.get("weight_scale", 1)


def load(folder, dtype=torch.float32, *, fp8_cache=False, device="cpu", decode=decode_matrix):
    """transformers' model with the decoded weights of `folder`, which it cannot load itself."""
    raw = json.loads((folder / "config.json").read_text())
    raw = {k: v for k, v in raw.items() if v is not None and k != "quantization_config"}
    config = GlmMoeDsaConfig(**raw, attn_implementation="sdpa", experts_implementation="eager")
    with torch.device("meta"):
        model = GlmMoeDsaForCausalLM(config)

    modules = {}
    for shard in folder.glob("*.safetensors"):
        for name, tensor in safetensors.torch.load_file(shard).items():
            module, suffix = name.rsplit(".", 1)
            modules.setdefault(module, {})[suffix] = tensor

    def matrix(module):
        return decode({key: part.to(device) for key, part in modules[module].items()}).to(dtype)

    state = {}
    for name, empty in model.state_dict().items():
        module, suffix = name.rsplit(".", 1)
        if module.endswith(".experts"):
            names = ("gate_proj", "up_proj") if suffix == "gate_up_proj" else (suffix,)
            state[name] = torch.empty(empty.shape, dtype=dtype, device=device)
            for expert, rows in enumerate(state[name]):
                rows.copy_(torch.cat([matrix(f"{module}.{expert}.{n}") for n in names]))
        elif suffix == "weight":
            state[name] = matrix(module)
        else:
            keeps_float32 = suffix == "e_score_correction_bias"
            state[name] = modules[module][suffix].to(device, None if keeps_float32 else dtype)
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    use_config_epsilon(model)
    if fp8_cache:
        _round_cache_to_fp8(model)
    return model.eval().requires_grad_(False)


def use_config_epsilon(model):
    """transformers leaves the two latent norms at 1e-6. vLLM and SGLang follow the config."""
    for layer in model.model.layers:
        for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
            norm.variance_epsilon = model.config.rms_norm_eps


def reverse_top_k(model):
    """Makes every indexer pick its worst positions."""
    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.weights_proj.weight.data.neg_()


class Sequence:
    """Feeds tokens to a model and records the log-probability of each; NaN for the first."""

    def __init__(self, model):
        self.model = model
        self.tokens, self.logprobs = [], []
        self.next_logprobs = torch.full((model.config.vocab_size,), torch.nan)
        self._cache = DynamicCache(config=model.config)

    @torch.no_grad()
    def extend(self, tokens):
        for start in range(0, len(tokens), CHUNK):
            chunk = [int(token) for token in tokens[start : start + CHUNK]]
            ids = torch.tensor([chunk], device=self.model.device)
            logits = self.model(ids, past_key_values=self._cache, use_cache=True).logits[0]
            rows = torch.cat([self.next_logprobs[None], logits.float().log_softmax(-1).cpu()])
            self.tokens += chunk
            self.logprobs += rows[range(len(chunk)), chunk].tolist()
            self.next_logprobs = rows[-1]
        return self


def logprobs(model, tokens):
    return np.array(Sequence(model).extend(tokens).logprobs, np.float32)


def _to_fp8(x, dim=-1):
    scale = x.float().abs().amax(dim, keepdim=True).clamp_min(1e-12) / 448
    return ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


class _RoundFirstMatmul(TorchFunctionMode):
    """The indexer's first matmul is that of its rotated queries and keys."""

    rounded = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.matmul and not self.rounded:
            self.rounded = True
            args = (_to_fp8(args[0]), _to_fp8(args[1], dim=-2))
        return func(*args, **(kwargs or {}))


def _round_cache_to_fp8(model):
    def with_rounding(forward):
        def rounded_forward(*args, **kwargs):
            with _RoundFirstMatmul() as mode:
                topk_indices = forward(*args, **kwargs)
            assert mode.rounded, "this version of transformers scores positions another way"
            return topk_indices

        return rounded_forward

    for layer in model.model.layers:
        attention = layer.self_attn
        attention.kv_a_layernorm.register_forward_hook(lambda _, __, latent: _to_fp8(latent))
        if attention.indexer is not None:
            attention.indexer.forward = with_rounding(attention.indexer.forward)
