"""`torchstab predict`: a saved model's classes and probabilities for new images."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from torchstab.recipes.train.layout import files_under, is_image, printable


def predict(
    model: Annotated[Path, Argument(help="A model.pt from `torchstab train`, or its folder.")],
    paths: Annotated[list[Path], Argument(help="Image files, and folders of them at any depth.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A CSV file to write.", show_default="print it")
    ] = None,
    coverage: Annotated[
        float | None,
        Option(help="Add a set of classes that holds the true one this often, such as 0.9."),
    ] = None,
) -> None:
    """Give each image's most likely class, and the calibrated probability of every class."""
    if output is not None:
        _require_harmless(output, [model, *paths])
    # Imported here, so that `--help` need not load torch.
    import pandas as pd
    from torch import Tensor

    from torchstab.recipes.train.classifier import ImageClassifier, best_device
    from torchstab.recipes.train.images import read_each
    from torchstab.recipes.train.tables import as_csv, write_csv

    classifier = ImageClassifier.load(model / "model.pt" if model.is_dir() else model)
    if coverage is not None:  # A coverage that cannot be had is refused before any image is read.
        classifier.sets(classifier.logits([]), coverage)
    classifier.network.to(best_device())
    files, faults = _find_images(paths)
    names = []

    def readable() -> Iterator[Tensor]:
        for found, file in zip(
            read_each(classifier.prepare, files, "Predicting"), files, strict=True
        ):
            if isinstance(found, str):
                faults.append(f"{printable(file)}: {found}")
            else:
                names.append(printable(file))
                yield found

    logits = classifier.logits(readable())
    probabilities = logits.softmax(1).numpy()
    table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classifier.classes])
    if coverage is not None:
        table.insert(0, "set", ["|".join(own) for own in classifier.sets(logits, coverage)])
    table.insert(0, "predicted", [classifier.classes[i] for i in probabilities.argmax(1)])
    table.insert(0, "file", names)
    if names and output is None:
        print(as_csv(table), end="")
    elif names and output is not None:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_csv(table, output)
        print(f"Predicted {len(names):,} image(s). Wrote {printable(output)}.")
    if faults:
        print(f"Could not predict {len(faults):,}:", *faults, sep="\n  ", file=sys.stderr)
        raise Exit(1)


def _find_images(paths: list[Path]) -> tuple[list[Path], list[str]]:
    """Each file once, and the faults. A file that is named is tried, whatever its extension."""
    files, faults = [], []
    for path in paths:
        try:
            found = list(filter(is_image, files_under(path))) if path.is_dir() else [path]
        except OSError as error:
            faults.append(f"{printable(error.filename)}: {error.strerror}")
            continue
        if not found:
            faults.append(f"{printable(path)}: this folder has no images")
        files += found
    return list(dict.fromkeys(files)), faults


def _require_harmless(output: Path, inputs: list[Path]) -> None:
    """`--output *.jpg`, with the file's name forgotten, would write over the first image."""
    is_input = any(output.resolve() == path.resolve() for path in inputs)
    if is_input or is_image(output) or output.suffix in (".pt", ".ckpt") or output.is_dir():
        raise ValueError(
            f"--output {output} is a folder, an image or a model. Pass the name of a CSV file."
        )
