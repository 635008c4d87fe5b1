"""trtexec's flags, in the spellings of releases 8, 10 and 11."""

from __future__ import annotations

import difflib
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from glassrt.plan.options import DEFAULT_OPT_LEVEL
from glassrt.support.errors import GlassError
from glassrt.trt import precision
from glassrt.trt.settings import IDLE_FLAGS, NO_DLA, NO_SAFETY
from glassrt.trt.trtexec import values as v


class UsageError(GlassError):
    """The command line cannot be followed."""


@dataclass(frozen=True)
class Flag:
    text: str  # what it does; or why it has no effect, or is refused
    read: Callable[[str], Any] | None = None  # a switch has none
    default: Any = None


_SHAPES, _COUNT, _INDEX = v.shapes, v.number(int, 1), v.number(int, 0)
_MILLISECONDS = v.number(float, 0, 10**12)  # about as long as `time.sleep` takes
_VERBOSITY = v.choice("layer_names_only", "detailed", "none", "default", "verbose")

WORKING = {
    "onnx": Flag("The model to build", v.path),
    "loadEngine": Flag("The engine to load", v.path),
    "saveEngine": Flag("Where to save the engine", v.path),
    "shapes": Flag("Input shapes to run, as a:1x3x8x8,'b:0':4; a name may have a *", _SHAPES, {}),
    "minShapes": Flag("A profile's smallest shapes", _SHAPES),
    "optShapes": Flag("A profile's typical shapes", _SHAPES),
    "maxShapes": Flag("A profile's largest shapes", _SHAPES),
    "profile": Flag("Starts the min, opt and max shapes of the profile of this number", _INDEX, 0),
    "useProfile": Flag("The profile to run", _INDEX, 0),
    "fp16": Flag("Permit FP16"),
    "bf16": Flag("Permit BF16"),
    "int8": Flag("Permit INT8. With no --calib or Q/DQ nodes, each run finds its own ranges"),
    "fp8": Flag("Nothing more: FP8 is used where the model's Q/DQ nodes say, and only there"),
    "best": Flag("Permit FP16, BF16 and INT8"),
    "noTF32": Flag("Multiply with FP32's accuracy"),
    "stronglyTyped": Flag("Keep the model's own types"),
    "calib": Flag("A calibration cache to read, TensorRT's or GlassRT's", v.path),
    "precisionConstraints": Flag(
        "none, prefer or obey, for the next two flags", v.choice("none", "prefer", "obey"), "none"
    ),
    "layerPrecisions": Flag("NODE:TYPE,...; a name may have a *", v.named(v.types), {}),
    "layerOutputTypes": Flag(
        "The same, for nodes that the last does not name", v.named(v.types), {}
    ),
    "strictTypes": Flag("Release 8's --precisionConstraints=prefer"),
    "inputIOFormats": Flag("TYPE:FORMAT,... for all inputs or each, as fp16:hwc", v.io_formats),
    "outputIOFormats": Flag("The same for outputs", v.io_formats),
    "builderOptimizationLevel": Flag("0 to 5", v.number(int, 0, 5), DEFAULT_OPT_LEVEL),
    "tacticSources": Flag("-CUBLAS_LT,-CUDNN keeps those libraries from competing", v.switches),
    "timingCacheFile": Flag("Timings to read, and to write back", v.path),
    "profilingVerbosity": Flag("detailed puts more than names in layer information", _VERBOSITY),
    "plugins": Flag("A plugin library or Python file; repeatable", v.path, []),
    "refit": Flag("Every engine can be refitted"),
    "refitFromOnnx": Flag("A model whose weights replace the engine's", v.path),
    "dumpRefit": Flag("List the weights that can be refitted"),
    "versionCompatible": Flag("Every engine loads in later releases"),
    "explicitBatch": Flag("Every network has an explicit batch"),
    "device": Flag("Which GPU", _INDEX, 0),
    "target": Flag("GlassRT's own: auto, cuda, cpu, emulator, or sm_NN to only build", str),
    "skipInference": Flag("Only build"),
    "cpuOnly": Flag("Only build, and use no GPU. With --target=sm_NN, kernels are compiled too"),
    "getPlanVersionOnly": Flag("Only print the release that wrote the file of --loadEngine"),
    "decomposableAttentions": Flag("NODE,...: every attention builds, named or not", v.names, []),
    "markDebug": Flag("TENSOR,... to make debug tensors", v.names, []),
    "saveDebugTensors": Flag("TENSOR:FILE,... to write as raw bytes", v.named(v.path), {}),
    "loadInputs": Flag("NAME:FILE,... of raw bytes; other inputs are random", v.named(v.path), {}),
    "loadRefOutputs": Flag(
        "NAME:FILE,... of raw bytes that outputs must match", v.named(v.path), {}
    ),
    "atol": Flag("An element may differ from its reference by this", v.number(float, 0), 1e-5),
    "rtol": Flag("And by this share of the reference", v.number(float, 0), 1e-5),
    "accuracyAlgorithm": Flag(
        "The loss: l0 (the share of elements that differ by more), l1, l2, lInf or cos",
        v.choice("l0", "l1", "l2", "lInf", "cos"),
        "l0",
    ),
    "accuracyThreshold": Flag("A loss below this passes; by default none", v.number(float, 0), 0.0),
    "iterations": Flag("Time at least this many runs", _INDEX, 10),
    "duration": Flag("Time at least this many seconds; -1 is endless", v.duration, 3.0),
    "warmUp": Flag("Milliseconds of runs before the timing", _MILLISECONDS, 200.0),
    "sleepTime": Flag("Milliseconds to wait before the first run", _MILLISECONDS, 0.0),
    "idleTime": Flag("Milliseconds to wait between runs", _MILLISECONDS, 0.0),
    "infStreams": Flag("How many contexts run at once", v.number(int, 1, 1024), 1),
    "exposeDMA": Flag("Do not overlap one run's copies with another's kernels"),
    "useCudaGraph": Flag("Launch a CUDA graph, which is the default"),
    "noCudaGraph": Flag("Launch kernels one by one"),
    "noDataTransfers": Flag("Leave out the copies of inputs and outputs"),
    "includeDataTransfers": Flag("Time the copies too, which is the default"),
    "useSpinWait": Flag("Spin while waiting for the GPU"),
    "noSpinWait": Flag("Sleep while waiting for the GPU, which is the default"),
    "separateProfileRun": Flag("Layers are always timed apart from the benchmark"),
    "avgRuns": Flag("Runs in each line of the trace", _COUNT, 10),
    "percentile": Flag("The percentiles to report", v.percentiles, [90.0, 95.0, 99.0]),
    "dumpOutput": Flag("Print the outputs"),
    "dumpRawBindingsToFile": Flag("Write each input and output as NAME.KIND.DIMS.TYPE.raw"),
    "dumpProfile": Flag("Print the time of each layer"),
    "dumpLayerInfo": Flag("Print the layers"),
    "dumpOptimizationProfile": Flag("Print the profiles"),
    "exportTimes": Flag("Write each run's times as JSON", v.path),
    "exportOutput": Flag("Write the outputs as JSON", v.path),
    "exportProfile": Flag("Write the time of each layer as JSON", v.path),
    "exportLayerInfo": Flag("Write the layers as JSON", v.path),
    "verbose": Flag("Log more"),
    "help": Flag("Show this"),
}

