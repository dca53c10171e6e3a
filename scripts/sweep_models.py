"""Checks `attnhub explain --model` on every family in transformers: `python scripts/sweep_models.py [FAMILY ...]`.

Each family is built small, with real weights, and runs a prompt that is longer than its windows. Every call of its own
eager attention must give what attnhub's oracle gives for a layer that `explain` listed, and the counts must agree. A
layer that is said not to run must differ from the oracle. That is checked with transformers, and with it hidden.

Without transformers, a family in `families.KNOWN` must also give the same answer at its full size, and when keys that
older files lack are left out. Exit status 1 means that some answer was wrong without saying that it was assumed.
"""

import argparse
import contextlib
import inspect
import io
import json
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import tiny_models
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import attnhub
from attnhub.cli import main
from attnhub.models import families
from attnhub.models.trace import build

PROMPT, TARGET = 40, 24
OPTIONS = ("causal", "scale", "sliding_window", "window_size", "attention_chunk", "softcap")
# Settings under which a family's attention changes, though its default config does not have them.
VARIANTS: dict[str, list[dict[str, Any]]] = {
    "bamba": [{"attn_layer_indices": [1, 3]}],
    "bert": [{"is_decoder": True}],
    "deepseek_v3": [{"rope_parameters": {"rope_type": "yarn", "factor": 40.0, "mscale_all_dim": 1.0, "mscale": 1.0}}],
    "falcon": [
        {"alibi": True, "multi_query": False, "num_kv_heads": 4},
        {"new_decoder_architecture": True, "num_kv_heads": 2},
    ],
    "gemma2": [{"query_pre_attn_scalar": 144}],
    "gemma3_text": [{"use_bidirectional_attention": True}, {"attn_logit_softcapping": 5.0}],
    "gemma4_text": [{"use_bidirectional_attention": "all"}],
    "gpt2": [{"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}],
    "gpt_neo": [
        {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "attention_layers": ["global", "local"] * 2}
    ],
    "minimax_m3_vl_text": [
        {
            "layer_types": ["full_attention", "minimax_m3_sparse"] * 30,
            "index_block_size": 2,
            "index_n_heads": 2,
            "index_topk_blocks": 3,
        }
    ],
    **{
        family: [{"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 3, "layer_types": None}]
        for family in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen2_vl_text", "smollm3")
    },
    **{family: [{"sliding_window": 12}] for family in ("phi3", "phimoe", "mixtral", "starcoder2", "ministral3")},
}


@dataclass
class Call:
    """One layer's attention as the model computed it. The tensors are `[heads, tokens, size]`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    module: Any = None
    sinks: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    lists: torch.Tensor | None = None  # The keys, or blocks of keys, that it chose.
    block_size: int = 1
    has_spans: bool = False


class Answer(NamedTuple):
    status: int
    data: dict[str, Any]

    @property
    def assumed(self) -> bool:
        notes = self.data.get("notes", ())
        return any("assumed" in note and not note.startswith("The config") for note in notes)


def explain(values: dict[str, Any], hidden: bool) -> Answer:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        (Path(folder) / "config.json").write_text(json.dumps(values))
        if hidden:
            stack.callback(sys.modules.__setitem__, "transformers", sys.modules["transformers"])
            sys.modules["transformers"] = None  # type: ignore[assignment]
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        status = main(["explain", "--model", folder, "--device", "cpu", "--json"])
    return Answer(status, json.loads(out.getvalue()))


def _is_number(value: Any) -> bool:
    return torch.as_tensor(value).ndim == 0 and float(value) > 0


class Spy(TorchDispatchMode):
    """Collects calls: from the eager function where a model has one, and else from a product and its softmax."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._inside = False
        self._factors: tuple[torch.Tensor, ...] = ()
        self._scaled: dict[int, float] = {}  # By size. Some models scale their queries before the product.

    def wrap(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> Any:
            # Scores of a few units, which fresh weights do not give, make every option count.
            size = (6 / (options.get("scaling") or query.shape[-1] ** -0.5) / query.shape[-1] ** 0.5) ** 0.5
            q, k, v = torch.randn_like(query) * size, torch.randn_like(key) * size, torch.randn_like(value)
            self._inside = True
            out = eager(module, q, k, v, attention_mask, **options)
            self._inside = False
            sinks = next((options[name] for name in ("s_aux", "sinks") if options.get(name) is not None), None)
            if query.shape[1] != PROMPT:  # Else it mixes each token's own states.
                self.calls.append(Call(q[0], k[0], v[0], out[0][0].transpose(0, 1), module, sinks, attention_mask))
                if (blocks := options.get("block_indices")) is not None:
                    self.calls[-1].lists = blocks[0].transpose(0, 1).contiguous()
                    self.calls[-1].block_size = module.config.index_block_size
                elif options.get("indices") is not None:
                    self.calls[-1].lists = options["indices"][0]
            return out

        return attend

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op in (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default):
            self._factors = args[-2:]
        elif op in (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor) and _is_number(args[1]):
            factor = float(args[1]) ** (1 if op is torch.ops.aten.mul.Tensor else -1)
            self._scaled |= {result.numel(): factor} if not self._factors and factor < 0.5 else {}
        elif op is torch.ops.aten._softmax.default and self._factors and not self._inside:
            q, k = self._factors[0], self._factors[1].transpose(1, 2)
            if result.shape[-2:] == (q.shape[1], k.shape[1]) and result.numel() == q.shape[:2].numel() * k.shape[1]:
                q, v = q / self._scaled.get(q.numel(), 1), torch.randn_like(k)
                self.calls.append(Call(q, k, v, result.reshape(len(q), *result.shape[-2:]) @ v))
            self._factors, self._scaled = (), {}
        elif op in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default):
            self._factors = ()
        return result


def _run(model: Any, **inputs: Any) -> list[Call]:
    spy = Spy()
    eager = mock.patch.object(transformers.AttentionInterface, "get_interface", lambda _, name, own: spy.wrap(own))
    with eager, torch.no_grad(), spy:
        model(**inputs)
    return spy.calls


def observe(model: Any) -> list[Call]:
    takes, config = inspect.signature(model.forward).parameters, model.config
    inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in takes else {}
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(3, 20, (1, TARGET))
    if "cross_attention_states" in takes:
        inputs["cross_attention_states"] = torch.randn(1, TARGET, config.get_text_config().hidden_size)
    if "input_ids" in takes:
        inputs["input_ids"] = torch.randint(3, 20, (1, PROMPT))
        inputs |= {"attention_mask": torch.ones(1, PROMPT, dtype=torch.long)} if "attention_mask" in takes else {}
    elif model.main_input_name == "pixel_values" and config.image_size <= 512:
        inputs["pixel_values"] = torch.randn(1, config.num_channels, config.image_size, config.image_size)
    elif model.main_input_name == "input_features":
        inputs["input_features"] = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    else:
        inputs["input_values"] = torch.randn(1, 12_000)
    calls = _run(model, **inputs)
    for name in ("token_type_ids", "mm_token_type_ids") if "input_ids" in takes else ():
        with contextlib.suppress(Exception):  # Some models take these only beside an image.
            typed = _run(model, **inputs, **{name: (torch.arange(PROMPT)[None] // 8 == 1).long()})
            for call, other in zip(calls, typed, strict=True):
                if call.mask is not None and call.mask.ndim == 4:
                    call.has_spans |= bool(((other.mask == 0) & (call.mask < -1e3)).any())
    return calls


def _alibi_slopes(heads: int) -> torch.Tensor:
    """The paper's, for a number of heads that is a power of two."""
    return 2 ** (-8 * torch.arange(1, heads + 1) / heads)


def _has_shape(call: Call, spec: dict[str, Any]) -> bool:
    sizes = len(call.q), call.q.shape[2], call.v.shape[2]
    kv_heads = len(call.k) if call.module else len(call.k.unique(dim=0))
    return (*sizes, kv_heads) == (spec["q_heads"], spec["head_dim"], spec["value_dim"], spec["kv_heads"])


def _computes(call: Call, spec: dict[str, Any], sparse: bool = False) -> bool:
    """Whether the oracle, given this spec, returns what the model did."""
    if spec["sinks"] != (call.sinks is not None) or (spec["sinks"] and call.sinks.numel() != len(call.q)):
        return False
    q, k, v = (x.transpose(0, 1).float().contiguous() for x in (call.q, call.k, call.v))
    options = {name: spec[name] for name in OPTIONS} | {"backend": "reference"}
    options |= {"sinks": call.sinks.detach().flatten().float()} if spec["sinks"] else {}
    # Falcon adds its slopes before scaling the scores. Which slopes to pass is no part of a layer's description.
    gains = (1, q.shape[2] ** -0.5) if spec["alibi"] else (None,)
    batch = attnhub.Batch.ragged(q_lens=[len(q)], kv_lens=[len(k)])
    if sparse:
        options = {name: options.get(name) for name in ("scale", "softcap", "sinks", "backend")}
        out = attnhub.sparse(q, k, v, call.lists, batch=batch, block_size=call.block_size, **options)
        return torch.allclose(out, call.out.transpose(0, 1).float(), atol=1e-3)
    return any(
        torch.allclose(
            attnhub.prefill(q, k, v, batch, alibi_slopes=gain and gain * _alibi_slopes(q.shape[1]), **options),
            call.out.transpose(0, 1).float(),
            atol=3e-2 if gain else 1e-3,  # Models round their slopes to 16 bits.
        )
        for gain in gains
    )


def _fits(call: Call, layer: dict[str, Any]) -> bool:
    spec = layer["spec"]
    if not _has_shape(call, spec) or ("cross" in layer["name"] and call.q.shape[1] == call.k.shape[1]):
        return False
    if "cannot run" in layer["note"]:
        return max(spec["head_dim"], spec["value_dim"]) > 1024 or not _computes(call, spec)
    if "attnhub.sparse" in layer["note"]:  # Older releases give eager attention no lists.
        return not _computes(call, spec) if call.lists is None else _computes(call, spec, sparse=True)
    is_cross = call.q.shape[1] != call.k.shape[1]
    spans = "key_ranges" in layer["note"]
    return _computes(call, spec) and spans == call.has_spans and not (is_cross and "encoder" in layer["name"])


def faults(answer: Answer, calls: list[Call]) -> Iterator[str]:
    """How an answer differs from what the model did."""
    layers = answer.data["layers"]
    left = {layer["name"]: layer["count"] or math.inf for layer in layers if layer["prefill"]}
    repeats = any("more than once" in note for note in answer.data["notes"])
    calls = [call for at, call in enumerate(calls) if not (repeats and at and calls[at - 1].module is call.module)]
    # A layer that cannot run fits any call of its shape that differs from the oracle, so those are tried last.
    order = sorted(layers, key=lambda layer: "cannot run" in layer["note"] or "sparse" in layer["name"])
    for index, call in enumerate(calls):
        name = next((each["name"] for each in order if left.get(each["name"]) and _fits(call, each)), None)
        if name is None:
            yield f"call {index}, of q {tuple(call.q.shape)} and k {tuple(call.k.shape)}, fits no layer"
            return
        left[name] -= 1
    if any(0 < count < math.inf for count in left.values()) or not calls:
        yield f"layers that were never called: {left}"
    rows = Counter(
        (call.module.kv_a_proj_with_mqa.out_features, call.module.kv_b_proj.in_features)
        for call in calls
        if hasattr(call.module, "kv_a_proj_with_mqa")
    )
    for layer in layers:
        if not layer["prefill"] and rows:
            rows[layer["spec"]["head_dim"], layer["spec"]["value_dim"]] -= layer["count"]
    if any(rows.values()):
        yield f"cached rows of MLA that differ: {rows}"
    if (answer.status == 0) == any("cannot run" in layer["note"] for layer in layers):
        yield f"exit status {answer.status}"


def _cause(answer: Answer) -> str:
    return answer.data.get("error", "").partition(": ")[2].partition(", and ")[0].rpartition("understand ")[2]


def verdict(answer: Answer, calls: list[Call]) -> tuple[str, str]:
    if "error" in answer.data:
        says_none = "softmax attention" in answer.data["error"]
        if answer.status != 2 or (says_none and calls):
            return "WRONG", answer.data["error"]
        return ("right", "") if says_none else ("refused", _cause(answer))
    fault = "; ".join(faults(answer, calls))
    if answer.assumed:
        return "assumed wrongly" if fault else "assumed rightly", fault
    return "WRONG" if fault else "right", fault


def _without(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {
        name: _without(each, key) if isinstance(each, dict) else each for name, each in values.items() if name != key
    }


def _described(answer: Answer) -> object:
    return [(layer["name"], layer["count"], layer["spec"], layer["note"]) for layer in answer.data["layers"]]


def full_size(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Compare the reader of keys with the model's calls."""
    for key in ("", "layer_types", "head_dim", "num_key_value_heads", "sliding_window"):
        if (changed := _without(values, key)) != values or not key:
            traced, read = explain(changed, hidden=False), explain(changed, hidden=True)
            no_kv_heads = key == "num_key_value_heads" and "no number of KV heads" in str(read.data)
            if "error" in read.data or read.assumed or no_kv_heads:
                yield "refused" if "error" in read.data else "assumed", f"without {key}: {_cause(read)}"
            elif any("are those that" in note for note in traced.data.get("notes", ())):
                yield ("right", "") if _described(traced) == _described(read) else ("WRONG", f"without {key}")


def check(family: str) -> Iterator[tuple[str, str, str]]:
    """Yield how the config was read, the verdict, and its details."""
    try:
        default = tiny_models.default_config(family)
    except Exception:
        yield "family", "has no default config", ""
        return
    for changes in ({}, *VARIANTS.get(family, ())):
        failures: list[str] = []
        for values, model in tiny_models.candidates(default | changes, failures):
            try:
                calls = observe(model)
            except Exception as error:
                failures.append(repr(error))
                continue
            yield "family", "variant built" if changes else "built", ""
            for how, hidden in (("with transformers", False), ("without", True)):
                outcome, detail = verdict(explain(values, hidden), calls)
                yield how, outcome, f"{changes or ''} {detail}".strip()
            break
        else:
            yield "family", "variant not built" if changes else "not built", failures[0] if failures else "no model"
    if family.removesuffix("_text") in families.KNOWN:
        yield from (("at full size", *each) for each in full_size(default))


def sweep(names: list[str]) -> int:
    totals: Counter[tuple[str, str]] = Counter()
    for family in names:
        torch.manual_seed(0)
        with build.offline():
            for how, outcome, detail in check(family):
                totals[how, outcome] += 1
                if outcome not in ("right", "built", "variant built"):
                    print(f"{family}, {how}: {outcome}. {detail}"[:240], flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for (how, outcome), count in sorted(totals.items()):
        print(f"{count:5}  {how}: {outcome}")
    return int(any(outcome == "WRONG" for _, outcome in totals))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="values of model_type (default: all)")
    sys.exit(sweep(parser.parse_args().families or sorted(transformers.CONFIG_MAPPING.keys())))
