"""What each rank of `mpi.launch` runs: the same command, with its streams in the job's folder."""

import json
import os
import sys
from pathlib import Path

from lumora.cli.app import main
from lumora.cli.mpi import FOLDER_VARIABLE

if __name__ == "__main__":
    folder = Path(os.environ[FOLDER_VARIABLE])
    with (folder / "input").open() as sys.stdin, (folder / "output").open("w") as sys.stdout:
        sys.exit(main(json.loads((folder / "arguments").read_text())))
