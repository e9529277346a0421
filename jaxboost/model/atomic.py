"""Replace a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, chunks: Iterable[Any]) -> None:
    """Write bytes beside ``path``, flush them to the disk, and rename. After any failure the old file is intact."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write to {os.fspath(path)!r}: it is a folder or a device. Give the name of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write to {os.fspath(path)!r}: the folder {str(target.parent)!r} is not there.")
    draft = target.with_name(f".jaxboost-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
