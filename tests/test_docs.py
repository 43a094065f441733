"""The docs' links lead somewhere, and the page on users' own data runs."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, result


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_steps_from_a_table_to_a_deployed_policy(tmp_path):
    pytest.importorskip("onnxscript")
    page = (ROOT / "docs" / "own-data.md").read_text(encoding="utf-8")
    (tmp_path / "sajrip_continuous.py").symlink_to(ROOT / "sajrip_continuous.py")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    printed = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        code = code.replace("--run-dir runs/mine", "--run-dir runs/mine --total-timesteps 4")
        command = [language, "-c", code]
        printed.append(subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True, text=True).stdout)
    from_torch, from_onnx = (json.loads(text.splitlines()[-1])[0] for text in printed[-2:])
    assert 0 <= from_torch[0] <= 100 and 600 <= from_torch[1] <= 3000 and from_onnx == pytest.approx(from_torch, rel=1e-4)
    summary = result(tmp_path / "runs" / "mine")
    assert summary["recipe"] == "tuned" and list(summary["verdict"]["action_distance"]) == ["valve", "pump"]


def test_the_package_depends_on_requirements_txt_without_the_tests_tools():
    lines = (ROOT / "requirements.txt").read_text().split("# For the tests")[0].splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == [line.split("#")[0].strip() for line in lines]
