"""Train this packed run, or resume it: pip install -r requirements.txt, then python run.py."""

import argparse
import os
import sys
from pathlib import Path

RUN = Path(__file__).resolve().parent


def main() -> None:
    sys.path.insert(0, str(RUN / "code"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
    from msgspec.structs import replace

    from dopplerlens.core.jobs.control import resume_in_foreground
    from dopplerlens.core.jobs.records import read_job
    from dopplerlens.core.utils.errors import UserError

    try:
        launch = read_job(RUN).launch
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--device", choices=("auto", "cpu", "cuda", "mps"), default=launch.device)
        parser.add_argument("--processes", type=int, default=launch.processes)
        launch = replace(launch, **vars(parser.parse_args()))
        print(f"The log is {RUN / 'log.txt'}", flush=True)
        ended = resume_in_foreground(RUN, launch=launch)
    except UserError as error:
        sys.exit(f"Error: {error}")
    if ended.state != "finished":
        sys.exit(ended.explanation)
    print("Finished. Copy this folder back, and load it as a model.")


if __name__ == "__main__":
    main()
