"""All that an agent has learned, found among its attributes: taking it out, and putting it back."""

import copy
import functools
import inspect
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from d4rl_tasks import Spaces, Task, UserError
from sajrip_utils.protocols import Agent

PER_DEVICE = {"params", "capturable", "fused", "foreach"}  # of an optimizer's group: they stay as this process made them


def _attributes(agent: Agent) -> dict[str, Any]:
    constant = (Task, Spaces, type, functools.partial)
    return {
        name: value
        for name, value in vars(agent).items()
        if name not in agent.fixed and not isinstance(value, constant) and not inspect.isroutine(value)
    }


def _state(value: Any) -> Any:
    """`value` as containers of numbers and CPU tensors. What cannot be put so is left as it is, for `check` to refuse."""
    match value:
        case Tensor():
            return value.detach().cpu()
        case Optimizer():
            groups = [{key: item for key, item in group.items() if key not in PER_DEVICE} for group in value.param_groups]
            return _state({"state": value.state_dict()["state"], "groups": groups})
        case torch.Generator():
            return value.get_state()
        case np.generic():
            return value.item()
        case dict():
            return {key: _state(item) for key, item in value.items()}
        case list() | tuple():
            return (list if isinstance(value, list) else tuple)(map(_state, value))
    return _state(value.state_dict()) if hasattr(value, "state_dict") else value


def _restored(value: Any, state: Any, device: torch.device) -> Any:
    """`value` with `state` put back: in place where it can be, since optimizers and graphs hold on to tensors."""
    match value, state:
        case Optimizer(), _:
            if (held := value.state_dict())["state"].keys() == state["state"].keys():
                _restored(held["state"], state["state"], device)  # these are the optimizer's own dicts
            else:
                value.load_state_dict(held | {"state": state["state"]})
            for group, saved in zip(value.param_groups, state["groups"], strict=False):  # format 1 has no groups
                _restored(group, saved, device)
        case torch.Generator(), _:
            value.set_state(state)
        case _ if hasattr(value, "load_state_dict"):
            value.load_state_dict(state)
        case Tensor(), Tensor() if value.shape == state.shape:
            value.detach().copy_(state)
        case _, Tensor():
            return state.to(device)
        case _, dict():
            value = value if isinstance(value, dict) else {}
            for key, item in state.items():
                value[key] = _restored(value.get(key), item, device)
        case _, list() | tuple():
            items = value if isinstance(value, list | tuple) and len(value) == len(state) else [None] * len(state)
            return type(state)(_restored(item, saved, device) for item, saved in zip(items, state, strict=True))
        case _:
            return state
    return value


def take(agent: Agent) -> dict[str, dict[str, Any]]:
    """The checkpoint's `networks`, `optimizers` and `others`, each by the attribute's name. On the CPU they are no copies."""
    taken: dict[str, dict[str, Any]] = {"networks": {}, "optimizers": {}, "others": {}}
    for name, value in _attributes(agent).items():
        state = _state(value)
        if isinstance(value, Optimizer):
            taken["optimizers"][name], state = state["state"], state["groups"]
        taken["networks" if isinstance(value, nn.Module) else "others"][name] = state
    return taken


def restore(agent: Agent, saved: dict[str, Any]) -> None:
    states = saved["networks"] | saved["others"]
    states |= {name: {"state": state, "groups": states.get(name, [])} for name, state in saved["optimizers"].items()}
    for name, state in states.items():
        try:
            setattr(agent, name, _restored(getattr(agent, name, None), state, agent.device))
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"the checkpoint's `{name}` does not fit this script's; was the script changed?\n{error}") from None


def _within(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _within(item)
    else:
        yield value


def modules(agent: Agent) -> list[nn.Module]:
    return [module for net in _within(_attributes(agent)) if isinstance(net, nn.Module) for module in net.modules()]


def check(agent: Agent) -> None:
    """Refuse an agent whose resumed run would differ, because a checkpoint cannot hold all of it."""
    attributes = _attributes(agent)
    held = {id(value) for value in _within(attributes)} | {id(p) for module in modules(agent) for p in module.parameters()}
    for name, value in attributes.items():
        for optimizer in (part for part in _within(value) if isinstance(part, Optimizer)):
            if not all(id(p) in held for group in optimizer.param_groups for p in group["params"]):
                raise UserError(f"Agent.{name} trains a tensor that no checkpoint would hold; make it an attribute of the agent")
        try:
            torch.save(_state(value), buffer := io.BytesIO())
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        except Exception:  # pickling fails in many ways
            raise UserError(
                f"a checkpoint cannot hold Agent.{name}, a {type(value).__name__}. Keep it as tensors or numbers, or give it "
                "state_dict and load_state_dict. If training never changes it, add its name to Agent.fixed."
            ) from None


@contextmanager
def kept(agent: Agent) -> Iterator[None]:
    """Whatever the block trains or draws, the agent and the random streams end as they began."""
    state, names = copy.deepcopy(take(agent)), set(_attributes(agent))
    with torch.random.fork_rng(devices=[agent.device] if agent.device.type == "cuda" else []):
        try:
            yield
        finally:
            for name in set(_attributes(agent)) - names:
                delattr(agent, name)
            restore(agent, state)


def leaves_training_alone[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """For a measurement: no gradients, and layers that keep statistics, such as spectral norm, do not update them."""

    @functools.wraps(method)
    def measure(*inputs: P.args, **named: P.kwargs) -> T:
        agent: Any = inputs[0]
        modes = {module: module.training for module in modules(agent)}
        try:
            for module in modes:
                module.training = False
            with torch.no_grad():
                return method(*inputs, **named)
        finally:
            for module, training in modes.items():
                module.training = training

    return measure
