"""Runs exported models, as a deployment would. As a script: serve.py DEVICE FOLDER..., in a fresh process.

Each folder holds a model and inputs.pickle, a list of calls; the results go to outputs.pickle.
"""

import pickle
import sys
from pathlib import Path

import paddle

import paddle_moe_ops  # noqa: F401  (registers the ops)
from tests.support.tensors import to_numpy, to_tensor


def create_predictor(folder, device, empty=False, precision=paddle.inference.PrecisionType.Float32):
    (program,) = [*folder.glob("model.json"), *folder.glob("model.pdmodel")]
    config = paddle.inference.Config(str(program), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    if device == "gpu":
        config.enable_use_gpu(100, 0, precision)
    elif empty or paddle.is_compiled_with_cuda():
        config.disable_mkldnn()  # oneDNN refuses an empty batch in any model; the CPU build tests the rest
    return paddle.inference.create_predictor(config)


def serve(folder, device):
    loaded, predictor = paddle.jit.load(str(folder / "model")), create_predictor(folder, device)
    outputs = []
    for call in pickle.loads((folder / "inputs.pickle").read_bytes()):
        tensors = [to_tensor(array) for array in call]
        run = predictor.run if call[0].size else create_predictor(folder, device, empty=True).run
        outputs.append((to_numpy(loaded(*tensors)), to_numpy(run(tensors)[0])))
    (folder / "outputs.pickle").write_bytes(pickle.dumps(outputs))


if __name__ == "__main__":
    paddle.set_device(sys.argv[1])
    for name in sys.argv[2:]:
        serve(Path(name), sys.argv[1])
