"""TensorBoard's event files: finding a few events in them, and adding a file of our own."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

OUR_SUFFIX = ".torchstab.tfevents"
_HEADER, _CHECKSUM = struct.Struct("<Q4x"), 4
_LARGEST = 2**20


def find_events(folder: Path, words: Sequence[str], limit: int | None = None) -> Iterator[Event]:
    """The run's events that contain one of `words`, among the first `limit` of each file."""
    wanted = [word.encode() for word in words]
    for path in sorted(folder.glob("*tfevents*")):
        if not path.name.endswith(OUR_SUFFIX) and path.is_file():
            for record in islice(_records(path), limit):
                if any(word in record for word in wanted):
                    yield Event.FromString(record)


def write_events(path: Path, events: Sequence[Event]) -> None:
    """Write a whole event file."""
    version = Event(wall_time=events[0].wall_time, file_version="brain.Event:2")
    with open(path, "wb") as file:
        for event in (version, *events):
            RecordWriter(file).write(event.SerializeToString())


def _records(path: Path) -> Iterable[bytes]:
    # TensorBoard's own reader checks every byte in Python, at a few megabytes a second.
    with open(path, "rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            (size,) = _HEADER.unpack(header)
            if size > _LARGEST:
                file.seek(size, os.SEEK_CUR)
            elif len(record := file.read(size)) == size:  # A kill may have cut the last one short.
                yield record
            file.seek(_CHECKSUM, os.SEEK_CUR)
