import ast
import shutil
import subprocess
import sys

import pytest

from blindband.tests.pages import ROOT

MAY_IMPORT = {"core": set(), "read": {"core"}, "audit": {"read", "core"}, "cli": {"read", "core"}}
LESSON = ["reachable.py", "closure.py", "test_blindband.py", "requirements.txt"]


def imported(path):
    """Every module that a file imports, anywhere in it, as a tuple of names."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            base = path.relative_to(ROOT).parts[:-level] if level else ()
            for alias in node.names:
                yield (*base, *(module.split(".") if module else ()), *alias.name.split("."))


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way_and_never_reach_the_lesson(folder):
    names = {name for path in (ROOT / "blindband" / folder).glob("*.py") for name in imported(path)}
    assert {name[1] for name in names if name[0] == "blindband"} - {folder} == MAY_IMPORT[folder]
    assert not {name[0] for name in names} & {"reachable", "closure", "peers"}


def test_importing_the_package_loads_nothing_heavier_than_numpy():
    code = "import sys, blindband.cli.reachable; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"torch", "jax", "transformers", "matplotlib"} & set(loaded)


def test_the_lesson_runs_alone_in_an_empty_folder(tmp_path):
    for name in LESSON:
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "blindband.py").write_text("raise ImportError")  # in case it is installed
    command = [sys.executable, "test_blindband.py", "-k", "script or hand"]
    assert "3 passed" in subprocess.check_output(command, cwd=tmp_path, text=True)
    for script in LESSON[:2]:
        out = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
        assert "0.00e+00" in out and out.isascii()