_NO_WORKSPACE = "an engine takes the memory that its tensors need, and no workspace"
_OWN_KERNELS = "GlassRT chooses its kernels in its own way"
_OWN_TIMING = "the autotuner decides how often to time a kernel"
_REBUILDS = "an engine is rebuilt from its own file on any other GPU"
_NO_RUNTIMES = "there is one runtime, and engines hold none of it"
_BATCH = "the batch is a dim of the inputs; give it with --shapes"
_CALIBRATION = "nothing is calibrated on random data; --calib reads a cache"
_NO_DEBUG = "name the tensors with --markDebug and --saveDebugTensors"


def _each(names: str, text: str, read: Callable[[str], Any] | None = None) -> dict[str, Flag]:
    return dict.fromkeys(names.split(), Flag(text, read))


IDLE = {
    "int4": Flag(precision.WITHOUT_EFFECT["INT4"]),
    "calibProfile": Flag(_CALIBRATION, _INDEX),
    **_each("minShapesCalib optShapesCalib maxShapesCalib", _CALIBRATION, _SHAPES),
    "workspace": Flag(_NO_WORKSPACE, v.memory_size),
    "memPoolSize": Flag(_NO_WORKSPACE, v.memory_pools),
    "allocationStrategy": Flag(_NO_WORKSPACE, v.choice("static", "profile", "runtime")),
    "preview": Flag("GlassRT has no preview features", v.switches),
    **_each("directIO heuristic pluginInstanceNorm nativeInstanceNorm", _OWN_KERNELS),
    **_each("maxTactics tilingOptimizationLevel l2LimitForTiling", _OWN_KERNELS, int),
    **_each("avgTiming minTiming", _OWN_TIMING, _COUNT),
    "maxAuxStreams": Flag("a context uses one stream", int),
    "threads": Flag("one thread drives all streams"),
    "sparsity": Flag(IDLE_FLAGS["SPARSE_WEIGHTS"], v.choice("disable", "enable", "force")),
    **_each("stripWeights stripAllWeights weightless", IDLE_FLAGS["STRIP_PLAN"]),
    "allowWeightStreaming": Flag(IDLE_FLAGS["WEIGHT_STREAMING"]),
    "weightStreamingBudget": Flag(IDLE_FLAGS["WEIGHT_STREAMING"], str),
    "noBuilderCache": Flag(IDLE_FLAGS["DISABLE_TIMING_CACHE"]),
    "noCompilationCache": Flag(IDLE_FLAGS["DISABLE_COMPILATION_CACHE"]),
    "errorOnTimingCacheMiss": Flag(IDLE_FLAGS["ERROR_ON_TIMING_CACHE_MISS"]),
    "hardwareCompatibilityLevel": Flag(
        _REBUILDS, v.choice("none", "ampere+", "sameComputeCapability")
    ),
    "runtimePlatform": Flag(_REBUILDS, str),
    **_each("useRuntime leanDLLPath tempdir tempfileControls", _NO_RUNTIMES, str),
    **_each("excludeLeanRuntime ignoreParsedPluginLibs", _NO_RUNTIMES),
    "setPluginsToSerialize": Flag("an engine file holds no host code; give --plugins", v.path),
    **_each("batch maxBatch", _BATCH, _INDEX),
    "saveAllDebugTensors": Flag(_NO_DEBUG, str),
    "markUnfusedTensorsAsDebugTensors": Flag(_NO_DEBUG),
    **_each("timeDeserialize timeRefit", "the log gives the time of loading"),
    "monitorMemory": Flag("the log gives the engine's memory"),
    "useManagedMemory": Flag("inputs and outputs are in device memory"),
    "persistentCacheRatio": Flag("no part of the L2 cache is set aside", v.number(float, 0)),
    "asyncFileReader": Flag("an engine file is read in one go"),
    "allowGPUFallback": Flag(NO_DLA),
}
REFUSED = {
    "refPair": "run once for each pair of --loadInputs and --loadRefOutputs",
    **dict.fromkeys(("useDLACore", "buildDLAStandalone", "layerDeviceTypes"), NO_DLA),
    **dict.fromkeys(("safe", "restricted", "consistency", "safetyPlugins"), NO_SAFETY),
    **dict.fromkeys(
        ("uff", "uffInput", "uffNHWC", "deploy", "model", "output"),
        "GlassRT reads only ONNX models, given with --onnx",
    ),
}
ALIASES = {
    "buildOnly": "skipInference",
    "streams": "infStreams",
    "vc": "versionCompatible",
    "pi": "pluginInstanceNorm",
    "staticPlugins": "plugins",
    "dynamicPlugins": "plugins",
    "nvtxMode": "profilingVerbosity",
}
_OPPOSITES = [
    ("useCudaGraph", "noCudaGraph"),
    ("noDataTransfers", "includeDataTransfers"),
    ("useSpinWait", "noSpinWait"),
]
RANGE = ("minShapes", "optShapes", "maxShapes")


