"""Points crosslane at the fake machine in $FAKE_AMD. As a program, it is the crosslane command."""

import os
from pathlib import Path

from crosslane.preemption.amd import guest_setup

guest_setup.DEVICE = str(Path(os.environ["FAKE_AMD"], "kfd"))
guest_setup.LIVE_NODES = Path(os.environ["FAKE_AMD"], "nodes")

if __name__ == "__main__":
    from crosslane.cli import main

    main()
