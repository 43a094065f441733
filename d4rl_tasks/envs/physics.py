"""Today's MuJoCo, set to compute what MuJoCo 2.1.0 did."""

import sys
from typing import Any

import mujoco
import numpy as np

RK4_WEIGHTS = np.array([[3, 0, 0, 0], [0, 3, 0, 0], [0, 0, 6, 0], [1, 2, 2, 1]]) / 6  # three trial states, then the step


def _report(warning: str) -> None:
    """MuJoCo's own handler would also write MUJOCO_LOG.TXT into the working directory."""
    if "settotalmass" not in warning:  # about the model file of Gymnasium's HalfCheetah ids, which a user cannot change
        print(f"MuJoCo: {warning}", file=sys.stderr)


mujoco.set_mju_user_warning(_report)


def compile_with_old_masses(spec: Any) -> tuple[Any, Any]:
    """The model and data of an MjSpec. Up to MuJoCo 2.1.0, a capsule weighed as much as a cylinder of half-length h + r/2."""
    total_mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1  # a deprecated attribute; applied below
    model = spec.compile()
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            capsule = model.geom(geom.id)
            radius, half_length = capsule.size[:2]
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_CYLINDER, [radius, half_length + radius / 2, 0]
            geom.fromto, geom.pos, geom.quat = np.full(6, np.nan), capsule.pos, capsule.quat
    cylinders = spec.compile()
    for field in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
        getattr(model, field)[:] = getattr(cylinders, field)
    if total_mass > 0:
        mujoco.mj_setTotalmass(model, total_mass)
    mujoco.mj_setConst(model, mujoco.MjData(model))  # it leaves its data in another pose than the first
    return model, mujoco.MjData(model)


def restore_contacts(model: Any) -> None:
    """Undo the later changes to collision detection: a new convex solver, several contacts to a pair, and summed margins."""
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_NATIVECCD) | int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)
    model.geom_margin[:] /= 2


def runge_kutta_step(model: Any, data: Any) -> None:
    """The classical RK4 step, as MuJoCo 2.1.0 took it. `mj_step` now turns a free body differently within the step."""
    qpos, qvel, rates = data.qpos.copy(), data.qvel.copy(), np.zeros((4, 2 * model.nv))
    for stage, weights in enumerate(RK4_WEIGHTS):
        mujoco.mj_forward(model, data)
        rates[stage, : model.nv], rates[stage, model.nv :] = data.qvel, data.qacc
        velocity, acceleration = (weights @ rates).reshape(2, -1)
        data.qpos, data.qvel, data.qacc_warmstart = qpos, qvel + model.opt.timestep * acceleration, data.qacc
        mujoco.mj_integratePos(model, data.qpos, velocity, model.opt.timestep)
    data.time += model.opt.timestep
