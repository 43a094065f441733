"""The fast paths compute what the plain code does. How fast they are is for the benchmarks to say."""

import numpy as np
import pytest
import torch
from helpers import CPU
from torch.utils._python_dispatch import TorchDispatchMode

import sajrip_continuous
import sajrip_gaussian_ablation
from benchmark import target_error
from benchmark.baselines.eager import Eager
from benchmark.baselines.synthetic import random_task
from d4rl_tasks import UserError
from d4rl_tasks.data import generate
from sajrip_utils import checkpoints, devices, speed
from sajrip_utils.saved_runs import load_data

TASK = random_task(6, 2, rows=200)
BOTH_SCRIPTS = pytest.mark.parametrize("script", [sajrip_continuous, sajrip_gaussian_ablation])


@pytest.mark.parametrize("shape", [(512, 400, 300), (3264, 400, 300), (3264, 23, 400), (400, 512, 300), (3264, 300, 6)])
@devices.torch_settings()
def test_float32_products_keep_their_precision(shape):
    x, w = torch.randn(shape[:2]), torch.randn(shape[2], shape[1])
    exact = x.double() @ w.double().T
    for product in (x @ w.T, torch.nn.functional.linear(x, w, torch.zeros(shape[2]))):
        assert (product - exact).norm() < 1e-6 * exact.norm()


def test_a_library_that_rounds_float32_is_not_used(monkeypatch):
    monkeypatch.setattr(devices.F, "linear", lambda x, w: x.bfloat16().float() @ w.T)
    with devices.torch_settings():
        assert devices._cpu_precision.__wrapped__() == "ieee"


@BOTH_SCRIPTS
@pytest.mark.parametrize("state_dim", [3, 11])  # the actor has offsets only in the second
def test_every_path_keeps_the_precision_rule_on_trained_weights(script, state_dim, train, tmp_path, monkeypatch):
    data = {}
    if state_dim == 11:
        generate.save(
            tmp_path / "data.hdf5", generate.roll_out("hopper-medium-v0", lambda _, rng: rng.uniform(-1, 1, 3), 3000, 0)
        )
        data = {"env_id": "hopper-medium-v0", "dataset_path": tmp_path / "data.hdf5"}
    folder = train(script=script, total_timesteps=600, eval_frequency=600, batch_size=64, tau=0.05, q_lr=1e-3, **data)
    saved = checkpoints.read(folder)
    monkeypatch.setattr(speed, "offsets_pay", lambda *_: True)  # emulated where bfloat16 is not native
    can_compile = script is sajrip_continuous and speed.should_compile(None, CPU, 10**6, 512, 51)
    paths = {name: path for name, path in target_error.PATHS.items() if can_compile or not path["compile"]}
    task = load_data(saved)
    effect, errors = target_error.precision(saved, task, CPU, paths)
    assert errors["float32"] < errors["offsets"]
    assert max(errors.values()) < effect

    def rounded_whole(layer, x):
        return torch.nn.functional.linear(x.bfloat16(), layer.weight.bfloat16()) + layer.bias

    monkeypatch.setattr(speed.OffsetLinear, "forward", rounded_whole)  # the rule must catch plain bfloat16
    plain = target_error.precision(saved, task, CPU, {"plain": paths["offsets"]})[1]["plain"]
    assert plain > (effect if state_dim == 3 else 2 * errors["offsets"])  # the hopper's Q is too small to break the rule


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        self.calls.append((function, getattr(output, "shape", None)))
        return output


