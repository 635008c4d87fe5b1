"""Runs one trtexec command line."""

from __future__ import annotations

from collections.abc import Sequence

from glassrt import trt
from glassrt.container.engine_file import written_by
from glassrt.plan.axis_order import as_stored
from glassrt.support.errors import GlassError
from glassrt.trt.logs import notices_logged
from glassrt.trt.trtexec import accuracy, building, report, timing
from glassrt.trt.trtexec.flags import IDLE, Options, UsageError, help_text
from glassrt.trt.trtexec.inputs import make_inputs
from glassrt.trt.trtexec.log import Log
from glassrt.trt.trtexec.saving import EXPORTS_OF_RUNS, check_files, write_engine, write_file
from glassrt.trt.trtexec.values import shape_text

_NEED_RUNS = (
    *EXPORTS_OF_RUNS,
    "loadRefOutputs",
    "saveDebugTensors",
    "dumpOutput",
    "dumpProfile",
    "dumpRawBindingsToFile",
)
_NEED_GPU = ("useCudaGraph", "noCudaGraph", "useSpinWait", "noSpinWait", "exposeDMA")
_MIB = 1 << 20


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    if not arguments or {"-h", "--help"} & set(arguments):
        print(help_text())
        return 0
    log = Log()
    log.verdict("RUNNING", arguments)
    passed = False
    try:
        with notices_logged(log):
            _follow(Options(arguments), log)
        passed = True
    except GlassError as error:
        log.error(str(error))
    except MemoryError as error:
        log.error(f"out of memory: {error}")
    finally:
        log.verdict("PASSED" if passed else "FAILED", arguments)
    return 0 if passed else 1


def _follow(options: Options, log: Log) -> None:
    log.verbose = bool(options["verbose"])
    if not options["onnx"] and not options["loadEngine"]:
        raise UsageError("Model missing: give --onnx=MODEL or --loadEngine=ENGINE")
    if options["getPlanVersionOnly"]:
        return _print_version(options, log)
    check_files(options)
    skipping = next(filter(options.given.get, ("skipInference", "cpuOnly")), None)
    for name in (name for name in options.given if name in IDLE):
        log.warning(f"--{name} has no effect: {IDLE[name].text}")
    for name in _NEED_RUNS if skipping else ():
        if options[name]:
            log.warning(f"--{name} has no effect: inference is skipped")
    if options["onnx"] and options["loadEngine"]:
        log.warning("--onnx has no effect: --loadEngine gives the engine")

    engine = (building.load if options["loadEngine"] else building.build)(options, log)
    with engine.glassrt_engine:
        if options["refitFromOnnx"]:
            building.refit(engine, options, log)
        if options["saveEngine"]:
            nbytes = write_engine(options["saveEngine"], engine.glassrt_engine)
            log.info(f"Created engine with size: {report.figure(nbytes / _MIB)} MiB")
        _describe(engine, options, log)
        if skipping:
            log.info(f"Skipped inference phase since --{skipping} is added.")
        else:
            _infer(engine, options, log)


def _print_version(options: Options, log: Log) -> None:
    if not options["loadEngine"]:
        raise UsageError("--getPlanVersionOnly needs --loadEngine")
    version = written_by(options["loadEngine"]).removeprefix("glassrt ")
    log.info(f"Plan was created with GlassRT version {version}")


def _describe(engine: trt.ICudaEngine, options: Options, log: Log) -> None:
    description = engine.glassrt_engine.describe()
    log.info("=== Device Information ===")
    if description["target"] == "cuda":
        from glassrt.runtime.cuda.driver import gpu_properties

        gpu = gpu_properties(options["device"])
        log.info(f"Selected Device: {gpu.name}")
        log.info(f"Selected Device ID: {options['device']}")
        log.info(f"Compute Capability: {gpu.architecture // 10}.{gpu.architecture % 10}")
        log.info(f"SMs: {gpu.multiprocessors}")
        log.info(f"Device Global Memory: {gpu.memory_bytes // _MIB} MiB")
    elif description["architecture"]:
        log.info(f"Selected Device: any {description['architecture']} GPU")
    else:
        log.info("Selected Device: CPU")
        log.warning(f"Running on the CPU (target {description['target']}): no time is a GPU's")
        for name in (name for name in _NEED_GPU if options[name]):
            log.warning(f"--{name} has no effect: this is the CPU")
    log.info("\n=== Engine Information ===")
    log.info(f"Precision: {description['precision'].upper()}")
    log.info(f"Number of layers: {engine.num_layers}")
    log.info(f"Weights: {report.figure(description['weight_bytes'] / _MIB)} MiB")
    log.info(f"Device memory of a context: {report.figure(engine.device_memory_size / _MIB)} MiB")
    for step in description["steps"]:
        log.detail(f"Layer: {step['name']}, Tactic: {step['tactic']}, {', '.join(step['nodes'])}")

    inspector = engine.create_engine_inspector()
    if options["dumpLayerInfo"]:
        log.info("Layer Information:")
        log.info(inspector.get_engine_information(trt.LayerInformationFormat.ONELINE))
    if options["exportLayerInfo"]:
        text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        write_file(options["exportLayerInfo"], text.encode() + b"\n")
    if options["dumpOptimizationProfile"]:
        for index in range(engine.num_optimization_profiles):
            for name in engine._inputs:
                shapes = map(shape_text, engine.get_tensor_profile_shape(name, index) or ())
                ends = ", ".join(map("=".join, zip(("min", "opt", "max"), shapes)))
                log.info(f"Model input {name} (profile {index}): {ends}")
    if options["dumpRefit"]:
        log.info("Refittable weights:")
        for name, array in engine.glassrt_engine.weights.items():
            log.info(f"{name}: {array.dtype} {shape_text(array.shape)}")
    log.info()


def _infer(engine: trt.ICudaEngine, options: Options, log: Log) -> None:
    accuracy.check_flags(engine, options, log)
    saved = {
        n: path for n, path in options["saveDebugTensors"].items() if engine.is_debug_tensor(n)
    }
    for name in options["saveDebugTensors"].keys() - saved.keys():
        log.warning(f'--saveDebugTensors has no effect for "{name}": --markDebug did not mark it')
    arrays = make_inputs(engine, options, log)
    for name, array in arrays.items():
        log.info(f"Input binding for {name} with dimensions {shape_text(array.shape)} is created.")
    log.info("Starting inference")
    trace = timing.benchmark(engine, arrays, options)
    for name, path in saved.items():
        write_file(path, as_stored(engine._specs[name], (arrays | trace.outputs)[name]).tobytes())
    for name in engine._hidden:
        del trace.outputs[name]
    for name, array in trace.outputs.items():
        log.info(f"Output binding for {name} with dimensions {shape_text(array.shape)} is created.")
    report.print_summary(trace, options, log)

    if options["exportTimes"]:
        report.export_times(trace.runs, options["exportTimes"])
    if options["dumpOutput"]:
        report.print_outputs(trace.outputs, log)
    if options["exportOutput"]:
        report.export_outputs(trace.outputs, options["exportOutput"])
    if options["dumpRawBindingsToFile"]:
        report.write_raw(engine, {"input": arrays, "output": trace.outputs}, options)
    if options["dumpProfile"] or options["exportProfile"]:
        rows = report.profile_rows(timing.profile(engine, arrays, options))
        if options["dumpProfile"]:
            report.print_profile(rows, log)
        if options["exportProfile"]:
            report.export_rows(options["exportProfile"], rows)
    accuracy.check_outputs(engine, trace.outputs, options, log)
