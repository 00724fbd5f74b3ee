"""A CUDA driver whose GPU is Triton's interpreter. The real host code launches on it, with CPU tensors."""

import ctypes
import shutil
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p

import numpy as np

from tests.kernels.triton_kernels.host_library import VARIANTS
from tests.kernels.triton_kernels.interpreter import array_at, interpret
from tests.support import hooks

SORT, MARK = -1, -2  # as in host.cc
_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


class _Config(ctypes.Structure):
    _fields_ = (("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", ctypes.c_int64))


class _Node(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_int64),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", POINTER(c_void_p)),
    )


def _sort(ids, wide_ids, pairs, experts, tile_rows, max_tiles, *addresses):
    """What pairs/sort.h promises."""
    ids = array_at(ids, pairs, np.int64 if wide_ids else np.int32)
    order = np.concatenate([np.flatnonzero(ids == expert) for expert in range(experts)])
    counts = np.bincount(ids[order], minlength=experts)
    row_starts, tile_starts = (np.concatenate([[0], each.cumsum()]) for each in (counts, -(-counts // tile_rows)))
    tiles = [
        (expert, row_starts[expert] + row, min(tile_rows, count - row), 0)
        for expert, count in enumerate(counts)
        for row in range(0, count, tile_rows)
    ]
    rows = np.full(pairs, -1)
    rows[order] = np.arange(order.size)
    order, tiles = np.pad(order, (0, pairs - order.size), constant_values=-1), np.ravel(tiles)
    tiles = np.pad(tiles, (0, 4 * max_tiles - tiles.size))
    for address, values in zip(addresses, (order, rows, row_starts, tile_starts, tiles), strict=True):
        array_at(address, values.size, np.int32)[:] = values


class Driver:
    """`log` lists what has run: a kernel's name, or a mark's place in its script and its stream.

    `edges` has, for each new graph's launches, the place of one and of another that waits for it.
    """

    def __init__(self, library, copy, lacking=()):
        self.library = ctypes.CDLL(str(shutil.copy(library, copy)))  # which remembers the driver's functions
        self.library.open_gpu.restype = c_void_p
        self.log, self.graph_launches, self.failure, self.run = [], 0, None, interpret
        self._graphs, self.edges = [], []
        handle, nodes, out = ctypes.c_int64, POINTER(_Node), POINTER(ctypes.c_int64)
        functions = {
            "cuGetErrorString": (lambda: None,),
            "cuModuleLoadData": (lambda module, image: module.__setitem__(0, int(image)), out, c_char_p),
            "cuModuleGetFunction": (lambda function, module: function.__setitem__(0, module), out, handle),
            "cuFuncSetAttribute": (lambda: None,),
            "cuLaunchKernelEx": (self._launch, POINTER(_Config), handle, POINTER(c_void_p)),
            "cuStreamIsCapturing": (lambda _, status: status.__setitem__(0, 0), handle, POINTER(c_int)),
            "cuGraphCreate": (self._create_graph, out),
            "cuGraphAddKernelNode_v2": (self._add_node, out, handle),
            "cuGraphAddDependencies_v2": (lambda _, a, b: self.edges.append((a[0] - 1, b[0] - 1)), handle, out, out),
            "cuGraphInstantiateWithFlags": (lambda ready, graph: ready.__setitem__(0, graph), out, handle),
            "cuGraphExecKernelNodeSetParams_v2": (self._set_node, handle, handle, nodes),
            "cuGraphLaunch": (self._launch_graph, handle, handle),
        }
        self._functions = {name: self._callback(*entry) for name, entry in functions.items() if name not in lacking}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._functions.get(name.decode()), c_void_p).value
        )

    @contextmanager
    def in_place_of_the_cpu(self, arch, multiprocessors=132):
        self.log, self.graph_launches, self.failure, self.run = [], 0, None, interpret
        with hooks.cpu_kernels_replaced(self.library.open_gpu(arch, multiprocessors, self._find), self.library):
            try:
                yield self
            finally:
                if self.failure:
                    raise self.failure

    def _callback(self, function, *types):
        def guarded(*arguments):
            try:
                function(*arguments)
            except Exception as error:  # it cannot pass through C++
                self.failure = error
            return int(self.failure is not None)

        return ctypes.CFUNCTYPE(c_int, *types)(guarded)

    def _bound(self, function, grid, parameters):
        """The launch as a function of its stream, with its own copy of the parameters."""
        if function in (SORT, MARK):
            values = [ctypes.c_int64.from_address(parameters[i]).value for i in range(11 if function == SORT else 1)]
            return lambda stream: _sort(*values) if function == SORT else self.log.append((*values, stream))
        kernel, variant = VARIANTS[function - 1]
        taken = [argument for argument in kernel.parsed_arguments if argument.name in variant["function"].arg_names]
        arguments = {
            argument.name: _SCALARS["i64" if argument.pointer else argument.element].from_address(parameters[i]).value
            for i, argument in enumerate(taken)
        }
        return lambda _: (self.log.append(kernel.name), self.run(kernel, variant, grid, arguments))

    def _launch(self, config, function, parameters):
        self._bound(function, tuple(config[0].grid), parameters)(config[0].stream)

    def _create_graph(self, graph):
        self._graphs.append([])
        graph[0] = len(self._graphs)

    def _add_node(self, node, graph):
        self._graphs[graph - 1].append(None)
        node[0] = len(self._graphs[graph - 1])

    def _set_node(self, graph, place, node):
        self._graphs[graph - 1][place - 1] = self._bound(node[0].function, tuple(node[0].grid), node[0].parameters)

    def _launch_graph(self, graph, stream):
        self.graph_launches += 1
        for launch in self._graphs[graph - 1]:
            launch(stream)
