"""The model inside the stand-in for vLLM, which samples and scores with plain transformers."""

import base64
import copy
from pathlib import Path

import msgpack
import peft
import torch
import transformers
from safetensors.torch import load_file


class Engine:
    """A model with its adapters, which answers requests to /inference/v1/generate."""

    def __init__(self, name, dtype, context):
        config = transformers.AutoConfig.from_pretrained(name)
        kind = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
        self.auto_class = getattr(transformers, f"AutoModelFor{kind}")
        self.model = self.auto_class.from_pretrained(name, dtype=getattr(torch, dtype))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.context, self.adapters, self.label = context, {}, "default"

    def load_adapter(self, name, path):
        """Keep a copy of the model with this adapter."""
        self.adapters[name] = peft.PeftModel.from_pretrained(copy.deepcopy(self.model), path), path

    def reload(self, path):
        """Replace the weights by those in a folder's files, which have their names as stored."""
        stored = {k: v for f in Path(path).glob("*.safetensors") for k, v in load_file(f).items()}
        settings = {"config": self.model.config, "state_dict": stored, "dtype": self.model.dtype}
        self.model = type(self.model).from_pretrained(None, **settings)

    @torch.no_grad()
    def generate(self, request):
        """Return the reply to one request."""
        model = self.adapters[request["model"]][0] if request.get("model") else self.model
        prompt, settings = request["token_ids"], request["sampling_params"]
        reply = {"prompt_token_ids": prompt if request.get("return_token_ids") else None}
        choices = self._choices(model, request, settings)
        if wanted := settings.get("logprob_token_ids"):
            log_probs = self._logits(model, request, [[]])[0, -1].log_softmax(-1)
            tokens = [*dict.fromkeys(choices[0]["token_ids"] + wanted)][: settings["logprobs"]]
            candidates = [{"token_id": x, "logprob": float(log_probs[x])} for x in tokens]
            choices[0]["logprobs"]["content"][0]["top_logprobs"] = candidates
        return reply | {"choices": choices}

    def _choices(self, model, request, settings):
        count, generator = settings.get("n", 1), torch.Generator()
        generator.manual_seed(settings.get("seed", 0))
        written, log_probs, ends = torch.zeros(count, 0).long(), [], {}
        limit = min(settings["max_tokens"], self.context - len(request["token_ids"]))
        while written.shape[1] < limit and len(ends) < count:
            logits = self._logits(model, request, written.tolist())[:, -1]
            processed = _processed(logits, written, settings).log_softmax(-1)
            chosen = torch.multinomial(processed.exp(), 1, generator=generator)
            chosen = chosen if settings.get("temperature", 1) else processed.argmax(-1, True)
            written = torch.cat([written, chosen], 1)
            log_probs.append(processed.gather(1, chosen))
            for row, tokens in enumerate(written.tolist()):
                if self._stops(tokens, settings):
                    ends.setdefault(row, len(tokens))
        return [
            {
                "index": row,
                "finish_reason": "stop" if row in ends else "length",
                "token_ids": written[row, : ends.get(row)].tolist(),
                "logprobs": {"content": [{"logprob": x} for x in values[: ends.get(row)]]},
                "weight_versions": [{"version": self.label}],
            }
            for row, values in enumerate(torch.cat(log_probs, 1).tolist())
        ]

    def _stops(self, tokens, settings):
        text = self.tokenizer.decode(tokens) if len(tokens) > settings.get("min_tokens", 0) else ""
        is_end = tokens[-1] in settings.get("stop_token_ids", ())
        return is_end or any(stop in text for stop in settings.get("stop", ()))

    def _logits(self, model, request, completions):
        """Return the logits at every token of the prompt and each completion."""
        ids = torch.tensor([request["token_ids"] + tokens for tokens in completions])
        media = self._media_inputs(request.get("features") or {}, ids)
        return model(input_ids=ids, use_cache=False, **media).logits.float()

    def _media_inputs(self, features, ids):
        """Return the model's inputs for the media, and write their placeholders into `ids`."""
        inputs, types = {}, torch.zeros_like(ids)
        for modality, items in features.get("kwargs_data", {}).items():
            for span in features["mm_placeholders"][modality]:
                where = slice(span["offset"], span["offset"] + span["length"])
                ids[:, where] = getattr(self.model.config, f"{modality}_token_id")
                types[:, where] = 1 if modality == "image" else 2
            items = [msgpack.unpackb(base64.b64decode(item)) for item in items] * len(ids)
            for name, first in items[0].items():
                join = {"flat": torch.cat, "batched": torch.stack}[first["field"][0]]
                inputs[name] = join([_tensor(*item[name]["data"]) for item in items])
        if inputs.pop("num_patches", None) is not None:  # SmolVLM has an axis of rows
            return {name: tiles.unflatten(0, (len(ids), -1)) for name, tiles in inputs.items()}
        return inputs and inputs | {"mm_token_type_ids": types}


def _tensor(dtype, shape, memory):
    return torch.frombuffer(bytearray(memory.data), dtype=getattr(torch, dtype)).view(shape)


def _processed(logits, written, settings):
    """Apply the sampling settings to logits, [rows, vocabulary], in vLLM's order."""
    counts = torch.zeros_like(logits).scatter_add_(1, written, torch.ones(written.shape))
    logits = logits - settings.get("frequency_penalty", 0) * counts
    logits -= settings.get("presence_penalty", 0) * (counts > 0)
    for token, bias in (settings.get("logit_bias") or {}).items():
        logits[:, int(token)] += bias
    if written.shape[1] < settings.get("min_tokens", 0):
        logits[:, settings["stop_token_ids"]] = -torch.inf
    logits /= settings.get("temperature") or 1
    logits = transformers.MinPLogitsWarper(settings.get("min_p", 0.0))(written, logits)
    logits = transformers.TopKLogitsWarper(settings.get("top_k") or 10**9)(written, logits)
    return transformers.TopPLogitsWarper(settings.get("top_p", 1))(written, logits)
