"""The wheel holds everything, and does the main job away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import mechx

ROOT = Path(__file__).parents[2]


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    with zipfile.ZipFile(next(builder.build(directory=str(tmp_path), versions=["standard"]))) as wheel:
        wheel.extractall(site := tmp_path / "site")
        packed = set(wheel.namelist())
    sources = [path for path in ROOT.glob("src/mechx/**/*.*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.relative_to(ROOT / "src").as_posix() for path in sources} <= packed
    assert "mechx/py.typed" in packed and any(name.endswith("licenses/LICENSE") for name in packed)

    script = (
        "from importlib.metadata import distribution; import mechx; print(mechx.__file__);"
        "distribution('mechx').entry_points['mechx'].load()()"
    )
    arguments = [
        "circuit",
        "distilgpt2",
        "ioi",
        "--threshold",
        "0.1",
        "--set",
        "granularity=layer",
        "--set",
        "task.n=4",
    ]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, env=environment, text=True
    )
    assert printed.startswith(str(site)) and "logit_diff" in printed
    circuit = mechx.load(tmp_path / "runs/ioi/circuit.json")
    assert len(circuit) > 0
    for name in ("circuit.svg", "explorer.html"):
        assert f"{len(circuit)} of 91 edges" in (tmp_path / "runs/ioi" / name).read_text(encoding="utf-8")
