"""A case's model in transformers: saved for the engine, and run with eager attention for the right answers."""

import itertools
import json

import safetensors.torch
import torch
import transformers

from tests.engines import images, indexer
from tests.engines.sglang.cases import FP8_SCALE, MODELS


def save(case, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.model, **MODELS[case.model] | case.sizes)
    model = _auto_class(case).from_config(images.gemma4(config) if "enable_multimodal" in case.options else config)
    # With experts of 0 the engine needs no MoE kernel. DeepSeek's drafter has them in the place of the model's MLP.
    left_out = "mlp.down_proj" if "num_nextn_predict_layers" in case.sizes else "experts.down_proj"
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("sinks"):
                weight.uniform_(3, 7)  # As large as a row's largest scores.
            elif name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores.
                weight.fill_(4 / len(weight) ** 0.5)
            elif left_out in name:
                weight.zero_()
            elif case.model.startswith("gemma") and name.endswith(("model.embed_tokens.weight", "model.norm.weight")):
                # With tied embeddings of the usual size, each token would only predict itself.
                weight.mul_(0.05) if weight.ndim == 2 else weight.fill_(20)
            elif name == "model.embed_tokens.weight":  # The first norm then changes little, and EAGLE has none.
                weight.div_(weight.square().mean(1, keepdim=True).sqrt())
            weight.copy_(weight.bfloat16())
    if "enable_multimodal" in case.options:
        images.mute_reserved(model)
    model.to(getattr(torch, case.dtype)).save_pretrained(folder)
    if "enable_multimodal" in case.options:
        images.complete(model.config, folder)
    if case.options.get("speculative_algorithm") == "EAGLE":
        (_save_mtp if case.model == "deepseek_v3" else _save_eagle)(model, folder / "eagle")
    if case.model == "llama4_text":
        _save_as_llama4(model, folder)
    if case.sparse:
        indexer.declare(folder)
    scales = {"0": dict.fromkeys(map(str, range(config.num_hidden_layers)), FP8_SCALE)}
    cache = {"dtype": "float8_e4m3fn", "scaling_factor": scales}
    (folder / "scales.json").write_text(json.dumps({"model_type": case.model, "kv_cache": cache}))


