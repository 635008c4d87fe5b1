"""The `ai.onnx.ml` operators, with seeded random types, shapes and attributes."""

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.models import check, normal
from tests.support.single_node import Given, at_run_time, integers, node_model, seeds

SIZES = [{"n": 9}, {"n": 1}]
TYPES = (np.float32, np.float64, np.int32, np.int64)
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
CLASSIFIED = ["label", "scores"]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def floats(self, count):
        return self.rng.standard_normal(count).tolist()

    def labels(self, count):
        return self.rng.permutation(99 + count)[:count].tolist()

    def features(self, types=TYPES, shapes=("n 4", "n 4", "4")):
        dtype = self.one(*types)
        return Given(self.one(*shapes), lambda s, seed: normal(*s, seed=seed, scale=2, dtype=dtype))

    def kernel(self):
        kind = self.one("LINEAR", "POLY", "RBF", "RBF", "SIGMOID")
        return {"kernel_type": kind, "kernel_params": [0.1, 0.5, self.one(2.0, 3.0)]}


def scaler(draw):
    count = draw.one(1, 4)
    return [draw.features()], {"offset": draw.floats(count), "scale": draw.floats(count)}


def normalizer(draw):
    x = draw.one(draw.features(), integers("n 2", -1, 2, np.float32))
    return [x], {"norm": draw.one("MAX", "L1", "L2")}


def binarizer(draw):
    return [integers("n 2 3", -2, 3, np.float32)], draw.one({}, {"threshold": 1.0})


def imputer(draw):
    count = draw.one(1, 4)
    holes = Given("n 4", lambda shape, seed: np.where((x := normal(*shape)) < 0, np.nan, x))
    floats = {"imputed_value_floats": draw.floats(count)}
    whole = {"imputed_value_int64s": draw.labels(count), "replaced_value_int64": -1}
    return draw.one(
        ([holes], {**floats, "replaced_value_float": np.nan}),
        ([integers("n 4", 0, 3, np.float32)], {**floats, "replaced_value_float": 2.0}),
        ([integers("n 4", -1, 2)], whole),
    )


def extractor(draw):
    indices = draw.one(np.int64([3, 0, 3]), np.int64(2), integers("n 2", 0, 4))
    return [draw.features(shapes=("4", "n 4", "n 2 4")), indices], {}


def vectorizer(draw):
    dtype = [draw.one(*TYPES)]
    inputs = [draw.features(dtype, [dims]) for dims in ("n 4", "n 2 2", "n 1")]
    return inputs, {"inputdimensions": draw.one([4, 4, 1], [2, 6, 1])}


def one_hot(draw):
    dtype, zeros = draw.one(np.int64, np.float32, np.float64), draw.one(0, 1)
    x = integers(draw.one("n", "n 2"), -1, 3 + 2 * zeros, dtype)
    return [x], {"cats_int64s": [2, -1, 0, 1], "zeros": zeros}


def label_encoder(draw):
    count = draw.one(1, 2, 40, 5000)
    keys = (draw.rng.permutation(count + 3)[:count] - 2).tolist()
    x = integers("n 5", -3, count + 2)
    holes = Given("n 5", lambda s, seed: np.float32(np.where((k := x.make(s, 0)) == 0, np.nan, k)))
    given, by = draw.one(
        (x, {"keys_int64s": keys}),
        (x, {"keys_int64s": [*keys[1:], keys[-1]]}),
        (holes, {"keys_floats": [np.nan, *map(float, keys[1:])]}),
        (holes, {"keys_tensor": onnx.numpy_helper.from_array(np.float32(keys))}),
    )
    values = draw.one(
        {"values_int64s": draw.labels(count)},
        {"values_int64s": draw.labels(count), "default_int64": 1 << 40},
        {"values_floats": draw.floats(count), "default_float": 7.0},
        {
            "values_tensor": onnx.numpy_helper.from_array(np.int64(draw.labels(count))),
            "default_tensor": onnx.numpy_helper.from_array(np.int64([-5])),
        },
    )
    return [given], by | values


def linear_regressor(draw):
    targets = draw.one(1, 3)
    attributes = {"coefficients": draw.floats(4 * targets), "targets": targets}
    attributes |= draw.one({}, {"intercepts": draw.floats(targets)})
    attributes |= draw.one(
        {"post_transform": draw.one(*TRANSFORMS)},
        {"post_transform": "PROBIT", "coefficients": [0.02] * 4 * targets},
    )
    if attributes["post_transform"] == "PROBIT":
        attributes["intercepts"] = [0.2] * targets
    return [draw.features([np.float32], ["n 4"])], attributes


