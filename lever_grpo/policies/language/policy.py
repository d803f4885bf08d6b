"""A language or vision-language model as a policy. Its actions are tokens."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from lever_grpo.config.language import LanguageConfig
from lever_grpo.core.rollouts import Example, GroupedRollouts
from lever_grpo.errors import UserError
from lever_grpo.models.decoding_weights import DecodingWeights, LiveWeights, MergedWeights
from lever_grpo.models.layer_passes import checkpointable_layers, checkpointing, compiling
from lever_grpo.models.layers import decoder_blocks
from lever_grpo.models.precision import Precision
from lever_grpo.models.tuning import DeviceTuning, tuning_for
from lever_grpo.models.vision.families import part_of
from lever_grpo.policies.language.backend_choice import assume_backend, choose_backend
from lever_grpo.policies.language.footprint import measure_footprint, weight_sizes
from lever_grpo.policies.language.head import Head
from lever_grpo.policies.language.kernel_checks import compile_if_right
from lever_grpo.policies.language.memory_plan import LanguageMemoryPlan, device_memory
from lever_grpo.policies.language.packed_backend import PackedBackend
from lever_grpo.policies.language.trained_parts import LANGUAGE_MODEL, describe_trained, part_name
from lever_grpo.policies.protocol import Policy, PolicyOutput, Weights, padded_loss_mask
from lever_grpo.rendering.context import Segments
from lever_grpo.rendering.renderer import Renderer
from lever_grpo.rendering.tokens import Rendered
from lever_grpo.runtime import console

HALF_PRECISION_TOLERANCE = 0.2


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompt(Example, Rendered):
    """An example for a language model: the tokens and media of its prompt."""


class LanguagePolicy(Policy[Prompt]):
    """A transformers model, perhaps wrapped by peft, that computes completions' log-probs."""

    sequence_ratio = "sequence_mean"
    memory: LanguageMemoryPlan

    def __init__(
        self,
        model: Any,
        renderer: Renderer,
        config: LanguageConfig,
        precision: Precision,
        trains: bool = True,
    ) -> None:
        """Wrap a model without running it. `trains` says whether it is to get an optimiser."""
        super().__init__()
        self.model = model.eval()
        self.renderer = renderer
        self.trains = trains
        self._config = config
        self.master_dtype = None if config.lora.r else torch.float32
        self.max_actions = config.sampling.max_new_tokens
        self.precision = precision
        if precision.update != torch.float32:
            self.logprob_tolerance = HALF_PRECISION_TOLERANCE
            # cuDNN plans anew for each length, and PyTorch has reports of NaN gradients from it.
            torch.backends.cuda.enable_cudnn_sdp(False)
            # peft would raise LoRA's inputs to float32, for autocast to lower and save them again.
            # A model that is only used may be called without autocast, and so needs that.
            for layer in model.modules() if trains else ():
                if hasattr(layer, "cast_input_dtype_enabled"):
                    layer.cast_input_dtype_enabled = False
        if renderer.processor:
            renderer.processor.family.is_served = not config.sampler.runs_policy
            renderer.processor.family.adapt(getattr(model, "get_base_model", lambda: model)())
        self._weight_sizes = weight_sizes(model)  # now, since sharding hides them
        self._trained = describe_trained(model, bool(renderer.processor))
        self._checkpointable = checkpointable_layers(model)
        if config.execution.gradient_checkpointing and not self._checkpointable:
            raise UserError(
                f"{model.name_or_path} has no layers that support gradient checkpointing."
            )

    def calibrate(self, tuning: DeviceTuning | None = None, verify: bool = True) -> None:
        """Choose the backend and plan the memory, by running the model where it now is.

        A model without weights needs the `tuning` of the device that it stands for, and can't
        `verify` its backend.
        """
        model, renderer, config = self.model, self.renderer, self._config
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        trains_entropy = config.grpo.entropy_coef > 0 or config.loss.is_own
        head = Head(base, tuning or tuning_for(model.device), trains_entropy)
        pick_backend = choose_backend if verify else assume_backend
        self.backend = pick_backend(head, renderer, config.execution.attention, self.precision)
        footprint = measure_footprint(self.backend, self._weight_sizes)
        self.mixes_groups = self.backend.batches_media or not renderer.processor
        budget = device_memory(config, model.device)
        self.memory = LanguageMemoryPlan(config, self.backend, footprint, budget, self.trains)
        if not isinstance(self.backend, PackedBackend):
            return
        if config.sampler.runs_policy:
            self.backend.decoding_weights = self._decoding_weights(self.backend)
        # ZeRO 3 frees a weight after its use, and compiled code would hold on to it.
        if verify and self.trains and self.compiles and config.trainer.stage != 3:
            compile_if_right(self.backend)

    @property
    def compiles(self) -> bool:
        """Whether layers are to be compiled, which takes a minute that only training wins back."""
        setting = self._config.execution.compile
        return self.trains and self.model.device.type == "cuda" if setting is None else setting

    def _decoding_weights(self, backend: PackedBackend) -> DecodingWeights:
        """Return merged copies for float32 on a CPU that has room, or else the live weights."""
        roots = backend.text_model, backend.model.get_output_embeddings()
        if self.precision.weights != torch.float32 or backend.head.tuning.is_gpu:
            return LiveWeights(*roots, dtype=self.precision.weights, joins=not self.is_sharded)
        merged = MergedWeights(*roots)
        return merged if self.memory.reserve_for_sampling(merged.size()) else DecodingWeights()

    def keep_media(self, examples: Sequence[Prompt]) -> None:
        if isinstance(self.backend, PackedBackend) and self.backend.encoder:
            self.backend.encoder.cache.hold(x for example in examples for x in example.media)

    def compute_logprobs(
        self, examples: Sequence[Prompt], rollouts: GroupedRollouts, temperature: float
    ) -> PolicyOutput:
        segments = Segments(examples, rollouts)
        # Each context with an image takes a pass of its own, and the ranks' passes have to match.
        has_contexts = any(rollout.contexts for group in rollouts for rollout in group)
        needs_passes = has_contexts and not self.backend.batches_media
        if self.is_sharded and needs_passes and any(x.media for x in segments.prompts):
            raise UserError(
                "On the plain path, a sharded model can't train on episodes or whole conversations "
                "that have images. Use trainer=ddp."
            )
        recomputes = torch.is_grad_enabled() and self.memory.recomputes(examples, rollouts)
        recomputed = self._checkpointable if recomputes else []
        compiled = self.backend.compiled_layers
        with compiling(compiled), checkpointing(recomputed), self._reaching_every_part():
            flat = self.backend.compute_logprobs(
                segments.prompts,
                segments.completions,
                temperature,
                self.is_sharded,
                segments.chosen,
            )
        loss_mask = padded_loss_mask(rollouts).to(self.model.device)
        log_probs, entropy = (
            x.new_zeros(loss_mask.shape).masked_scatter(loss_mask, x) for x in flat
        )
        return PolicyOutput(log_probs, loss_mask, entropy)

    def _reaching_every_part(self) -> AbstractContextManager[Any]:
        """Make a sharded backward pass reach the vision weights, with images or without.

        Ranks have to reduce the same gradients in one order. So a zero that depends on the vision
        parts is added to the embeddings. It is made first, and so is the last thing that the
        backward pass reaches, after the whole of every block.
        """
        if not (self.is_sharded and torch.is_grad_enabled()):
            return nullcontext()
        zero = torch.zeros((), device=self.model.device, requires_grad=True)
        for name, weight in self.trainable_state_dict().items():
            if self.renderer.processor and part_of(name) != "llm":
                zero = zero + weight.flatten()[:0].sum()
        embeddings: nn.Module = self.model.get_input_embeddings()
        return embeddings.register_forward_hook(lambda _, __, embedded: embedded + zero)

    def trainable_state_dict(self) -> Weights:
        return {name: w for name, w in self.model.named_parameters() if w.requires_grad}

    def sampler_state_dict(self) -> Weights:
        is_adapter = hasattr(self.model, "peft_config")
        return self.trainable_state_dict() if is_adapter else dict(self.model.named_parameters())

    def exported_parameters(self) -> list[Tensor]:
        if not hasattr(self.model, "peft_config"):
            return list(self.parameters())
        # A loaded adapter may have parts that this run leaves frozen.
        named = self.model.named_parameters()
        return [w for name, w in named if w.requires_grad or ".default" in name]

    def blocks(self) -> list[nn.Module]:
        return decoder_blocks(self.model)

    def trained_parts(self, examples: Sequence[Prompt]) -> dict[str, list[Tensor]]:
        parts = defaultdict(list)
        for name, weight in self.trainable_state_dict().items():
            part = part_name(name, bool(self.renderer.processor))
            if part == LANGUAGE_MODEL or any(example.media for example in examples):
                parts[part].append(weight)
        return dict(parts) if self.trainable_state_dict() else {LANGUAGE_MODEL: []}

    def describe_trained(self) -> str:
        return self._trained

    def export(self, folder: Path) -> None:
        is_adapter = hasattr(self.model, "peft_config")
        for settings in self.model.peft_config.values() if is_adapter else ():
            if isinstance(settings.target_modules, set):  # whose order differs between processes
                settings.target_modules = sorted(settings.target_modules)
        if is_adapter:  # without this argument, peft asks the Hub if the vocabulary has changed
            self.model.save_pretrained(folder, save_embedding_layers=False)
        else:
            self._save_whole_model(folder)
        self.renderer.save(folder)
        self._export_generation_config(folder)
        published, end_ids = self.model.generation_config, self.renderer.end_ids
        own_end = published.eos_token_id
        own_ends = own_end if isinstance(own_end, list) else [own_end]
        is_greedy = not published.do_sample and published.repetition_penalty in (None, 1)
        if is_adapter and not (is_greedy and set(end_ids) <= set(own_ends)):
            console.say(
                "Plain transformers loads an adapter with its base's generation config, which "
                "decodes differently. The export's README.md shows how to load the run's."
            )

    def _save_whole_model(self, folder: Path) -> None:
        """Save the model with a blank generation config, which the run's own replaces.

        `save_pretrained` refuses the contradictions that some published configs have.
        """
        published, self.model.generation_config = self.model.generation_config, GenerationConfig()
        try:
            self.model.save_pretrained(folder)
        finally:
            self.model.generation_config = published

    def _export_generation_config(self, folder: Path) -> None:
        """Write a generation config under which `generate` decodes as validation did."""
        sampling, published = self._config.sampling, self.model.generation_config
        generation = GenerationConfig(
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=sampling.max_new_tokens,
            min_new_tokens=sampling.min_new_tokens or None,
            stop_strings=sampling.stop or None,
            suppress_tokens=self.renderer.placeholder_ids or None,
            eos_token_id=self.renderer.end_ids,
            bos_token_id=published.bos_token_id,
            pad_token_id=published.pad_token_id,
        )
        generation.to_json_file(folder / "generation_config.json")
