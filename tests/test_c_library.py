"""The C interface. Without a GPU, a fake driver shows that it launches what the Python path would."""

import ctypes
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

import softfuse
from softfuse import compiler, driver
from softfuse.cli import main
from softfuse.expr import evaluate
from softfuse.operations import choose, plan_of
from softfuse.problem import HOPPER, VIEW_TYPES, size_of
from softfuse.program import capture_values
from softfuse.ship.call import Call
from softfuse.ship.kernel_list import entry_text

ROOT = Path(__file__).parents[1]
TENSORS = [
    "a",
    "b",
    "x",
    "query",
    "key",
    "value",
    "out",
    "bias",
    "mask",
    "probs",
    "lengths",
    "sink",
    "lse",
    "scale_tensor",
]
Int = ctypes.c_int64
needs_nvcc = pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, Int) for name in ("size", "op")),
        *((name, ctypes.c_float) for name in ("scale", "bias_scale")),
        *((name, Int) for name in ("batch", "heads", "key_heads", "m", "n", "k", "value_depth")),
        *((name, Int * 6) for name in TENSORS),
        *((name, Int) for name in ("causal", "log", "tf32", "score_mod")),
        ("captures", ctypes.POINTER(Int)),
        ("numbers", ctypes.POINTER(ctypes.c_double)),
    )


class Launched(ctypes.Structure):
    _fields_ = (("entry", ctypes.c_char * 64), ("shape", ctypes.c_uint * 3), ("arguments", ctypes.c_ubyte * 4096))


ALIBI = softfuse.mods.alibi(torch.zeros(12), row_offset=3)
CALLS = [
    Call("matmul_softmax", batch=16, m=4096, n=4096, k=64, causal=True),
    Call("matmul_softmax", batch=16, m=16, n=81, k=64, bias="column", bias_dtype="float32"),
    Call("softmax", batch=2, heads=12, m=40, n=50257, score_mod=ALIBI.form.program),
    Call("attention", batch=3, heads=12, key_heads=4, m=100, n=77, k=40, mask="keys"),
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "list.toml").write_text("\n".join(entry_text(call, "sm_90a") for call in CALLS))
    assert main(["build", str(folder / "list.toml"), "-o", str(folder), "--library"]) == 0
    assert set(re.findall(r"NEEDED +(\w+)", run("objdump", "-p", folder / "lib/libkernels.so"))) <= {
        "libcuda",
        "libc",
        "ld",
    }
    # A namespace of its own keeps the fake away from a real driver.
    includes = (f"-I{directory}" for directory in compiler.toolkit_headers())
    fake = folder / "libcuda.so.1"
    run("cc", "-shared", "-fPIC", *includes, ROOT / "tests/fake_driver.c", "-Wl,-soname,libcuda.so.1", "-o", fake)
    libc, namespace = ctypes.CDLL(None), ctypes.c_long()
    libc.dlmopen.restype, libc.dlmopen.argtypes = ctypes.c_void_p, [ctypes.c_long, ctypes.c_char_p, ctypes.c_int]
    driver = libc.dlmopen(-1, bytes(fake), os.RTLD_NOW)
    libc.dlinfo(ctypes.c_void_p(driver), 1, ctypes.byref(namespace))
    kernels = ctypes.CDLL("kernels", handle=libc.dlmopen(namespace, bytes(folder / "lib/libkernels.so"), os.RTLD_NOW))
    kernels.kernels_status_message.restype = ctypes.c_char_p
    kernels.driver = ctypes.CDLL("driver", handle=driver)
    kernels.folder = folder
    return kernels


