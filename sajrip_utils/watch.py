"""Noticing a change in anything that a CUDA graph would freeze: all of an agent but the contents of its tensors on the device."""

import inspect
import sys
from collections import deque
from collections.abc import Iterator
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from sajrip_utils.protocols import Agent

SEQUENCES = (list, tuple, set, deque)
SMALL = 1024  # numbers in an array on the host; a larger one is data, and is taken not to change in place


def _reachable(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """`value` and all within it, each under a name such as Agent.q_optimizer.param_groups.0.lr."""
    yield name, value
    if isinstance(value, dict):
        for i, (key, item) in enumerate(list(value.items())):
            yield from _reachable(f"{name.removesuffix('.__dict__')}.{key if isinstance(key, str) else i}", item, seen)
    elif isinstance(value, SEQUENCES):
        for i, item in enumerate(list(value)):
            yield from _reachable(f"{name}.{i}", item, seen)
    elif hasattr(value, "__dict__") and id(value) not in seen:
        seen.add(id(value))
        if not (isinstance(value, Tensor | type) or inspect.isroutine(value) or inspect.ismodule(value)):
            yield from _reachable(f"{name}.__dict__", vars(value), seen)


class Watch:
    """Over the agent's attributes at any depth, and the numbers at the top level of its classes and of their scripts."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._look()

    def changed(self) -> str | None:
        """The name of something that has changed since the last call."""
        if self._glance() == self.last_glance:
            return None
        before, _alive = self.values, self.found  # while an object lives, no other takes its id
        self._look()
        return next((name for name in before | self.values if before.get(name) != self.values.get(name)), None)

    def _look(self) -> None:
        classes = type(self.agent).__mro__[:-1]
        scopes: list[Any] = [*classes, *(sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules)]
        self.found = dict(_reachable("Agent", self.agent, set()))
        for scope in scopes:
            self.found |= {f"{scope.__name__}.{name}": value for name, value in vars(scope).items() if isinstance(value, Number)}
        self.values = {name: self._frozen(value) for name, value in self.found.items()}
        distinct = {id(value): value for value in self.found.values()}.values()
        self.arrays = [value for value in distinct if isinstance(value, Tensor | np.ndarray)]
        self.views = [vars(scope).values() for scope in scopes]
        self.views += [x.values() if isinstance(x, dict) else x for x in distinct if isinstance(x, (dict, *SEQUENCES))]
        self.last_glance = self._glance()

    def _glance(self) -> list[Any]:
        """Quick enough for every update. If it is as it was, nothing has changed."""
        return [*map(id, chain.from_iterable(self.views)), *map(self._frozen_of_array, self.arrays)]

    def _frozen(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return self._frozen_of_array(value)
        if isinstance(value, Number | str):
            return str(value)  # so that NaN equals itself
        return len(value) if isinstance(value, (dict, *SEQUENCES)) else (id(value),)

    def _frozen_of_array(self, array: Tensor | np.ndarray) -> Any:
        """A graph reads a tensor on the device from its address. From one on the host it takes the values, once."""
        if isinstance(array, np.ndarray):
            return array.tobytes() if array.size <= SMALL else id(array)
        on_host = array.is_cpu and self.agent.device.type != "cpu" and array.numel() <= SMALL
        return array.data_ptr(), array.requires_grad, on_host and str(array.tolist())
