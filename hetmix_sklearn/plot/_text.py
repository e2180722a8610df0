"""Plain text on a figure, whichever of Matplotlib's text engines is in use."""

import matplotlib.pyplot as plt
from matplotlib.text import Text

from .._report.latex import can_typeset, escaped


def make_literal(*texts: Text) -> None:
    """Escape each text, so that no character of it is markup.

    Switching markup off would do as much, but also for a formula that the user puts there later.
    """
    for text in texts:
        plain = text.get_text()
        if plt.rcParams["text.usetex"] and can_typeset(plain):
            text.set(text=escaped(plain), usetex=True)
        else:
            text.set(text=plain.replace("$", r"\$"), usetex=False, parse_math=True)
