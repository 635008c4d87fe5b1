"""Runs several contexts of one engine at once, each in a thread of its own."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor


def _bits(outputs):
    return {name: array.tobytes() for name, array in outputs.items()}


def run_together(engine, feeds, contexts, seconds):
    """How many runs there were, and how many differed in any bit from a run alone on the card.

    Each context takes all the feeds at least once, and starts with another than its neighbour.
    """
    alone = engine.context(graphs=False)
    cases = [(feed, _bits(alone.run(feed))) for feed in feeds]
    ready = threading.Barrier(contexts, timeout=60)

    def work(number):
        context, outcomes = engine.context(), []
        ready.wait()
        end = time.monotonic() + seconds
        for feed, expected in itertools.islice(itertools.cycle(cases), number, None):
            outcomes.append(_bits(context.run(feed)) == expected)
            if len(outcomes) >= len(cases) and time.monotonic() > end:
                break
        return outcomes

    with ThreadPoolExecutor(contexts) as pool:
        outcomes = list(itertools.chain(*pool.map(work, range(contexts))))
    return len(outcomes), outcomes.count(False)
