"""A strict stand-in for a vLLM server, on loopback. It samples from a real model."""

import copy
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from support import CPU

from tersely.inference.build import build_sampler
from tersely.inference.sampler import Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model

_REQUIRED = {
    "model",
    "prompt",
    "n",
    "max_tokens",
    "seed",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "stop_token_ids",
    "logit_bias",
    "logprobs",
    "return_token_ids",
}


class VllmServer(ThreadingHTTPServer):
    """Like a prefix cache, it samples from old weights until the cache is reset."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder, self.chat = folder, ChatFormat.load(folder)
        self.original = load_model(folder, torch.float32)
        self.routes, self.wire, self.lock = [], queue.Queue(), threading.Lock()
        self.on_route = lambda route: None
        self.raw_log_probs = self.asleep = False
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        self.model, self.version, self.adapters, self.transfer = (
            copy.deepcopy(self.original),
            "default",
            {},
            None,
        )
        self.cached = self.sampler(self.model)

    def sampler(self, model):
        return build_sampler(model, self.chat, SamplerSettings(), CPU)

    def answer(self, route, body):
        assert not self.asleep or route == "/wake_up"
        match route:
            case "/v1/models":
                return {
                    "data": [{"id": "base", "root": self.folder}, *({"id": name} for name in self.adapters)]
                }
            case "/weight_info":
                return {"weight_version": self.version}
            case "/sleep?level=1" | "/wake_up":
                assert self.asleep == (route == "/wake_up")
                self.asleep = not self.asleep
            case "/update_weight_version":
                self.version = body["new_version"]
            case "/collective_rpc":
                assert body["method"] == "reload_weights"
                (file,) = Path(body["kwargs"]["weights_path"]).glob("*.safetensors")
                self.load(load_file(file))
            case "/reset_prefix_cache":
                self.cached = self.sampler(self.model)
            case "/v1/load_lora_adapter":
                assert body["lora_name"] not in self.adapters
                self.adapters[body["lora_name"]] = self.sampler(self.adapted(Path(body["lora_path"])))
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/get_world_size":
                return {"world_size": 1}
            case "/init_weight_transfer_engine":
                assert (body["init_info"]["rank_offset"], body["init_info"]["world_size"]) == (1, 2)
                self.transfer = "ready"
            case "/start_weight_update" | "/finish_weight_update":
                assert self.transfer == ("ready" if "start" in route else "open")
                self.transfer = "open" if "start" in route else "ready"
            case "/update_weights":
                info = body["update_info"]
                tensors = {name: self.wire.get(timeout=10) for name in info["names"]}
                assert self.transfer == "open"
                assert [list(tensor.shape) for tensor in tensors.values()] == info["shapes"]
                self.load(tensors)
            case "/v1/completions":
                return self.complete(body)
            case _:
                raise KeyError(route)
        return {"success": True}

    def load(self, tensors):
        assert set(tensors) == {name for name, _ in self.model.named_parameters()}
        self.model.load_state_dict(tensors, strict=False)

    def adapted(self, folder):
        from peft import PeftModel

        return PeftModel.from_pretrained(copy.deepcopy(self.model), folder).merge_and_unload()

    def complete(self, body):
        assert set(body) == _REQUIRED
        assert all(isinstance(token, int) for token in body["prompt"])
        assert body["stop_token_ids"] == list(self.chat.stop_ids)
        assert len(body["logit_bias"]) == min(self.chat.output_rows - self.chat.vocab_size, 1024)
        sampler = self.cached if body["model"] == "base" else self.adapters[body["model"]]
        sampling = Sampling(**{name: body[name] for name in Sampling.model_fields})
        request = Request(tuple(body["prompt"]), body["n"], body["max_tokens"], body["seed"])
        (rows,) = sampler.generate([request], Sampling() if self.raw_log_probs else sampling)
        choices = [
            {"index": index, "token_ids": row.token_ids, "logprobs": {"token_logprobs": row.log_probs}}
            for index, row in enumerate(rows)
        ]
        return {"choices": choices[::-1]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with self.server.lock:
            self.server.routes.append(self.path)
            try:
                status, answer = 200, self.server.on_route(self.path) or self.server.answer(self.path, body)
            except ConnectionError:
                return
            except (KeyError, AssertionError) as error:
                status, answer = 404 if isinstance(error, KeyError) else 400, repr(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass
