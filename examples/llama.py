"""A Llama-style decoder over a paged KV cache, for `serve.py`. It sees one flat row of tokens from all sequences."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear, rms_norm, silu

import attnhub


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    output: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


class Llama:
    """`config` and `weights` are a transformers config's `to_dict()` and model's `state_dict()`, or random weights."""

    def __init__(
        self,
        config: Mapping[str, Any],
        device: torch.device | str,
        dtype: torch.dtype,
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        plain = config.get("model_type", "llama") == "llama" and config.get("hidden_act", "silu") == "silu"
        biased = config.get("attention_bias") or config.get("mlp_bias")
        if not plain or biased or rope.get("rope_type", rope.get("type", "default")) != "default":
            raise ValueError("this example runs Llama models with SiLU, no biases and unscaled RoPE")
        self.device, self.dtype = torch.device(device), dtype
        self.theta, self.eps = rope.get("rope_theta") or config.get("rope_theta", 1e4), config.get("rms_norm_eps", 1e-6)
        hidden, inner, self.vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
        self.q_heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.q_heads
        self.head_dim = config.get("head_dim") or hidden // self.q_heads
        q_size, kv_size = self.q_heads * self.head_dim, self.kv_heads * self.head_dim

        def load(name: str, *shape: int) -> torch.Tensor:
            if weights is not None:
                return weights[f"{name}.weight"].detach().to(device, dtype)
            weight = torch.ones(shape, device=device, dtype=dtype)
            return weight if len(shape) == 1 else weight.normal_(std=shape[1] ** -0.5)

        def load_layer(at: str) -> Layer:
            qkv = zip("qkv", (q_size, kv_size, kv_size), strict=True)
            return Layer(
                load(f"{at}.input_layernorm", hidden),
                torch.cat([load(f"{at}.self_attn.{name}_proj", size, hidden) for name, size in qkv]),
                load(f"{at}.self_attn.o_proj", hidden, q_size),
                load(f"{at}.post_attention_layernorm", hidden),
                torch.cat([load(f"{at}.mlp.{name}_proj", inner, hidden) for name in ("gate", "up")]),
                load(f"{at}.mlp.down_proj", hidden, inner),
            )

        self.embedding = load("model.embed_tokens", self.vocab, hidden)
        self.layers = [load_layer(f"model.layers.{i}") for i in range(config["num_hidden_layers"])]
        self.norm = load("model.norm", hidden)
        self.head = self.embedding if config.get("tie_word_embeddings") else load("lm_head", self.vocab, hidden)

    def allocate(self, pages: int, page_size: int, max_len: int) -> None:
        """Make each layer's K and V cache, and the RoPE tables."""
        shape = (2, pages, page_size, self.kv_heads, self.head_dim)
        self.caches = [torch.empty(shape, device=self.device, dtype=self.dtype).unbind() for _ in self.layers]
        frequencies = 1 / self.theta ** (torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(max_len), frequencies).to(self.device)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(
        self, plan: attnhub.Plan, tokens: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor
    ) -> torch.Tensor:
        """Write the tokens' keys and values to `slots`, attend as `plan` says, and return `[tokens, hidden]`."""
        x = self.embedding[tokens]
        for layer, (k_cache, v_cache) in zip(self.layers, self.caches, strict=True):
            heads = linear(self._norm(x, layer.attention_norm), layer.qkv).unflatten(1, (-1, self.head_dim))
            q, k, v = heads.split_with_sizes([self.q_heads, self.kv_heads, self.kv_heads], dim=1)
            q = attnhub.rope_write(q, k, v, k_cache, v_cache, positions, slots, self.cos, self.sin)
            x = x + linear(plan.run(q, k_cache, v_cache).flatten(1), layer.output)
            gate, up = linear(self._norm(x, layer.mlp_norm), layer.gate_up).chunk(2, dim=1)
            x = x + linear(silu(gate) * up, layer.down)
        return x

    def greedy(self, x: torch.Tensor) -> torch.Tensor:
        """The likeliest next token after each row of `forward`'s result."""
        return linear(self._norm(x, self.norm), self.head).argmax(1)

    def _norm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, weight.shape, weight, self.eps)
