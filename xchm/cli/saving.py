"""Save what a command trains, so that no training is wasted."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

from xchm.errors import StoreError
from xchm.files import staged
from xchm.model import Model, file


def train_and_save(options: Namespace, train: Callable[[], Model]) -> None:
    model = None
    try:
        # Staged first, so that a file that can't be written is refused before the training.
        with staged(options.output, options.overwrite) as draft:
            model = train()
            draft.write_bytes(file.encode(model.spec, model.weights))
    except OSError as error:
        if model is None:
            raise
        model.save(spare := Path(mkdtemp(prefix="xchm-model-"), Path(options.output).name))
        raise StoreError(f"{error} The model is not lost: copy it from {spare}.") from None
    print(model)
    print(f"Wrote {options.output}")
