"""Faster ways to compute the Bellman target. Each is used only where it gives what the plain code gives.

docs/speed.md says what each one gains.
"""

import math
import os
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from d4rl_tasks import UserError
from sajrip_utils import agent_state, branches, devices
from sajrip_utils.protocols import Agent, Args

type Target = Callable[..., Tensor]
type Swaps = list[tuple[nn.Module, str, nn.Module]]  # a network, the name of one of its layers, and a stand-in for that

MANY_COPIES = 8  # below this, the Bellman target is too small a part of an update for its tuning to pay
CHUNK_ROWS = 4096
LAYERS = ("fc1", "fc2", "fc3")


class SameWeights(nn.Linear):
    """Stands in for `layer` and shares its parameters. Each subclass is another way to compute the same outputs."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias


class OffsetLinear(SameWeights):
    """For inputs (batch, copies, features) whose copies are alike: W x = W mean + W (x - mean).

    The mean goes through in float32 and only the small offsets in bfloat16. Rounding x itself would erase the noise
    that tells the copies apart.
    """

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(dim=1, keepdim=True)
        return F.linear(mean, self.weight, self.bias) + F.linear((x - mean).bfloat16(), self.weight.bfloat16())


class NarrowLinear(SameWeights):
    """For few inputs: the bias is the weight of one more input, fixed at 1, so the wide output is written only once."""

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 1), value=1.0) @ torch.cat([self.weight.T, self.bias[None]])


class DotLinear(SameWeights):
    """For one output: a sum of products, which the compiler can fuse with the activation before it."""

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight).sum(dim=-1, keepdim=True) + self.bias


def with_layers(target: Target, swaps: Swaps) -> Target:
    """The stand-ins are in place only during the call, so other uses of the networks never meet them."""
    originals = [(net, name, net.get_submodule(name)) for net, name, _ in swaps]

    def swapped(*inputs: Tensor) -> Tensor:
        try:
            for net, name, layer in swaps:
                setattr(net, name, layer)
            return target(*inputs)
        finally:
            for net, name, layer in originals:
                setattr(net, name, layer)

    return swapped


def in_chunks(target: Target, most_rows: int = CHUNK_ROWS) -> Target:
    """Apply a function of (batch, copies, ...) tensors to a few batch rows at a time, so its activations stay in cache."""

    def chunked(*inputs: Tensor) -> Tensor:
        size = 2 ** (max(1, most_rows // inputs[0].shape[1]).bit_length() - 1)  # a power of two divides the usual batches
        return torch.cat([target(*chunk) for chunk in zip(*(x.split(size) for x in inputs), strict=True)])

    return chunked


def threads(args: Args) -> int | None:
    """One for an update so small that more gain little, which leaves the other cores to evaluation. Otherwise, all."""
    rows = args.batch_size * (1 + args.num_smooth_states) * args.num_action_samples
    return 1 if rows * math.prod(args.hidden_sizes) <= 256**3 else None


def offsets_pay(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def should_compile(asked: bool | None, device: torch.device, updates: int, batch_size: int, copies: int) -> bool:
    """Do as asked. By default, compile when there is a compiler and the run is long enough to earn back the wait."""
    can = bool(shutil.which(os.environ.get("CXX", "g++"))) and Path(sysconfig.get_path("include"), "Python.h").exists()
    if asked and not can:
        raise UserError("--compile needs a C++ compiler (g++, or the one named by $CXX) and Python's header files")
    if asked is not None:
        return asked
    return can and copies >= MANY_COPIES and updates * batch_size * copies >= (1e9 if device.type == "cuda" else 1e8)


def compiled(function: Target, asked: bool | None) -> Target:
    """If compiling fails and the user did not ask for it, say so once and go on without."""
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Inductor's advice to switch TF32 on
    fast: Target | None = None

    def call(*inputs: Any, **named: Any) -> Tensor:
        nonlocal fast
        if fast is not function:
            try:  # On CUDA, padding the rows of the activations would copy them.
                fast = fast or torch.compile(function, fullgraph=True, dynamic=False, options={"comprehensive_padding": False})
                return fast(*inputs, **named)
            except Exception as error:  # Dynamo, Inductor, Triton and g++ each fail in their own way
                if asked:
                    raise UserError(f"--compile failed ({devices.reason(error)})") from error
                print(f"going on without torch.compile ({devices.reason(error)})", file=sys.stderr)
                fast = function
        return function(*inputs, **named)

    return call


def _plain_networks(agent: Agent, inputs: tuple[Tensor, ...]) -> list[nn.Module]:
    """The networks that the target runs, if each is three of PyTorch's own linear layers and nothing else. Otherwise none."""
    called: dict[nn.Module, None] = {}
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.setdefault(module)):
        agent.smoothed_value(*inputs)
    nets = [net for net in called if all(hasattr(net, name) for name in LAYERS)]
    layers = {getattr(net, name) for net in nets for name in LAYERS}
    are_plain = all(type(layer) is nn.Linear and list(layer.state_dict()) == ["weight", "bias"] for layer in layers)
    others = [module for module in called if module not in layers and not any(module.children())]
    return nets if are_plain and all(type(module) is nn.Identity for module in others) else []


def _swaps(agent: Agent, nets: list[Any], compiling: bool) -> Swaps:
    swaps: Swaps = []
    for net in nets:
        is_critic = net.fc3.out_features == 1 and net is not nets[0]  # the actor runs first
        # With few state dimensions z moves the actor's layers a long way, and its offsets are not small enough to round.
        if agent.args.bfloat16_offsets and offsets_pay(agent.device) and (is_critic or agent.states.shape[1] >= 8):
            swaps.append((net, "fc2", OffsetLinear(net.fc2)))
        if compiling:
            swaps.append((net, "fc1", NarrowLinear(net.fc1)))
            swaps += [(net, "fc3", DotLinear(net.fc3))] * (net.fc3.out_features == 1)
    return swaps


def _checked_swaps(agent: Agent, compiling: bool) -> Swaps | None:
    """Try the stand-ins, one state at a time, against the plain target. None if a changed script makes them differ."""
    with agent_state.kept(agent), torch.no_grad():
        try:
            inputs = agent.noisy_copies(agent.states[:: max(1, len(agent.states) // 8)])
            if not (nets := _plain_networks(agent, inputs)):
                return None
            swaps, plain = _swaps(agent, nets, compiling), agent.smoothed_value(*inputs)
            error = with_layers(in_chunks(agent.smoothed_value, 1), swaps)(*inputs) - plain
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # the target takes or gives other things
            return None
    return swaps if error.norm() <= 3e-3 * plain.norm() else None


def tune(agent: Agent) -> None:
    """Replace the agent's `smoothed_value` with a faster one."""
    args, on_cpu = agent.args, agent.device.type == "cpu"
    copies = (args.num_smooth_states + (not args.mirrored_noise)) * args.num_action_samples
    compiling = should_compile(args.compile, agent.device, args.total_timesteps, args.batch_size, copies)
    target = compiled(agent.smoothed_value, args.compile) if compiling else agent.smoothed_value
    if copies >= MANY_COPIES and (swaps := _checked_swaps(agent, compiling)) is not None:
        target = with_layers(in_chunks(target) if on_cpu else target, swaps)
    if compiling or copies >= MANY_COPIES:
        vars(agent)["smoothed_value"] = branches.as_one(target)
