"""Runs each turn of the pickled cases on a GPU, with every tensor in an allocation of its own."""

import pickle
import sys

from glassrt.runner.bench import Bench
from glassrt.runtime.cuda.device import CudaDevice

if __name__ == "__main__":
    bench = Bench(CudaDevice(0))
    with open(sys.argv[1], "rb") as file:
        while file.peek():
            case = pickle.load(file)
            print("running", case.step.name, case.step.variants[0].tactic, flush=True)
            bench.place_apart(case)
            bench.load()
            bench.reset(bench.addresses)
            bench.device.execute(bench.chain(1 + case.plan.kernels[0].spreads))
