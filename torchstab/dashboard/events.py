"""TensorBoard's event files: finding a few events in a run, and writing a small file."""

from __future__ import annotations

import io
import os
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from fsspec.core import url_to_fs
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from torchstab.dashboard.folders import write_bytes

_HEADER, _CHECKSUM = struct.Struct("<Q4x"), 4
_LARGEST = 2**20


def find_events(folder: str, words: Sequence[str]) -> Iterator[Event]:
    """The events that the run's writers have written, and that contain one of `words`."""
    wanted = [word.encode() for word in words]
    files, root = url_to_fs(folder)
    for path in sorted(files.find(root, maxdepth=1)):
        if os.path.basename(path).startswith("events.out.tfevents"):
            with files.open(path, "rb") as file:
                for record in _records(file):
                    if any(word in record for word in wanted):
                        yield Event.FromString(record)


def write_events(path: str, summaries: Iterable[Summary]) -> None:
    """Write a whole event file."""
    events = [Event(file_version="brain.Event:2"), *(Event(summary=each) for each in summaries)]
    writer = RecordWriter(file := io.BytesIO())
    for event in events:
        event.wall_time = time.time()
        writer.write(event.SerializeToString())
    write_bytes(path, file.getvalue())


def _records(file: IO[bytes]) -> Iterator[bytes]:
    # TensorBoard's own reader checks every byte in Python, at a few megabytes a second.
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        (size,) = _HEADER.unpack(header)
        if size > _LARGEST:
            file.seek(size, os.SEEK_CUR)
        elif len(record := file.read(size)) == size:  # A kill may have cut the last one short.
            yield record
        file.seek(_CHECKSUM, os.SEEK_CUR)