def arguments_for(call, addresses):
    problem = call.problem(HOPPER)
    op = ["matmul_softmax", "softmax", "attention"].index(call.op)
    sizes = call.batch, call.heads, call.key_heads, call.m, call.n, call.k
    arguments = Arguments(ctypes.sizeof(Arguments), op, 0.25, 2.0, *sizes, causal=call.causal)
    for name, view in problem.views.items():
        head = view.batch[2] or view.batch[1]
        strides = (view.batch[0], head, *((view.row, view.column)[:: -1 if name == "b" else 1]))
        getattr(arguments, name)[:] = (
            addresses[name],
            VIEW_TYPES.index(view.dtype),
            *(s // size_of(view.dtype) for s in strides),
        )
    if call.score_mod:
        arguments.score_mod, arguments.numbers = 1, (ctypes.c_double * 1)(*ALIBI.numbers)
        arguments.captures = (Int * 9)(addresses["capture0"], 12, 0, 0, 0, 4)
    return problem, arguments


ADDRESSES = {name: (i + 1) << 36 for i, name in enumerate([*TENSORS, "capture0", "workspace"])}


def attempt(library, arguments, workspace_bytes=1 << 30):
    ctypes.c_int.in_dll(library.driver, "launches").value = 0
    status = library.kernels_run(ctypes.byref(arguments), Int(ADDRESSES["workspace"]), Int(workspace_bytes), None)
    return library.kernels_status_message(status).decode(), ctypes.c_int.in_dll(library.driver, "launches").value


@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call.op}-{call.n}")
def test_it_launches_what_the_plan_says(library, call):
    problem, arguments = arguments_for(call, ADDRESSES)
    plan = plan_of(choose(problem, HOPPER)[0])
    values = (
        problem.values(HOPPER)
        | capture_values("capture0", (12,), (4,))
        | {"scale": 0.25, "bias_scale": 2.0, "number0": 3}
    )
    values |= {f"{name}.address": ADDRESSES[name] for name in (*problem.views, "capture0", "workspace")}
    values |= dict.fromkeys(("batch_index.batch0", "head_index.batch1", "head_index.batch2", "row_index.row"), 1)
    values = plan.resolve(values)
    expected = bytearray(plan.argument_bytes)
    for i, each in enumerate(plan.maps):
        axes = (evaluate(term, values) for term in (*each.sizes, *each.strides))
        words = ADDRESSES[each.tensor], *axes, *each.box[:2], each.element_bytes, each.box[0] * each.element_bytes
        struct.pack_into("14q", expected, 128 * i, *words)
    for offset, slot, member in plan.slots:
        slot.pack_into(expected, offset, evaluate(member, values))

    needed = Int()
    assert library.kernels_workspace_size(ctypes.byref(arguments), ctypes.byref(needed)) == 0
    assert needed.value == evaluate(plan.workspace_bytes, values)
    assert attempt(library, arguments, needed.value) == ("success", len(plan.launches))
    for launch, got in zip(plan.launches, (Launched * 2).in_dll(library.driver, "launched"), strict=False):
        shape = [evaluate(term, values) for term in (launch.blocks, launch.threads, launch.shared_bytes)]
        assert (got.entry.decode(), list(got.shape)) == (launch.entry, shape)
        packed = bytes(got.arguments)
        assert packed[: 128 * len(plan.maps)] == expected[: 128 * len(plan.maps)]
        for offset, slot, member in plan.slots:
            assert slot.unpack_from(packed, offset) == slot.unpack_from(expected, offset), member


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": 8}, "SOFTFUSE_ARGUMENTS"),
        ({"n": 0}, "1 or more"),
        ({"batch": 1 << 40}, r"below 2\*\*31"),
        ({"scale": float("inf")}, "not finite"),
        ({"op": 7}, "out of range"),
        ({"a": (Int * 6)()}, "missing"),
        ({"out": (Int * 6)(16, 0, 0, 0, 0, 1)}, "stride of 0"),
        ({"log": 1}, "no kernel for"),
        ({"k": 128}, "can serve"),
        ({"n": 4095}, "can serve"),
    ],
)
def test_bad_calls_launch_nothing(library, changes, message):
    _, arguments = arguments_for(CALLS[0], ADDRESSES)
    for name, value in changes.items():
        setattr(arguments, name, value)
    text, launches = attempt(library, arguments)
    assert re.search(message, text) and launches == 0


