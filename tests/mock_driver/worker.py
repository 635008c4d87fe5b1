"""The worker that runs steps, on a mock card."""

import os

from glassrt.runner import worker
from tests.mock_driver import MockDriver

if __name__ == "__main__":
    with MockDriver(int(os.environ["MOCK_ARCHITECTURE"]), memory_bytes=1 << 30).installed():
        worker.main()
