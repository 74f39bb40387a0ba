"""What earlier releases pickled. This is the only package that knows their names.

Before version 3, a pickle named internal classes and held their attributes as they stood. Loading
one takes two steps:

1. `importer` resolves each global in `old_names`. An object that users hold, such as a fitted
   model, resolves to today's class, and each of its internal parts to an inert placeholder.
2. That class hands the old attributes to `convert_state`, which returns the state of version 3.

Nothing here imports the rest of the package, or knows its layout. It relies only on the stored
format of version 3 and on documented names.
"""

from knn_xp.migrations.importer import install_old_names
from knn_xp.migrations.states import convert_state

__all__ = ["convert_state", "install_old_names"]
