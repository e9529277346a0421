"""What the pictures share: new axes, and text that stays text."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # for any text that holds the user's words


def new_axes(width: float = 6.4, height: float = 4.0, n_columns: int = 1) -> Any:
    figure, axes = plt.subplots(1, n_columns, figsize=(width, height), layout="constrained")
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def short(text: object, width: int = 40) -> str:
    """One line of at most ``width`` printable characters."""
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
    return line if len(line) <= width else line[: width - 1] + "…"


def legend(ax: Axes) -> None:
    """A legend of everything that has a label."""
    for text in ax.legend(frameon=False).get_texts():
        text.update(PLAIN)


def output_position(outputs: tuple[str, ...] | None, n_outputs: int, output: str | int) -> int:
    if outputs and output in outputs:
        return outputs.index(output)
    if isinstance(output, str) or not 0 <= output < n_outputs:
        names = f" or one of {outputs}" if outputs else ""
        raise ValueError(f"output must be a position below {n_outputs}{names}, but it is {output!r}.")
    return output