@BOTH_SCRIPTS
@pytest.mark.parametrize("mode", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("mirrored_noise", [False, True])
def test_an_update_can_be_captured(script, mode, mirrored_noise):
    """It reads no value on the host, and runs the same operations on the same shapes every time."""
    args = script.Args(batch_size=8, num_smooth_states=8, mirrored_noise=mirrored_noise, compile=False)
    update = script.speed_up(script.Agent(args, TASK, CPU))
    update(*mode)
    traces = []
    for _ in range(2):
        with Recorder() as recorder:
            update(*mode)
        traces.append(recorder.calls)
    assert traces[0] == traces[1]
    functions = {function for function, _ in traces[0]}
    assert torch.ops.aten._fused_adam_.default in functions
    assert not [function for function in functions if torch.Tag.data_dependent_output in function.tags]
    assert torch.ops.aten.nonzero.default not in functions


@pytest.mark.parametrize(("script", "recipe"), [(sajrip_continuous, "tuned"), (sajrip_gaussian_ablation, "paper")])
def test_the_target_has_no_graph_break_and_compiles_once(script, recipe):
    def losses(compiled):
        torch.manual_seed(0)
        agent = script.Agent(script.Args(recipe=recipe, batch_size=8, num_smooth_states=3), TASK, CPU)
        if compiled:
            agent.smoothed_value = torch.compile(agent.smoothed_value, fullgraph=True, dynamic=False, backend="aot_eager")
        with torch._dynamo.config.patch(error_on_recompile=True):
            return [agent.update(step % 2 == 0, step <= 2) for step in range(1, 7)]

    torch.compiler.reset()
    torch.testing.assert_close(losses(compiled=True), losses(compiled=False))


@pytest.mark.parametrize(("recipe", "expected"), [("tuned", 1), ("paper", 2)])
def test_a_small_update_leaves_the_other_cores_to_evaluation(recipe, expected, monkeypatch):
    def stop(_):
        raise InterruptedError(torch.get_num_threads())

    monkeypatch.setattr(sajrip_continuous, "speed_up", stop)
    monkeypatch.setattr(devices.machine, "cores", lambda: 2)
    monkeypatch.setattr(sajrip_continuous.recipes, "load_task", lambda *_: TASK)
    with devices.torch_settings(threads=2), pytest.raises(InterruptedError) as stopped:
        sajrip_continuous.train(sajrip_continuous.Args(recipe=recipe, cuda=False))
    assert stopped.value.args == (expected,)


def test_compiling_is_for_long_runs_with_a_compiler(monkeypatch):
    assert not speed.should_compile(None, CPU, 1000, 512, 51)
    assert not speed.should_compile(None, CPU, 10**6, 512, 1)
    assert not speed.should_compile(False, CPU, 10**6, 512, 51)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not speed.should_compile(None, CPU, 10**6, 512, 51)
    with pytest.raises(UserError, match="needs a C"):
        speed.should_compile(True, CPU, 10, 512, 51)


def broken(*_):
    raise RuntimeError("no Triton\nand a long story")


@pytest.mark.parametrize("stage", ["torch.compile itself", "the first call"])
def test_a_failure_to_compile_costs_one_line_unless_it_was_asked_for(stage, monkeypatch, capsys):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=broken) if stage == "the first call" else broken())
    square, x = speed.compiled(lambda x: x * x, asked=None), torch.tensor(3.0)
    assert square(x) == square(x) == 9
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("going on without torch.compile") and "no Triton" in line
    with pytest.raises(UserError, match=r"--compile failed.*no Triton"):
        speed.compiled(lambda x: x * x, asked=True)(x)


def test_the_jax_baseline_asks_for_float32_in_every_product():
    pytest.importorskip("optax")
    from benchmark.baselines.jax_version import Jax, jax

    baseline = Jax(sajrip_continuous.Args(batch_size=4, num_smooth_states=1), TASK)
    trace = jax.make_jaxpr(
        lambda: baseline.update(baseline.initial_state(), baseline.data, baseline.draw(jax.random.key(0)), True)
    )
    precisions = [step.params["precision"] for step in trace().eqns if step.primitive.name == "dot_general"]
    assert len(precisions) > 50 and set(precisions) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_the_jax_baseline_does_the_same_work():
    pytest.importorskip("optax")
    from benchmark.baselines.jax_version import Jax

    args = sajrip_continuous.Args(batch_size=16, num_smooth_states=3, sigma_bellman=0.3, sigma_joint=0.2, tau=0.3, log_alpha=0.0)
    torch.manual_seed(0)
    oracle, baseline = Eager(args, TASK, CPU), Jax(args, TASK)

    def layers(net):
        return [(layer.weight.detach().numpy().T.copy(), layer.bias.detach().numpy().copy()) for layer in net[::2]]

    nets = {"actor": layers(oracle.actor), "critics": [layers(oracle.qf1), layers(oracle.qf2)]}
    state = baseline.initial_state() | {"nets": nets | {"discriminator": layers(oracle.discriminator)}, "targets": nets}
    for seed in range(3):
        torch.manual_seed(seed)
        noise = {"rows": torch.randint(200, (16,)), "eps": torch.randn(16, 3, 6), "z_target": torch.randn(64, 3)}
        noise |= {"fake_rows": torch.randint(200, (16,)), "eps_fake": torch.randn(16, 6), "z_fake": torch.randn(16, 3)}
        noise |= {"z_own": torch.randn(16, 3), "labels": 0.8 + 0.2 * torch.rand(16, 1)}
        noise = {name: value.numpy() for name, value in noise.items()}
        state, losses = baseline.update(state, baseline.data, noise, train_actor=True)
        torch.manual_seed(seed)
        expected = [loss.item() for loss in oracle.update(True, False).values()]
        np.testing.assert_allclose([losses[name] for name in ("critics", "actor", "discriminator")], expected, rtol=1e-3)
