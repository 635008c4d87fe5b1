"""Classifies a data set of digits offline, with Ray Data and a pool of engines.

    pip install ".[ray]" "ray[data]"
    python examples/batch_inference.py

On a cluster, call `ray.init("auto")` instead of entering `local_ray`.
"""

import argparse

import numpy as np

import glassrt
from glassrt.demo import MODEL, held_out_digits
from glassrt.serving import local_ray

BATCH, WORKERS = 64, 2


class Classifier:
    """Each of Ray's workers loads the engine once, and is then given one batch after another."""

    def __init__(self, engine: bytes, target: str) -> None:
        self.engine = glassrt.load(engine, target)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        probabilities = self.engine.run({"image": batch["image"]})["probabilities"]
        return {"label": batch["label"], "prediction": probabilities.argmax(axis=1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="auto", help="auto, cuda or cpu")
    profile = [(rows, 1, 8, 8) for rows in (1, BATCH, BATCH)]  # the last batch may be short
    with glassrt.build(
        MODEL, shapes={"image": profile}, target=parser.parse_args().target
    ) as built:
        engine, target = built.serialize(), built.target

    with local_ray(num_cpus=WORKERS + 1):
        import ray.data

        digits = [{"image": image, "label": label} for image, label in zip(*held_out_digits())]
        results = ray.data.from_items(digits, override_num_blocks=4).map_batches(
            Classifier,
            fn_constructor_args=(engine, target),
            batch_size=BATCH,
            compute=ray.data.ActorPoolStrategy(size=WORKERS),
            num_cpus=1,
            num_gpus=1 / WORKERS if target == "cuda" else 0,
        )
        rows = results.take_all()  # or results.write_parquet(folder)
    right = sum(row["prediction"] == row["label"] for row in rows)
    print(f"{right} of {len(rows)} digits are right, on {target}.")


if __name__ == "__main__":
    main()
