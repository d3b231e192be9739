"""The arguments, the written model and the errors of `export`."""

import logging
import subprocess
import sys

import onnx
import pytest
import torch
from torch.export import Dim

from fftconvert import ConversionError, ResultsDiffer, UsageError, export

from ..support import run_cli
from .support import FunctionModule, assert_close, make_complex_noise, make_noise, run_onnxruntime


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(make_complex_noise(5))
        self.dropout = torch.nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))
        self.cache = {}

    def forward(self, spectrum, *, n, scale):
        self.calls += 1
        self.cache["last"] = spectrum
        spectrum *= self.gain
        if not spectrum.isfinite().all():
            raise ValueError("not finite")
        signal = self.dropout(torch.fft.irfft(spectrum, n)) * scale
        return {"signal": signal, "spectrum": spectrum, "floor": (signal * 0 + 1e-10).log()}


def test_complex_interface_is_exported_without_changing_the_module(tmp_path):
    module = Filter()
    spectrum = make_complex_noise(2, 5)
    path = tmp_path / "new" / "a.onnx"
    rng = torch.get_rng_state()
    kwargs = {"scale": make_noise(8), "n": 8}
    axes = {"spectrum": ["batch", None], "scale": None, "n": None}
    exported = export(module, (spectrum,), path, kwargs=kwargs, dynamic_shapes=axes)
    assert (exported.inputs, exported.outputs) == (
        ["spectrum", "scale"],
        ["signal", "spectrum_out", "floor"],
    )
    assert module.training and module.dropout.training and not module.calls and not module.cache
    assert spectrum.equal(make_complex_noise(2, 5)) and rng.equal(torch.get_rng_state())
    assert torch.is_grad_enabled() and not logging.root.manager.disable
    assert __file__.encode() not in path.read_bytes()
    results = run_onnxruntime(path, make_complex_noise(7, 5), make_noise(8))
    expected = module.eval()(make_complex_noise(7, 5), **kwargs)
    for result, expected_output in zip(results, expected.values(), strict=True):
        assert_close(result, expected_output)


def test_decomposed_program_is_exported(tmp_path):
    module = FunctionModule(lambda x: torch.fft.irfft2(torch.fft.ifft(torch.fft.rfft2(x) * 1j)))
    x = make_noise(3, 8)
    exported = export(
        torch.export.export(module, (x,)).run_decompositions(), path=tmp_path / "a.onnx"
    )
    assert_close(run_onnxruntime(exported.path, x)[0], module(x))


