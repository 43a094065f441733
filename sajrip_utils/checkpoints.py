"""checkpoint.pt, the one record of a run: writing it whole, and reading any version of it."""

import io
import pickle
import zipfile
from pathlib import Path

import torch

from d4rl_tasks import UserError
from d4rl_tasks.files import replacing
from sajrip_utils import settings
from sajrip_utils.protocols import Checkpoint

FORMAT_VERSION = 2
OF_THE_END = ("result.json", "policy.pt2")  # they describe one checkpoint, and go when it does


def write(run_dir: Path, checkpoint: Checkpoint) -> None:
    torch.save(checkpoint | {"format_version": FORMAT_VERSION}, buffer := io.BytesIO())
    try:
        with replacing(run_dir / "checkpoint.pt") as scratch:
            scratch.write_bytes(buffer.getbuffer())
            for name in OF_THE_END:
                (run_dir / name).unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {run_dir / 'checkpoint.pt'}: {error.strerror}. The earlier one is intact.") from error


def read(run_dir: Path) -> Checkpoint:
    path = run_dir / "checkpoint.pt"
    if not path.is_file():
        raise UserError(f"{run_dir} holds no checkpoint.pt")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's checksums
            intact = archive.testzip() is None
        saved = torch.load(path, map_location="cpu", weights_only=True) if intact else None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError):
        saved = None
    if not isinstance(saved, dict) or "format_version" not in saved:
        raise UserError(f"{path} is damaged, or was not written by these scripts")
    if saved["format_version"] not in (1, FORMAT_VERSION):
        raise UserError(f"{path} has format version {saved['format_version']}; a later release is needed to read it")
    if saved["format_version"] == 1:  # it kept the latest batch's losses, which stand in for a mean if no row has them yet
        latest, is_logged = saved.pop("latest"), saved["step"] % saved["args"]["eval_frequency"] == 0
        sums = {} if is_logged else {tag: (value, 1) for tag, value in latest.items()}
        saved |= {"sums": sums, "others": {}, "scripts": [], "cpu_seconds": None}
    return saved | {"args": settings.completed(saved["args"])}


def read_if_begun(run_dir: Path | None) -> Checkpoint | None:
    """The checkpoint to resume from. A folder with no updates in it binds nobody."""
    if run_dir is None or not (run_dir / "checkpoint.pt").exists():
        return None
    saved = read(run_dir)
    return saved if saved["step"] else None
