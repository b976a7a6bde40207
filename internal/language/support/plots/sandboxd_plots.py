"""A matplotlib backend whose show() saves each figure as a PNG in ARTIFACT_DIR."""
import itertools
import os

from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg


def save(figure):
    folder = os.environ.get("ARTIFACT_DIR", ".")
    os.makedirs(folder, exist_ok=True)
    for number in itertools.count(1):
        try:
            file = open(os.path.join(folder, f"plot-{number}.png"), "xb")
        except FileExistsError:
            continue
        with file:
            return figure.savefig(file, format="png", bbox_inches="tight")


class FigureManager(FigureManagerBase):
    def show(self):
        save(self.canvas.figure)


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager


def show(*_, **__):
    from matplotlib import pyplot

    for number in pyplot.get_fignums():
        save(pyplot.figure(number))
    pyplot.close("all")
