"""The worker that runs steps, on a mock card."""

import os

from glassrt.runner import worker
from tests.mock_driver import MockDriver
from tests.mock_driver.libraries import standing_in

if __name__ == "__main__":
    card = MockDriver(int(os.environ["MOCK_ARCHITECTURE"]), memory_bytes=1 << 30)
    with card.installed(), standing_in(card):
        worker.main()