def linear_classifier(draw):
    rows, labels = draw.one((1, 2), (2, 2), (5, 5), (5, 5))
    return [draw.features()], {
        "coefficients": draw.floats(4 * rows),
        "intercepts": draw.floats(rows),
        "classlabels_ints": draw.labels(labels),
        "post_transform": draw.one(*TRANSFORMS),
        "multi_class": draw.one(0, 1),
        "outputs": CLASSIFIED,
    }


def svm_regressor(draw):
    vectors = {"n_supports": 7, "support_vectors": draw.floats(28), "coefficients": draw.floats(7)}
    attributes = draw.one(vectors, vectors, {"coefficients": draw.floats(4)}) | draw.kernel()
    attributes |= {"rho": draw.floats(1), "one_class": draw.one(0, 0, 1)}
    return [draw.features([np.float32])], attributes


def svm_classifier(draw):
    classes = draw.one(2, 3, 5)
    pairs, counts = classes * (classes - 1) // 2, draw.rng.integers(1, 4, classes).tolist()
    voting = {
        "vectors_per_class": counts,
        "support_vectors": draw.floats(4 * sum(counts)),
        "coefficients": draw.floats((classes - 1) * sum(counts)),
        "rho": draw.floats(pairs),
    }
    calibrated = voting | {"prob_a": draw.floats(pairs), "prob_b": draw.floats(pairs)}
    linear = {"coefficients": draw.floats(4 * classes), "rho": draw.floats(1)}
    attributes = draw.one(voting, voting, calibrated, calibrated, linear) | draw.kernel()
    attributes |= {"post_transform": draw.one("NONE", *TRANSFORMS), "outputs": CLASSIFIED}
    return [draw.features()], attributes | {"classlabels_ints": draw.labels(classes)}


NODES = {
    "Scaler": scaler,
    "Normalizer": normalizer,
    "Binarizer": binarizer,
    "Imputer": imputer,
    "ArrayFeatureExtractor": extractor,
    "FeatureVectorizer": vectorizer,
    "OneHotEncoder": one_hot,
    "LabelEncoder": label_encoder,
    "LinearRegressor": linear_regressor,
    "LinearClassifier": linear_classifier,
    "SVMRegressor": svm_regressor,
    "SVMClassifier": svm_classifier,
}


def drawn(op, seed):
    operands, attributes = NODES[op](Draw(seed))
    return node_model(f"ai.onnx.ml.{op}", operands, SIZES, **attributes)


@pytest.mark.parametrize("seed", seeds(quick=2, thorough=16))
@pytest.mark.parametrize("op", NODES)
def test_against_onnx_runtime(op, seed, target):
    proto, feeds = drawn(op, seed)
    check(proto, *feeds, target=target)


@pytest.mark.parametrize(
    ("op", "attributes", "x"),
    [
        ("Scaler", {"offset": [2019.5, 1e6], "scale": [1.0, 0.5]}, [2020, 1e6 + 2]),
        ("LabelEncoder", {"keys_floats": [0.1, 4097.0], "values_int64s": [5, 6]}, [4097, 0.1]),
        ("Imputer", {"imputed_value_floats": [1.0], "replaced_value_float": 0.1}, [0.1, 2]),
        ("LinearRegressor", {"coefficients": [1.0, -1.0]}, [4097, 4096]),
    ],
)
def test_raw_features_keep_their_digits_in_fp16(op, attributes, x, target):
    proto, feeds = node_model(
        f"ai.onnx.ml.{op}", [at_run_time(np.float32([x]))], [{}], **attributes
    )
    check(proto, *feeds, target=target, precision="fp16")


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "problem"),
    [
        ("OneHotEncoder", [], {"cats_int64s": [1], "zeros": 0}, "a category is unknown"),
        ("ArrayFeatureExtractor", [at_run_time(np.int64([-1]))], {}, "out of range"),
        ("Scaler", [], {"offset": [1.0] * 3}, "one for each feature"),
        ("LinearRegressor", [], {"coefficients": [1.0] * 5, "targets": 2}, "do not make 2 rows"),
        ("LabelEncoder", [], {"keys_floats": [1.0], "values_strings": ["a"]}, "number the labels"),
        ("LinearClassifier", [], {"coefficients": [1.0], "classlabels_strings": ["a"]}, "strings"),
        ("TreeEnsembleRegressor", [], {}, "trees are not supported"),
        ("ZipMap", [], {"classlabels_int64s": [0, 1]}, '"zipmap": False'),
    ],
)
def test_errors_name_their_cause(op, operands, attributes, problem):
    proto, feeds = node_model(f"ai.onnx.ml.{op}", ["n 4", *operands], SIZES, **attributes)
    with pytest.raises(glassrt.GlassError, match=problem):
        glassrt.build(proto, target="cpu").run(feeds[0])
