"""A real TensorBoard server."""

import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request


class Server:
    def __init__(self, logdir, fast=True):
        options = ["--host=127.0.0.1", "--port=0", f"--load_fast={'auto' if fast else 'false'}"]
        self._command = [sys.executable, "-m", "tensorboard.main", "--logdir", logdir, *options]

    def __enter__(self):
        self._process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True)
        found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in self._process.stderr)
        self.url = next(filter(None, found))[0]
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()
        self._process.stderr.close()

    def get(self, path, **query):
        url = f"{self.url}/data/{path}?{urllib.parse.urlencode(query)}"
        with urllib.request.urlopen(url, timeout=60) as response:
            return json.load(response)

    def wait_for(self, tag, runs):
        """Until so many runs have the scalar `tag`."""
        while sum(tag in own for own in self.get("plugin/scalars/tags").values()) < runs:
            time.sleep(0.2)

    def scalars(self, run, tag):
        return [tuple(point[1:]) for point in self.get("plugin/scalars/scalars", run=run, tag=tag)]

    def rows(self):
        """The HParams tab: each run's hyperparameters and metrics together."""
        request = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 20}
        groups = self.get("plugin/hparams/session_groups", request=json.dumps(request))
        return {
            group["name"]: group["hparams"]
            | {metric["name"]["tag"]: metric["value"] for metric in group["metricValues"]}
            for group in groups["sessionGroups"]
        }
