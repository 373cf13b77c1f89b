"""The extras on each supported Python, and the choice of an interpreter."""

import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.common import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PINNED_VERSION = (ROOT / ".python-version").read_text().strip()


def get_requirement_names(extra, python_version):
    names = set()
    for requirement in map(Requirement, PROJECT["optional-dependencies"][extra]):
        if requirement.name == PROJECT["name"]:
            names.update(*(get_requirement_names(e, python_version) for e in requirement.extras))
        elif not requirement.marker or requirement.marker.evaluate(
            dict(python_version=python_version)
        ):
            names.add(requirement.name)
    return names


@pytest.mark.parametrize("extra", PROJECT["optional-dependencies"])
def test_onnxruntime_is_replaced_on_python_3_15(extra):
    pinned, latest = (get_requirement_names(extra, v) for v in (PINNED_VERSION, "3.15"))
    assert "onnxruntime" not in latest
    assert "onnxruntime" not in pinned or "openvino" in latest
    # mmengine and trackers require opencv-python, which a second build would overwrite.
    assert ("opencv-python-headless" in pinned) == (extra == "runtime-headless")


@pytest.mark.skipif(sys.platform == "win32", reason="the mock programs are shell scripts")
@pytest.mark.parametrize(
    ("programs", "expected_calls"),
    [
        ({"python3": "3.15.1", "python3.14": "3.14.8"}, ["python3.14 -m venv env"]),
        ({"python3": "3.14.0", "python3.14": None}, ["python3 -m venv env"]),
        ({"python3": "3.15.1", "uv": "0"}, ["uv venv --seed --python 3.14 env"]),
        (
            {"python3": "3.15.1"},
            [
                "python3 -m venv .",
                "python -m pip install --quiet uv",
                "uv venv --seed --python 3.14 env",
            ],
        ),
    ],
)
def test_the_environment_gets_the_pinned_interpreter(programs, expected_calls, tmp_path):
    """`programs` maps each mock on PATH to its version; None is a pyenv shim that fails."""
    for name in ("tr", "dirname", "mktemp", "rm", "mkdir", "cp"):
        (tmp_path / name).symlink_to(shutil.which(name))
    for name, version in programs.items():
        (tmp_path / name).write_text(f"""#!/bin/sh
[ "$1" = --version ] && {{ {f"echo Python {version}; exit" if version else "exit 127"}; }}
echo "${{0##*/}} $*"
[ "$3" = . ] && mkdir bin && cp "$0" bin/python && cp "$0" bin/uv
exit 0
""")
        (tmp_path / name).chmod(0o755)
    command = [shutil.which("bash"), ROOT / "tools/create_venv.sh", "env"]
    result = subprocess.run(command, env=dict(PATH=tmp_path), capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()) == (0, expected_calls), result.stderr