def test_other_sizes_run_where_the_kernel_can_serve_them(library):
    _, arguments = arguments_for(CALLS[0], ADDRESSES)
    assert attempt(library, arguments, 64) == ("the workspace is too small, or not aligned to 16 bytes", 0)
    arguments.batch, arguments.m, arguments.n, arguments.k = 3, 77, 1000, 40
    assert attempt(library, arguments) == ("success", 2)


def test_emit_is_repeatable_and_overwrites_only_its_own(tmp_path, capsys):
    def emit(folder, n="77"):
        return main(["emit", "softmax", "--dtype", "float16", "--m", "1..100", "--n", n, "-o", str(tmp_path / folder)])

    def content(folder):
        return {
            path.relative_to(tmp_path / folder): path.read_bytes()
            for path in (tmp_path / folder).rglob("*")
            if path.is_file()
        }

    assert emit("first") == emit("second", "60000") == emit("second") == 0
    assert content("first") == content("second")
    (tmp_path / "first/CMakeLists.txt").write_text("mine")
    before = content("first")
    assert emit("first", "60000") == 1 and content("first") == before
    assert "CMakeLists.txt was not written by softfuse" in capsys.readouterr().err


def cmake(source, build, *options, target="all"):
    run("cmake", "-S", source, "-B", build, f"-DCUTLASS_DIR={compiler.cutlass_headers().parent}", *options)
    run("cmake", "--build", build, "--parallel", "2", "--target", target)


@needs_nvcc
@pytest.mark.parametrize(
    ("op", "keys"),
    [
        ("matmul_softmax", {"m": 4096, "n": 4096, "k": 64, "batch": 16}),
        ("softmax", {"m": 100, "n": 77, "heads": 12, "score_mod": ALIBI, "architectures": ["sm_80", "compute_80"]}),
        ("attention", {"m": 64, "n": 64, "k": 64, "bias": "full", "architectures": ["sm_90a", "sm_86"]}),
    ],
)
def test_emitted_source_builds(tmp_path, op, keys):
    softfuse.emit(op, tmp_path / "a project", **keys)
    cmake(tmp_path / "a project", tmp_path / "its build")
    assert f"softfuse_{op}_run" in run("nm", tmp_path / f"its build/libsoftfuse_{op}.a")


@needs_nvcc
def test_the_c_example_compiles_against_the_cmake_package(library, tmp_path):
    options = f"-DCMAKE_PREFIX_PATH={library.folder}", f"-DCUDA_cuda_driver_LIBRARY={library.folder}/libcuda.so.1"
    cmake(ROOT / "examples/c", tmp_path, *options, "-GUnix Makefiles", target="main.c.o")
    assert "kernels_run" in run("nm", next(tmp_path.rglob("main.c.o")))


@needs_nvcc
@pytest.mark.gpu
def test_the_c_example_gives_pythons_bits(tmp_path):
    if driver.gpu(0).device.architecture != "sm_90a":
        pytest.skip("the example's list is for Hopper")
    assert main(["build", str(ROOT / "examples/kernels.toml"), "-o", str(tmp_path / "kernels"), "--library"]) == 0
    cmake(ROOT / "examples/c", tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path / 'kernels'}")

    def tensor(seed, *shape):
        bits = torch.arange(torch.Size(shape).numel(), device="cuda") * seed >> 16 & 0x8FFF | 0x3000
        return bits.to(torch.int16).view(torch.float16).view(shape)

    seeds = 2654435761, 2246822519, 3266489917, 668265263
    a, b = (tensor(seed, 16, 4096, 64) for seed in seeds[:2])
    q, k, v, bias = (tensor(seed, 128, 12, 64, 64) for seed in seeds)
    results = (
        softfuse.matmul_softmax(a, b.mT, scale=0.125),
        softfuse.softmax(tensor(seeds[0], 4096, 50257)),
        softfuse.attention(q, k, v, bias=bias),
    )
    bits = (result.flatten().view(torch.int16).long() & 0xFFFF for result in results)
    checksums = [str(int((each * (torch.arange(len(each), device="cuda") % 251 + 1)).sum())) for each in bits]
    assert re.findall(r"checksum (\d+)", run(tmp_path / "example")) == checksums
