import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recipes.running import run
from torchstab.recipes import cli
from torchstab.recipes.output import tensorboard_command


@pytest.mark.parametrize("words", ["", "benchmark", "train", "predict", "reproduce"])
def test_help_loads_no_torch(words):
    script = "import sys; sys.modules['torch'] = None; import torchstab.recipes.cli as c; c.main()"
    arguments = [sys.executable, "-c", script, *words.split(), "--help"]
    assert "Usage" in subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def test_every_listed_command_has_its_own_options(capsys):
    for words in [
        *([name] for name in cli._COMMANDS),
        *(["benchmark", b] for b in cli._BENCHMARKS),
    ]:
        assert run(*words, "--help") == 0
        assert capsys.readouterr().out.count(" --") > 1


@pytest.mark.parametrize("has_script", [True, False])
def test_the_printed_tensorboard_command_needs_no_path(tmp_path, monkeypatch, has_script):
    monkeypatch.setenv("PATH", str(tmp_path))
    if not has_script:
        monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    program, *_, logdir = shlex.split(tensorboard_command(Path("-my $runs")))
    assert os.sep in program
    assert os.access(program, os.X_OK)
    assert logdir == "./-my $runs"


def test_bad_input_ends_with_a_message():
    assert "Unknown case 'nope'" in run("benchmark", "overhead", "--case=nope")
