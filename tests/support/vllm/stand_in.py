"""A stand-in for vLLM, with the routes and the arguments that we use. It really samples.

    python -m tests.support.vllm.stand_in --model FOLDER --port PORT ...

`make test-vllm` runs the same tests against the real thing, which keeps this one honest.
"""

import argparse
import sys
import threading

from tests.support.vllm.engine import Engine
from tests.support.vllm.http import JsonServer

_GENERATE = "/inference/v1/generate"


def parse(arguments):
    """Return vLLM's arguments, as far as the stand-in acts on them."""
    parser = argparse.ArgumentParser()
    for name in ("--model", "--dtype", "--max-model-len"):
        parser.add_argument(name)
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--max-lora-rank", type=int, default=16)
    parser.add_argument("--no-mm-device-do-normalize", action="store_true")
    for name in ("lora", "tower-connector-lora", "sleep-mode", "scale-out"):
        parser.add_argument(f"--enable-{name}", action="store_true")
    return parser.parse_known_args(arguments)[0]


class StandIn(JsonServer):
    """Serves one model, a request at a time."""

    def __init__(self, arguments):
        self.options = options = parse(arguments)
        context = 2048 if options.max_model_len == "auto" else int(options.max_model_len)
        self.engine = Engine(options.model, options.dtype, context)
        self.lock, self.is_sleeping, self.answered = threading.Lock(), False, 0
        super().__init__(options.port)

    def answer(self, method, route, body):
        route, engine = route.partition("?")[0], self.engine
        routes = self._routes(body)
        if route not in routes or (body.get("model") or None) not in (None, *engine.adapters):
            return 404, "not found"
        if route == _GENERATE and self.is_sleeping:
            return 500, "asleep"
        if route == _GENERATE and len(body["token_ids"]) >= engine.context:
            return 400, "the prompt is longer than the maximum model length"
        if route == _GENERATE and body["sampling_params"].get("temperature", 1) > 2:
            return 400, "temperature must be in [0, 2]"
        if route == _GENERATE and len(body["sampling_params"].get("stop", ())) > 4:
            return 400, "too many stop strings"
        if method == "GET":
            return 200, routes[route]()
        with self.lock:
            self.answered += 1
            return 200, routes[route]()

    def _routes(self, body):
        engine, routes = self.engine, {}
        if self.options.enable_scale_out:
            routes[_GENERATE] = lambda: engine.generate(body)
        routes |= {
            "/health": str,
            "/version": lambda: {"version": "0.32.0"},
            "/openapi.json": lambda: {"paths": dict.fromkeys(routes)},
            "/metrics": lambda: f"vllm:generation_tokens_total {self.answered}",
            "/server_info": lambda: {"vllm_config": self._config()},
            "/v1/models": self._models,
            "/detokenize": lambda: {"prompt": engine.tokenizer.decode(body["tokens"])},
            "/v1/load_lora_adapter": lambda: engine.load_adapter(
                body["lora_name"], body["lora_path"]
            ),
            "/v1/unload_lora_adapter": lambda: bool(engine.adapters.pop(body["lora_name"])),
            "/collective_rpc": lambda: engine.reload(body["kwargs"]["weights_path"]),
            "/reset_prefix_cache": lambda: {"success": True},
            "/update_weight_version": lambda: setattr(engine, "label", body["new_version"]),
            "/weight_info": lambda: {"weight_version": engine.label},
            "/sleep": lambda: setattr(self, "is_sleeping", True),
            "/wake_up": lambda: setattr(self, "is_sleeping", False),
            "/is_sleeping": lambda: {"is_sleeping": self.is_sleeping},
        }
        return routes

    def _models(self):
        adapters = [{"id": name, "root": path} for name, (_, path) in self.engine.adapters.items()]
        return {"data": [{"id": self.options.model, "root": self.options.model}, *adapters]}

    def _config(self):
        options = self.options
        model = vars(options) | {"max_model_len": self.engine.context, "quantization": None}
        normalises = not options.no_mm_device_do_normalize
        model["multimodal_config"] = {"mm_device_do_normalize": normalises}
        return {"model_config": model, "lora_config": options.enable_lora and vars(options)}


if __name__ == "__main__":
    StandIn(sys.argv[1:]).serve_forever()
