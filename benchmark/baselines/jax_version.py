"""Algorithm 2 as fast JAX code for offline RL is written: the data on the device, and `jit` around `lax.scan`.

A speed baseline only, for joint matching after the warm start. A test holds it to the eager version's numbers.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from d4rl_tasks import Task

Layers = list[tuple[jax.Array, jax.Array]]
State = dict[str, Any]


def network(key: jax.Array, inputs: int, outputs: int) -> Layers:
    layers = []
    for n_in, n_out in ((inputs, 400), (400, 300), (300, outputs)):
        key, subkey = jax.random.split(key)
        values = jax.random.uniform(subkey, (n_in + 1, n_out), minval=-1) / math.sqrt(n_in)
        layers.append((values[1:], values[0]))
    return layers


def apply(layers: Layers, *inputs: jax.Array) -> jax.Array:
    x = jnp.concatenate(inputs, -1)
    with jax.default_matmul_precision("highest"):  # on a GPU the default is TF32, which would erase the smoothing
        for weight, bias in layers[:-1]:
            x = jax.nn.leaky_relu(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]


class Jax:
    def __init__(self, args: Any, task: Task) -> None:
        self.args, self.spaces = args, task.spaces
        self.data = [jnp.asarray(array) for array in task.transitions]
        self.z_dim = max(1, min(10, task.spaces.state_dim // 2))
        self.optimizers = {
            "critics": optax.adam(args.q_lr),
            "actor": optax.adam(args.policy_lr, b1=0.4),
            "discriminator": optax.adam(args.discriminator_lr, b1=0.4),
        }

    def initial_state(self) -> State:
        keys, pair_dim = jax.random.split(jax.random.key(0), 4), self.spaces.state_dim + self.spaces.action_dim
        nets = {
            "actor": network(keys[0], self.spaces.state_dim + self.z_dim, self.spaces.action_dim),
            "critics": [network(key, pair_dim, 1) for key in keys[1:3]],
            "discriminator": network(keys[3], pair_dim, 1),
        }
        targets = jax.tree.map(jnp.copy, {name: nets[name] for name in ("actor", "critics")})
        return {"nets": nets, "targets": targets, "adam": {name: self.optimizers[name].init(nets[name]) for name in nets}}

    def draw(self, key: jax.Array) -> dict[str, jax.Array]:
        n, n_b, state_dim = self.args.batch_size, self.args.num_smooth_states, self.spaces.state_dim
        keys = iter(jax.random.split(key, 8))
        return {
            "rows": jax.random.randint(next(keys), (n,), 0, len(self.data[0])),
            "eps": jax.random.normal(next(keys), (n, n_b, state_dim)),
            "z_target": jax.random.normal(next(keys), (n * (1 + n_b), self.z_dim)),
            "fake_rows": jax.random.randint(next(keys), (n,), 0, len(self.data[0])),
            "eps_fake": jax.random.normal(next(keys), (n, state_dim)),
            "z_fake": jax.random.normal(next(keys), (n, self.z_dim)),
            "z_own": jax.random.normal(next(keys), (n, self.z_dim)),
            "labels": jax.random.uniform(next(keys), (n, 1), minval=0.8),
        }

    def act(self, actor: Layers, s: jax.Array, z: jax.Array) -> jax.Array:
        low, high = jnp.array(self.spaces.action_low), jnp.array(self.spaces.action_high)
        return jnp.tanh(apply(actor, s, z)) * ((high - low) / 2) + (high + low) / 2

    def update(self, state: State, data: list[jax.Array], noise: dict[str, jax.Array], train_actor: bool) -> tuple[State, dict]:
        args, nets, adam, targets, losses = self.args, dict(state["nets"]), dict(state["adam"]), state["targets"], {}
        s, a, r, s_next, done = (array[noise["rows"]] for array in data)

        def descend(name: str, loss: Callable[[Any], jax.Array]) -> None:
            losses[name], gradients = jax.value_and_grad(loss)(nets[name])
            steps, adam[name] = self.optimizers[name].update(gradients, adam[name])
            nets[name] = optax.apply_updates(nets[name], steps)

        states = (s_next[:, None] + args.sigma_bellman * jnp.pad(noise["eps"], ((0, 0), (1, 0), (0, 0)))).reshape(-1, s.shape[1])
        actions = self.act(targets["actor"], states, noise["z_target"])
        q1, q2 = (apply(critic, states, actions).reshape(len(s), -1) for critic in targets["critics"])
        y = r + args.gamma * (1 - done) * (args.lmbda * jnp.minimum(q1, q2) + (1 - args.lmbda) * jnp.maximum(q1, q2)).mean(1)
        descend("critics", lambda critics: jnp.add(*(jnp.mean((apply(critic, s, a)[:, 0] - y) ** 2) for critic in critics)))

        s_fake = data[0][noise["fake_rows"]] + args.sigma_joint * noise["eps_fake"]
        a_fake = self.act(nets["actor"], s_fake, noise["z_fake"])  # XLA shares this pass with the one in actor_loss

        def actor_loss(actor: Layers) -> jax.Array:
            logits = apply(nets["discriminator"], s_fake, self.act(actor, s_fake, noise["z_fake"]))
            own = self.act(actor, s, noise["z_own"])
            q = jnp.minimum(*(apply(critic, s, own) for critic in nets["critics"]))
            return -math.exp(args.log_alpha) * jax.nn.log_sigmoid(logits).mean() - q.mean()

        def discriminator_loss(discriminator: Layers) -> jax.Array:
            real = optax.sigmoid_binary_cross_entropy(apply(discriminator, s, a), noise["labels"])
            return real.mean() + jax.nn.softplus(apply(discriminator, s_fake, a_fake)).mean()

        if train_actor:
            descend("actor", actor_loss)
        descend("discriminator", discriminator_loss)
        targets = optax.incremental_update({name: nets[name] for name in targets}, targets, args.tau)
        return {"nets": nets, "targets": targets, "adam": adam}, losses

    def trainer(self, updates: int) -> Callable[[], None]:
        """A function that runs `updates` more updates in one compiled call."""
        k = self.args.policy_frequency

        @partial(jax.jit, donate_argnums=0)
        def scan(state: State, data: list[jax.Array], key: jax.Array) -> tuple[State, jax.Array]:
            def cycle(state: State, key: jax.Array) -> tuple[State, None]:  # unrolled, so the actor's turn needs no branch
                for i, subkey in enumerate(jax.random.split(key, k), 1):
                    state, _ = self.update(state, data, self.draw(subkey), train_actor=i == k)
                return state, None

            keys = jax.random.split(key, 1 + updates // k)
            return jax.lax.scan(cycle, state, keys[1:])[0], keys[0]

        state, key = self.initial_state(), jax.random.key(1)

        def train() -> None:
            nonlocal state, key
            state, key = jax.block_until_ready(scan(state, self.data, key))

        return train
