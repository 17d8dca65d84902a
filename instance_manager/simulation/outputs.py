"""The files that a simulation writes: placements and plots."""

import contextlib
import csv
import importlib.util
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Final

from instance_manager.common.errors import GimError, InvalidInput
from instance_manager.simulation.fleet import Spot
from instance_manager.simulation.trace import Arrival

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curve = Sequence[tuple[float, float]]

_PLOT_SUFFIXES: Final = (".png", ".svg", ".pdf")
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS: Final = ("=", "+", "-", "@")
_ZOOM_FROM: Final = 85  # percent arrived
_DAY: Final = 86_400


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}; choose another path") from None


def check_writable(path: Path, others: Collection[Path]) -> None:
    """Leaves the path as it was, so that a run which is interrupted destroys nothing."""
    with writing(path):
        if any(path.resolve() == other.resolve() for other in others):
            raise InvalidInput(f"{path} is named twice and would be overwritten; choose another")
        existed = path.exists()
        if not path.is_fifo():  # Closing a pipe would end its reader's input.
            path.open("a").close()
        if not existed:
            path.resolve().unlink()


def check_plottable(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InvalidInput(f"cannot draw {path}; end its name with {', '.join(_PLOT_SUFFIXES)}")
    if not importlib.util.find_spec("matplotlib"):
        raise GimError("--plot needs matplotlib; run `pip install matplotlib`")


def write_placements(path: Path, arrivals: Sequence[Arrival], spots: Sequence[Spot | None]) -> None:
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("name", "node", "gpus"))
        for arrival, spot in zip(arrivals, spots, strict=True):
            node, gpus = spot or ("", ())
            writer.writerow((_as_text(arrival.name), _as_text(node), "|".join(map(str, gpus))))


def _as_text(name: str) -> str:
    return f"'{name}" if name.startswith(_FORMULA_STARTS) else name


def plot_packing(path: Path, curves: Mapping[str, Curve]) -> None:
    """Until a fleet is nearly full, all strategies place everything, so the plot starts there."""
    with _axes(path, "GPU demand arrived (% of the fleet)") as axes:
        for name, curve in curves.items():
            shown = [point for point in curve if point[0] >= _ZOOM_FROM]
            shown = shown if len(shown) > 1 else [(0, 0), *curve]
            axes.plot(*zip(*shown, strict=True), label=f"{name}: {curve[-1][1]:.2f}%")


def plot_replay(path: Path, curves: Mapping[str, Curve]) -> None:
    with _axes(path, "Days since the first arrival") as axes:
        for name, curve in curves.items():
            days, levels = [at / _DAY for at, _ in curve], [level for _, level in curve]
            axes.step(days, levels, where="post", label=name, linewidth=0.8, alpha=0.8)


@contextlib.contextmanager
def _axes(path: Path, x_label: str) -> Iterator["Axes"]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel="GPUs allocated (% of the fleet)")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    figure.legend(loc="outside right upper", frameon=False)
    with writing(path):
        figure.savefig(path, dpi=120)
