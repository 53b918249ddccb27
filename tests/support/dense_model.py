"""The model and its MTP layer in float64 numpy: expanded heads, no cache, no pages, no ranks.

transformers drops the MTP layer, so this stands in for it. It shares no code with the product.
"""

import numpy as np


class DenseModel:
    def __init__(self, config, tensors):
        """`tensors` are those of an unquantized checkpoint."""
        self.config = config
        self.tensors = {name: value.astype(np.float64) for name, value in tensors.items()}
        self.mtp = f"model.layers.{config['num_hidden_layers']}."

    def hidden(self, token_ids):
        """The state after the final norm, for every position."""
        h, chosen = self.tensors["model.embed_tokens.weight"][token_ids], None
        for layer, kind in enumerate(self.config["indexer_types"]):
            h, chosen = self._layer(f"model.layers.{layer}.", h, None if kind == "full" else chosen)
        return self._norm("model.norm", h)

    def logits(self, token_ids):
        return self._project("lm_head", self.hidden(token_ids))

    def draft_logits(self, token_ids, drafts, feed_normed=True):
        """Logits of each draft that follows `token_ids`, whose last was just sampled."""
        following, hidden = list(token_ids[1:]), self.hidden(token_ids[:-1])
        chosen, logits = None, []
        for _ in range(drafts):
            embedded = self.tensors["model.embed_tokens.weight"][following]
            embedded[0] = 0
            pair = [
                self._norm(self.mtp + "enorm", embedded),
                self._norm(self.mtp + "hnorm", hidden),
            ]
            joined = self._project(self.mtp + "eh_proj", np.hstack(pair))
            h, chosen = self._layer(self.mtp, joined, chosen)
            normed = self._norm(self.mtp + "shared_head.norm", h)
            logits.append(self._project("lm_head", normed[-1]))
            following.append(logits[-1].argmax())
            hidden = np.vstack([hidden, (normed if feed_normed else h)[-1]])
            if self.config["index_share_for_mtp_iteration"]:
                chosen = np.pad(np.vstack([chosen, chosen[-1]]), ((0, 0), (0, 1)))
            else:
                chosen = None
        return np.stack(logits)

    def _layer(self, at, h, chosen):
        x = self._norm(at + "input_layernorm", h)
        attended, chosen = self._attention(at + "self_attn.", x, chosen)
        h = h + attended
        x = self._norm(at + "post_attention_layernorm", h)
        is_moe = at + "mlp.gate.weight" in self.tensors
        return h + (self._moe if is_moe else self._mlp)(at + "mlp.", x), chosen

    def _attention(self, at, x, chosen):
        heads, nope = self.config["num_attention_heads"], self.config["qk_nope_head_dim"]
        cq = self._norm(at + "q_a_layernorm", self._project(at + "q_a_proj", x))
        q = self._project(at + "q_b_proj", cq).reshape(len(x), heads, -1)
        down = self._project(at + "kv_a_proj_with_mqa", x)
        latent, key_rope = np.split(down, [self.config["kv_lora_rank"]], -1)
        up = self._project(at + "kv_b_proj", self._norm(at + "kv_a_layernorm", latent))
        key, value = np.split(up.reshape(len(x), heads, -1), [nope], -1)
        scores = np.einsum("thd,shd->hts", q[..., :nope], key)
        scores += np.einsum("thd,sd->hts", self._rope(q[..., nope:]), self._rope(key_rope))
        if chosen is None:
            chosen = self._choose(at + "indexer.", x, cq)
        weights = np.exp(np.where(chosen, scores / np.sqrt(q.shape[-1]), -np.inf))
        mixed = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), value)
        return self._project(at + "o_proj", mixed.reshape(len(x), -1)), chosen

    def _choose(self, at, x, cq):
        q = self._project(at + "wq_b", cq).reshape(len(x), self.config["index_n_heads"], -1)
        k = self._project(at + "wk", x)
        k = (k - k.mean(-1, keepdims=True)) / np.sqrt(k.var(-1, keepdims=True) + 1e-6)
        k = k * self.tensors[at + "k_norm.weight"] + self.tensors[at + "k_norm.bias"]
        matches = np.maximum(np.einsum("thd,sd->ths", self._rope(q), self._rope(k)), 0)
        scores = np.einsum("th,ths->ts", self._project(at + "weights_proj", x), matches)
        causal = np.tri(len(x), dtype=bool)
        order = np.argsort(np.where(causal, -scores, np.inf), kind="stable")
        return causal & (order.argsort() < self.config["index_topk"])

    def _rope(self, x):
        """Turns adjacent pairs of the first rotary dimensions."""
        width, theta = self.config["qk_rope_head_dim"], self.config["rope_parameters"]["rope_theta"]
        angles = np.outer(np.arange(len(x)), theta ** -(np.arange(0, width, 2) / width))
        turns = np.exp(1j * angles).reshape(len(x), *[1] * (x.ndim - 2), -1)
        turned = np.ascontiguousarray(x[..., :width]).view(np.complex128) * turns
        return np.concatenate([turned.view(np.float64), x[..., width:]], -1)

    def _moe(self, at, x):
        scores = 1 / (1 + np.exp(-self._project(at + "gate", x)))
        order = np.argsort(-scores - self.tensors[at + "gate.e_score_correction_bias"])
        weights = scores * (order.argsort() < self.config["num_experts_per_tok"])
        weights *= self.config["routed_scaling_factor"] / weights.sum(-1, keepdims=True)
        routed = [w[:, None] * self._mlp(f"{at}experts.{e}.", x) for e, w in enumerate(weights.T)]
        return sum(routed) + self._mlp(at + "shared_experts.", x)

    def _mlp(self, at, x):
        gate, up = self._project(at + "gate_proj", x), self._project(at + "up_proj", x)
        return self._project(at + "down_proj", gate / (1 + np.exp(-gate)) * up)

    def _project(self, name, x):
        return x @ self.tensors[name + ".weight"].T

    def _norm(self, name, x):
        mean_square = (x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]
        return x / np.sqrt(mean_square) * self.tensors[name + ".weight"]
