import json
import shlex
from pathlib import Path

import pytest

import closure
import reachable

SCRIPTS = {"reachable.py": reachable, "closure.py": closure}


@pytest.fixture
def run(capsys):
    def run(command):
        script, *flags = shlex.split(command)
        return SCRIPTS[script].main(flags), *capsys.readouterr()

    return run


@pytest.fixture
def ask(run):
    def ask(command):
        status, out, _ = run(f"{command} --json")
        assert status == 0
        return json.loads(out)

    return ask


@pytest.fixture
def mistral(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text('{"model_type": "mistral", "max_position_embeddings": 32768}')