class Options:
    """Each flag's value by its name, as in `options["fp16"]`."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.given: dict[str, Any] = {}
        self.profiles: dict[int, dict[str, Any]] = {}
        for argument in arguments:
            self._take("--help" if argument == "-h" else argument)
        for one, other in _OPPOSITES:
            if self[one] and self[other]:
                raise UsageError(f"--{one} and --{other} contradict each other")
        if sorted(self.profiles) != list(range(len(self.profiles))):
            raise UsageError(f"profiles must be numbered from 0, not {sorted(self.profiles)}")

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, (WORKING.get(name) or IDLE[name]).default)

    def _take(self, argument: str) -> None:
        spelled, has_value, text = argument.removeprefix("--").partition("=")
        name = ALIASES.get(spelled, spelled)
        if not argument.startswith("--"):
            raise UsageError(f"Unknown option: {argument} (a flag has the form --name=value)")
        if name == "useDLACore" and text == "-1":  # which means no DLA
            return
        if name in REFUSED:
            raise UsageError(f"--{spelled} is not supported: {REFUSED[name]}")
        flag = WORKING.get(name) or IDLE.get(name)
        if flag is None:
            close = difflib.get_close_matches(name, [*WORKING, *IDLE, *ALIASES], 1)
            raise UsageError(f"Unknown option: {argument}" + "".join(f" (--{c}?)" for c in close))
        if flag.read is None and text.lower() not in ("", "1", "true"):
            raise UsageError(f"--{spelled} takes no value")
        if flag.read and not has_value:
            raise UsageError(f"--{spelled} needs a value, as in --{spelled}=VALUE")
        try:
            value = flag.read(text) if flag.read else True
        except (ValueError, OverflowError) as error:
            raise UsageError(f"Invalid value in {argument}: {error}") from None

        into = self.profiles.setdefault(self["profile"], {}) if name in RANGE else self.given
        if name in ("plugins", "markDebug", "decomposableAttentions"):
            value = [*self[name], *(value if isinstance(value, list) else [value])]
        elif isinstance(value, dict):
            value = into.get(name, {}) | value
        into[name] = value


def help_text() -> str:
    def row(name: str, text: str) -> str:
        return textwrap.fill(text, 100, initial_indent=f"  {name:<29}", subsequent_indent=" " * 31)

    def spelled(name: str, flag: Flag) -> str:
        return f"--{name}" + ("=..." if flag.read else "")

    def described(name: str, flag: Flag) -> str:
        others = "".join(f". Also --{alias}" for alias, same in ALIASES.items() if same == name)
        numbers = flag.default if isinstance(flag.default, list) else [flag.default]
        default = ",".join(f"{n:g}" for n in numbers if isinstance(n, int | float))
        return flag.text + (f" (default {default})" if default else "") + others

    def paragraph(names: Any) -> str:
        text = " ".join(f"--{name}" for name in names)
        return textwrap.fill(
            text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )

    return "\n".join(
        [
            "Usage: glassrt exec --onnx=MODEL | --loadEngine=ENGINE [--flag[=value]]...",
            "\nBuilds and times an engine, with trtexec's flags.\n",
            *(row(spelled(*item), described(*item)) for item in WORKING.items()),
            "\nAccepted, and reported as having no effect:",
            paragraph(IDLE),
            "\nRefused:",
            paragraph(REFUSED),
        ]
    )
