#!/usr/bin/env python3
"""Writes src/keylane/_proto from the .proto files. With --check, only says whether it is current.

protoc's own Python modules are not used. They register in the process-wide descriptor pool, where
they would collide with stubs that a program generates from the same files, and they refuse every
protobuf runtime that is older than the protoc that made them.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

HERE = Path(__file__).resolve().parent
PROTO = HERE.parents[1] / "proto"
TARGET = HERE / "src/keylane/_proto"
USED = ["admin", "cluster", "error", "producer", "worker"]
HEADER = "# Written by generate.py from proto/{}. Do not edit.\n# ruff: noqa\n# fmt: off\n"


def module(file: FileDescriptorProto) -> str:
    """The source of the module that defines the file's messages."""
    ours = [Path(name).stem for name in file.dependency if name.startswith("keylane/")]
    encoded = file.SerializeToString(deterministic=True)
    lines = [f"from . import {name}_pb2" for name in ours]
    lines += ["from .pool import define", "", "define(", "    globals(),"]
    lines += [f"    {encoded[start : start + 64]!r}" for start in range(0, len(encoded), 64)]
    return "\n".join([*lines, ")", ""])


def generate() -> dict[Path, str]:
    """Every generated file, with what it should hold."""
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory)
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}"]
        outputs = [f"--pyi_out={out}", f"--descriptor_set_out={out / 'set'}"]
        subprocess.run([*protoc, *outputs, *(f"keylane/v1/{n}.proto" for n in USED)], check=True)
        files = {}
        for file in FileDescriptorSet.FromString((out / "set").read_bytes()).file:
            name, header = Path(file.name).stem + "_pb2", HEADER.format(file.name)
            stub = (out / f"keylane/v1/{name}.pyi").read_text()
            files[TARGET / f"{name}.py"] = header + module(file)
            files[TARGET / f"{name}.pyi"] = header + stub.replace("from keylane.v1 ", "from . ")
        return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if stale")
    check = parser.parse_args().check
    for path, text in generate().items():
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} does not match the .proto files: run clients/python/generate.py")


if __name__ == "__main__":
    main()
