"""A DeepSpeed engine around a forward pass and not a whole step, and Lightning's use of it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DeepSpeedStrategy
from torch import nn
from torch.optim import Optimizer

from lever_grpo.config.devices import Devices
from lever_grpo.policies.protocol import Policy
from lever_grpo.runtime.extras import require
from lever_grpo.strategies.sharded import MOMENTS

deepspeed: Any = require("deepspeed", extra="deepspeed")

# The weights that stage 3 reduces or steps at a time. DeepSpeed's own limits, of up to a billion,
# would have each rank hold a small model's whole gradient, and a copy to send it.
_BUCKET_SIZE = 2**24


def start_engine(
    policy: Policy[Any],
    optimizer: Optimizer,
    settings: Devices,
    max_grad_norm: float | None,
    device: torch.device,
) -> Any:
    """Put a policy under a new engine. Stage 3 moves its weights to the device one at a time."""
    deepspeed.init_distributed(dist.get_backend())  # which joins the ranks that are running
    module = _EngineModule(policy)
    config = _engine_config(settings, policy.precision.weights, max_grad_norm, module.most_gathered)
    if settings.stage == 3:
        deepspeed.zero.Init(module, config_dict_or_path=config, dtype=policy.precision.weights)
    policy.to(device)
    engine, zero, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    _start_moments(zero)
    return engine


class ZeroStrategy(DeepSpeedStrategy):
    """Has Lightning train through an engine that is running already, on a CPU or a GPU."""

    def __init__(self, engine: Any) -> None:
        super().__init__(config=dict(engine.config))
        self.engine = engine

    def setup_environment(self) -> None:
        """Take the running ranks as they are, without Lightning's refusal of a CPU."""
        self.set_world_ranks()

    def training_step(self, *arguments: Any, **_: Any) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.training_step(*arguments)

    def validation_step(self, *arguments: Any, **_: Any) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.validation_step(*arguments)

    def teardown(self) -> None:
        """Do nothing, since Lightning would move the weights from under the engine."""

    def init_deepspeed(self) -> None:
        self.model, self.optimizers = self.engine, [self.engine.optimizer]


class _EngineModule(nn.Module):
    """The policy as stage 3 sees it: its blocks, and all other weights as one more unit.

    Hooks on finer modules would run a different number of times on each rank.
    """

    def __init__(self, policy: Policy[Any]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(policy.blocks())
        for block in self.blocks:
            deepspeed.utils.set_z3_leaf_module(block, True)
        in_blocks = set(self.blocks.parameters())
        for number, weight in enumerate(x for x in policy.parameters() if x not in in_blocks):
            self.register_parameter(f"other{number}", weight)
        # Its own weights, the block that runs, and the next one, which is fetched meanwhile.
        sizes = [sum(weight.numel() for weight in block.parameters()) for block in self.blocks]
        own = sum(weight.numel() for weight in self.parameters(recurse=False))
        self.most_gathered = own + 2 * max(sizes, default=0)

    def forward(self, work: Callable[[], Any]) -> Any:
        # The engine takes any weight that is looked up during its pass for one that this module
        # needs, and keeps it gathered. A mere `parameters()` would so gather the whole model.
        for module in self.modules():
            if hasattr(module._parameters, "_in_forward"):
                module._parameters._in_forward = False
        return work()


def _engine_config(
    settings: Devices, dtype: torch.dtype, clip: float | None, most_gathered: int
) -> dict[str, Any]:
    """Return the DeepSpeed config for these settings and this precision of computing."""
    on_cpu = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    zero: dict[str, Any] = {"stage": settings.stage}
    zero |= {"offload_optimizer": on_cpu} if settings.offload_optimizer else {}
    zero |= {"offload_param": on_cpu} if settings.offload_parameters else {}
    if settings.stage == 3:  # nothing stays gathered, since the reference takes turns in its place
        keys = ("param_persistence_threshold", "max_reuse_distance")
        zero |= {f"stage3_{key}": 0 for key in keys}
        zero |= {"reduce_bucket_size": _BUCKET_SIZE, "sub_group_size": _BUCKET_SIZE}
        zero |= {"stage3_max_live_parameters": most_gathered}
    return {
        "zero_optimization": zero,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},  # sums in bfloat16 lose the small terms
        "communication_data_type": "fp32",
        "gradient_clipping": clip or 0.0,
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # a step has as many passes as its groups need
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }


def _start_moments(zero: Any) -> None:
    """Create Adam's moments now and not at its first step, so that a resume can fill them in."""
    is_stage_3 = hasattr(zero, "fp32_partitioned_groups_flat")
    flats = (
        zero.fp32_partitioned_groups_flat if is_stage_3 else zero.single_partition_of_fp32_groups
    )
    for flat in flats:
        moments = {name: torch.zeros_like(flat) for name in MOMENTS}
        zero.state[flat] = {"step": flat.new_zeros(()), **moments}
    if not is_stage_3:
        zero._lazy_init_hp_params_optimizer_state()
