"""A report that holds every kind of record."""

from fftconvert import results


def make_full_report():
    decision = results.Decision("stft", "STFT 400/160", True, 4, ["FusedSpectral"], ["a note"])
    refusal = results.Refusal("det", "Det", "TensorRT has no such operator", fatal=True)
    profiles = {"x": {"min": [1], "opt": [2], "max": [3]}}
    build = results.Build(
        "a" * 64, "fused", profiles, "tensorrt", "11.4", ["FFTPlugin"], "b" * 64, 7, "m.engine"
    )
    excerpt = results.Excerpt(0, [1.0], [2.0])
    comparison = results.Comparison(
        "y", "stft", "noise", True, False, float("inf"), 1e-5, True, "NaN", excerpt, True
    )
    stage = results.Stage(results.StageName.GRAPH, results.Status.FAILED, "differs", [comparison])
    trial = results.Trial({"x": [2]}, 1e-7, ["y"])
    return results.Report(
        "m.onnx",
        1,
        "The results differ.",
        results.Inspection("fused", [decision], ["a repair"], [refusal], ["another note"]),
        "out.onnx",
        build,
        results.Check([stage], ["noise"], ["a third note"], "inputs.npz"),
        [results.Timing("fused", 5.5, "the whole model")],
        results.Package("package", build, ["sm_90"], {"trtexec": "trtexec"}, False),
        results.Export("m.onnx", ["x"], ["y"], 3, [trial]),
    )
