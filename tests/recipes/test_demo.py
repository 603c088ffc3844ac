import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.recipes.running import run


def test_the_demo_learns_and_says_what_happened(tmp_path, capsys):
    assert run("demo", "--epochs=4", "--logdir", tmp_path / "my runs") == 0
    output = capsys.readouterr().out
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 65
    assert "Restored the weights" in output
    assert f"tensorboard --logdir '{tmp_path}/my runs'" in output
    events = EventAccumulator(str(tmp_path / "my runs/demo/version_0")).Reload()
    assert len(events.Tags()["images"]) == 4
