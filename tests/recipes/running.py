import os
import sys
from unittest.mock import patch

import pytest

from torchstab.recipes.cli import main


def run(*arguments):
    """The command's exit code, or its error message."""
    argv = ["torchstab", *map(str, arguments)]
    # `seed_everything` sets variables of the environment.
    with patch.object(sys, "argv", argv), patch.dict(os.environ), pytest.raises(SystemExit) as end:
        main()
    return end.value.code
