"""The docs' links lead somewhere, and the page on users' own data runs."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_steps_from_arrays_to_a_deployed_policy(tmp_path):
    page = (ROOT / "docs" / "own-data.md").read_text(encoding="utf-8").split("## Is the GAN")[0]
    (tmp_path / "sajrip_continuous.py").symlink_to(ROOT / "sajrip_continuous.py")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        command = [language, "-c", code.replace("--total-timesteps 5000", "--total-timesteps 5")]
        output = subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True, text=True).stdout
    assert -2 <= float(output.strip("[]\n")) <= 2


def test_the_package_depends_on_requirements_txt_without_the_tests_tools():
    lines = (ROOT / "requirements.txt").read_text().split("# For the tests")[0].splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == [line.split("#")[0].strip() for line in lines]