def test_saved_program_is_exported_by_the_cli(tmp_path):
    def filter_signal(x):
        spectrum = torch.fft.ifft(torch.fft.rfft2(x) * 1j, dim=0, norm="ortho")
        return torch.fft.irfft2(spectrum).reshape(x.shape[0] // 2, -1)

    axes = (({0: 2 * Dim("pairs", max=8)},),)
    program = torch.export.export(
        FunctionModule(filter_signal), (make_noise(4, 3, 8),), dynamic_shapes=axes
    )
    torch.export.save(program, tmp_path / "a.pt2")
    path = tmp_path / "a.onnx"
    names = "--input-names", "x", "--output-names", "view"
    result = run_cli("export", tmp_path / "a.pt2", "-o", path, *names)
    assert result.exit_code == 0 and "x:4x3x8" in result.stdout and "x:6x3x8" in result.stdout
    assert [entry.name for entry in onnx.load(path).graph.output] == ["view"]
    assert_close(
        run_onnxruntime(path, make_noise(10, 3, 8))[0], filter_signal(make_noise(10, 3, 8))
    )


def test_cond_accepts_complex_operands(tmp_path):
    def select_branch(z):
        return torch.cond(z.real.sum() > 0, lambda z: z * 1j, lambda z: z.exp(), (z,))

    exported = export(FunctionModule(select_branch), make_complex_noise(3), tmp_path / "a.onnx")
    for z in (make_complex_noise(3), -make_complex_noise(3)):
        assert_close(run_onnxruntime(exported.path, z)[0], select_branch(z))


def invert_matrix(z):
    return torch.linalg.inv(z.repeat(6, 6) + torch.eye(18))


def branch_on_value(z):
    return z if z.real.sum() > 0 else -z


def branch_on_length(z):
    return z * 2 if z.shape[0] > 9 else z


def specialize_length(z):
    return z * sum(range(len(z)))


def add_random_noise(z):
    return z + torch.rand(3)


def branch_on_tracing(z):
    return z * (2 if torch.compiler.is_exporting() else 1)


@pytest.mark.parametrize(
    ("function", "dynamic", "error_class", "message"),
    [
        (
            invert_matrix,
            None,
            ConversionError,
            r"aten.linalg_inv.*test_export.py:\d+ \(`return torch.*size is 18.* 1 to 16",
        ),
        (
            branch_on_value,
            None,
            ConversionError,
            r"test_export.py:\d+ \(`return z if.*data-dependent.*torch.cond",
        ),
        (
            specialize_length,
            "n",
            ConversionError,
            r"Axis 0 .* cannot be dynamic.*test_export.py:\d+. Remove the axis",
        ),
        (branch_on_length, "n", ResultsDiffer, r"\[10, 3, 2\].* n <= 9 at .*test_export.py:\d+"),
        (
            add_random_noise,
            None,
            ResultsDiffer,
            r"first to differ is aten.rand.*test_export.py:\d+",
        ),
        (branch_on_tracing, None, ResultsDiffer, "tracing misses"),
    ],
)
def test_failure_names_its_cause_and_writes_nothing(
    function, dynamic, error_class, message, tmp_path
):
    (path := tmp_path / "a.onnx").write_text("before")
    # Zeros hide a wrong factor, so the export must also compare on random inputs.
    example = (
        torch.zeros(3, 3, dtype=torch.cfloat)
        if function is branch_on_tracing
        else make_complex_noise(3, 3)
    )
    with pytest.raises(error_class, match=message):
        export(
            FunctionModule(function),
            example,
            path,
            dynamic_shapes=dynamic and (([dynamic, None],),),
        )
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["before"]


def test_invalid_arguments_raise_usage_error(tmp_path):
    module = torch.nn.Linear(2, 2)
    x = make_noise(2)
    path = tmp_path / "a.onnx"
    torch.save(module.state_dict(), tmp_path / "weights.pt2")
    for arguments, options, message in [
        ((torch.sin, x, path), {}, "must be a torch.nn.Module"),
        ((module, path), {}, "example inputs"),
        ((module, x), {}, "path"),
        ((module, x, path), {"opset_version": 11}, "opset"),
        ((module, x, path), {"input_names": ["a", "b"]}, "2 input names for 1"),
        ((module, x, path), {"input_names": ["a"], "output_names": ["a"]}, "must be unique"),
        ((tmp_path / "weights.pt2", path), {}, "checkpoint"),
        ((tmp_path / "absent.pt2", path), {}, "Cannot read"),
        ((__file__, path), {}, "not an exported program"),
        ((tmp_path / "weights.pt2", tmp_path / "weights.pt2"), {}, "choose another name"),
    ]:
        with pytest.raises(UsageError, match=message):
            export(*arguments, **options)


def test_torch_is_imported_only_to_export():
    code = "import sys, fftconvert.api, fftconvert.pytorch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_scatter_indices_with_shared_subexpressions_become_a_gather(tmp_path):
    def scatter_values(x):
        indices = torch.arange(4) // 2
        for _ in range(40):
            indices = torch.maximum(indices, -indices)
        return x.new_zeros(2).index_add(0, indices, x)

    path = export(FunctionModule(scatter_values), make_noise(4), tmp_path / "a.onnx").path
    assert not any(node.op_type.startswith("Scatter") for node in onnx.load(path).graph.node)


def test_a_damaged_program_is_called_damaged(tmp_path):
    module = torch.nn.Linear(64, 64)
    torch.export.save(torch.export.export(module, (torch.ones(1, 64),)), path := tmp_path / "m.pt2")
    data = bytearray(path.read_bytes())
    data[data.index(module.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(UsageError, match="is damaged"):
        export(path, path=tmp_path / "m.onnx")
