"""One ConvLSTM member in other runtimes, each given every help that leaves its weights alone.

A peer is built from a network, sample images, a precision and a number of threads. It maps
standardised (date, band, y, x) to (1, 2, y, x), and is spared the mask of missing observations.
"""

import copy
import logging
import os
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from xchm.engines.cpu.simd import INSTRUCTIONS
from xchm.networks.convlstm import HIDDEN

# Both runtimes would report their use to their makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
FLOATS = ["float32", *["bfloat16"] * HAS_BFLOAT16]
INTEGERS = ["int8", "int8 recurrence"]


def _step(network, image, hidden, cell):
    return network.step(image, None, (hidden, cell))


def eager(network, sample, precision, threads, step=_step):
    layout = {"dtype": getattr(torch, precision), "memory_format": torch.channels_last}
    network = copy.deepcopy(network).requires_grad_(False).to(**layout)

    def run(images):
        torch.set_num_threads(threads)
        images = torch.from_numpy(images).to(**layout)
        state = [torch.zeros(1, HIDDEN, *images.shape[2:]).to(**layout) for _ in range(2)]
        for image in images.split(1):
            state = step(network, image, *state)
        return network.read_out(state[1]).float().numpy()

    return run


def compiled(network, sample, precision, threads):
    """Freezing lets Inductor pack the weights once, and costs a compilation a member."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    torch._inductor.config.freezing = True
    step = torch.no_grad()(torch.compile(_step, dynamic=False))
    return eager(network, sample, precision, threads, step)


class _Unrolled(torch.nn.Module):
    """All dates in one graph. With ``apart``, the hidden state can get an int8 scale of its own."""

    def __init__(self, network, apart):
        super().__init__()
        self.network, self.apart = network, apart
        self.fed, self.recurrent = (
            torch.nn.Parameter(part.detach().clone()) for part in network.gates.weight.chunk(2, 1)
        )

    def forward(self, images):
        network, hidden, cell = self.network, None, 0
        for image in images.split(1):
            features = network.features(image)
            if hidden is None or self.apart:
                gates = F.conv2d(features, self.fed, network.gates.bias, padding=1)
                if hidden is not None:
                    gates = gates + F.conv2d(hidden, self.recurrent, padding=1)
            else:
                gates = network.gates(torch.cat([features, hidden], 1))
            i, f, o, g = gates.split(HIDDEN, 1)
            cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
            hidden = o.sigmoid() * cell.tanh()
        return network.read_out(cell)


def _onnx(network, sample, precision):
    corner = sample[:, :, :64, :64]
    return _export(network, corner.tobytes(), corner.shape, precision)


@cache
def _export(network, sample, shape, precision):
    import onnx
    from onnxruntime import quantization

    sample = np.frombuffer(sample, np.float32).reshape(shape).copy()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path, axes = Path(folder, "member.onnx"), {"images": {2: "y", 3: "x"}}
        module, inputs = _Unrolled(network, precision in INTEGERS), (torch.from_numpy(sample),)
        torch.onnx.export(
            module, inputs, path, input_names=["images"], dynamic_axes=axes, dynamo=False
        )
        if precision in INTEGERS:

            class Reader(quantization.CalibrationDataReader):
                batches = iter([{"images": sample}])

                def get_next(self):
                    return next(self.batches, None)

            weights = ("recurrent", "fed") if precision == "int8" else ("recurrent",)
            nodes = [n for n in onnx.load(path).graph.node if set(n.input[1:2]) & set(weights)]
            logging.disable(logging.WARNING)
            quantization.quantize_static(
                path,
                path,
                Reader(),
                nodes_to_quantize=[node.name for node in nodes],
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                # Without VNNI, products of full-range bytes saturate.
                reduce_range=not {"+avx512vnni", "+avxvnni", "+dotprod"} & set(INSTRUCTIONS),
            )
            logging.disable(logging.NOTSET)
        return path.read_bytes()


def onnx_runtime(network, sample, precision, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_onnx(network, sample, precision), options)
    return lambda images: session.run(None, {"images": images})[0]


def openvino(network, sample, precision, threads):
    import openvino

    core, cores = openvino.Core(), os.cpu_count()
    model = core.read_model(_onnx(network, sample, precision))
    model.reshape(sample.shape)
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if HAS_BFLOAT16 and precision != "float32" else "f32",
        "NUM_STREAMS": cores // threads,
        "INFERENCE_NUM_THREADS": cores,
    }
    ready, idle = core.compile_model(model, "CPU", settings), []

    def run(images):
        request = idle.pop() if idle else ready.create_infer_request()
        request.start_async([images], share_inputs=True)
        request.wait()
        outputs = request.get_output_tensor().data.copy()
        idle.append(request)
        return outputs

    return run


PEERS = {
    "eager, tuned": (eager, FLOATS),
    "torch.compile": (compiled, FLOATS),
    "ONNX Runtime": (onnx_runtime, ["float32", *INTEGERS]),
    "OpenVINO": (openvino, [*FLOATS, *INTEGERS]),
}