def _save_as_llama4(model, folder):
    """As its published checkpoints are, less the vision tower. The text model's own files move to a folder."""
    model.save_pretrained(folder / "text")
    names = ["Llama4ForConditionalGeneration"]
    transformers.Llama4Config(text_config=model.config, architectures=names).save_pretrained(folder)
    weights = {f"language_model.{name}": each for name, each in model.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def _save_eagle(model, folder):
    """A drafter with the target's layers, which gives the target's hidden states no weight."""
    weights = {name: each for name, each in model.model.state_dict().items() if name.startswith("layers.")}
    size = model.config.hidden_size
    weights |= {"fc.weight": torch.eye(size, 2 * size), "fc.bias": torch.zeros(size)}
    del weights["layers.0.input_layernorm.weight"]
    model.config.architectures = ["LlamaForCausalLMEagle"]
    model.config.save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def _save_mtp(model, folder):
    """The same for DeepSeek's own kind of drafter, which is one layer. Its experts are left out."""
    size, layer = model.config.hidden_size, model.model.layers[0].state_dict()
    weights = {name: each for name, each in layer.items() if not name.startswith("mlp.")}
    weights |= {f"{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    weights["eh_proj.weight"] = torch.eye(size, 2 * size)
    model.config.save_pretrained(folder)
    named = {f"model.layers.0.{name}": each for name, each in weights.items()}
    safetensors.torch.save_file(named, folder / "model.safetensors")


def _auto_class(case):
    return transformers.AutoModel if case.model == "bert" else transformers.AutoModelForCausalLM


def _fp8_attention(module, query, key, value, *args, **kwargs):
    from transformers.models.llama.modeling_llama import eager_attention_forward

    def stored(x):
        return ((x.float() / FP8_SCALE).clamp(-448, 448).to(torch.float8_e4m3fn).float() * FP8_SCALE).to(x.dtype)

    return eager_attention_forward(module, query, stored(key), stored(value), *args, **kwargs)


def load(case, folder, dtype, device):
    transformers.AttentionInterface.register("fp8_cache", _fp8_attention)
    transformers.AttentionMaskInterface.register("fp8_cache", transformers.masking_utils.eager_mask)
    attention = "fp8_cache" if "kv_cache_dtype" in case.options else "eager"
    if case.sparse:
        config = transformers.AutoConfig.for_model(case.model, **MODELS[case.model])
        options = {"config": config, "dtype": dtype, "attn_implementation": indexer.attention()}
        return transformers.DeepseekV3ForCausalLM.from_pretrained(folder, **options).to(device)
    folder = folder / "text" if case.model == "llama4_text" else folder
    experts = {"experts_implementation": "eager"} if case.model == "gpt_oss" else {}
    return _auto_class(case).from_pretrained(folder, dtype=dtype, attn_implementation=attention, **experts).to(device)


@torch.no_grad()
def continuations(model, prompts, tokens, pictures=()):
    """For each of the prompts' new tokens: its log-probability, the likeliest token, and how much likelier that is."""
    found = {"values": [], "tokens": [], "regrets": []}
    for prompt, new, own in itertools.zip_longest(prompts, tokens, pictures):
        ids = torch.tensor([prompt + new], device=model.device)
        logits = model(ids, **images.model_inputs(model, ids, own)).logits[0, len(prompt) - 1 : -1]
        logprobs = logits.float().log_softmax(-1)
        own, best = logprobs[range(len(new)), new], logprobs.max(-1)
        found["values"] += own.tolist()
        found["tokens"] += best.indices.tolist()
        found["regrets"] += (best.values - own).tolist()
    return found


def verifies(model, prompts, tokens, steps):
    """How many verify steps those tokens take if the model is its own drafter, which never sees the first token."""
    guesses, count = iter(continuations(model, [prompt[1:] for prompt in prompts], tokens)["tokens"]), 0
    for new in tokens:
        right, done = [next(guesses) == token for token in new], 1  # The prefill gives the first.
        while done < len(new):
            done, count = done + [*right[done : done + steps], False].index(False) + 1, count + 1
    return count


@torch.no_grad()
def tree_verifies(model, prompts, tokens, steps, topk, size):
    """The same for trees of `size` tokens."""
    count = 0
    for prompt, new in zip(prompts, tokens, strict=True):
        done = 1
        while done < len(new):
            paths = _tree(model, prompt[1:] + new[:done], steps, topk, size)
            done, count = done + 1 + sum(path == new[done : done + len(path)] for path in paths), count + 1
    return count


def _tree(model, context, steps, topk, size):
    """The likeliest paths of a beam search. As in SGLang, a row keeps its keys when the beams are ranked anew."""
    rows, beams, found = [context], [(1.0, [])], []
    for _ in range(steps):
        best = (
            model(torch.tensor(rows, device=model.device), logits_to_keep=1).logits[:, 0].float().softmax(-1).topk(topk)
        )
        level = [
            (score * chance, [*path, token])
            for (score, path), chances, own in zip(beams, best.values.tolist(), best.indices.tolist(), strict=True)
            for chance, token in zip(chances, own, strict=True)
        ]
        found, beams = found + level, sorted(level, reverse=True)[:topk]
        rows = [[*row, path[-1]] for row, (_, path) in zip(itertools.cycle(rows), beams)]
    return [path for _, path in sorted(found, reverse=True)[: size - 1]]


@torch.no_grad()
def embeddings(model, prompts):
    """Each prompt's first hidden state, scaled to length 1, which is how SGLang pools BERT."""
    states = [model(torch.tensor([prompt], device=model.device)).last_hidden_state[0, 0] for prompt in prompts]
    return {"values": torch.nn.functional.normalize(torch.stack(states).float()).flatten().tolist(), "tokens": []}
