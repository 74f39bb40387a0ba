from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from knn_xp.cli import main


@dataclass
class CommandRunner:
    """Runs `knn-xp` in this process. `command` is split at spaces, and `arguments` are not."""

    capsys: object

    def run(self, command, *arguments):
        """Return the exit status, standard output and standard error."""
        try:
            status = main([*command.split(), *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *self.capsys.readouterr()

    def __call__(self, command, *arguments):
        status, stdout, stderr = self.run(command, *arguments)
        assert (status, stderr) == (0, "")
        return stdout

    def get_table(self, command, *arguments):
        self(command, *arguments, "--out", "table.csv")
        return pd.read_csv("table.csv", keep_default_na=False)

    def get_error(self, command, *arguments):
        status, stdout, stderr = self.run(command, *arguments)
        assert status != 0
        assert stdout == ""
        assert stderr.startswith("knn-xp: error: ")
        assert stderr.count("\n") == 1
        return stderr


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CommandRunner(capsys)


@pytest.fixture
def houses(cli):
    """A small regression data set, also saved as houses.csv."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "größe": rng.normal(size=40).round(4),
            "plot area": rng.uniform(500, 9000, 40).round(2),
            "rooms": rng.integers(1, 6, 40),
        }
    )
    frame["price"] = (3 * frame["größe"] ** 2 + frame["plot area"] / 1e3).round(2)
    frame.to_csv("houses.csv", index=False)
    return frame
