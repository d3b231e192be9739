"""Runs the C++ launcher's core under AddressSanitizer, and the Python one, on a fake driver."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from fftconvert.engine.library import SOURCES

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def native_directory(tmp_path_factory):
    """Holds the fake driver and the C++ launcher, compiled once for all pytest workers."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "native"
    directory.mkdir(exist_ok=True)
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "replay").exists():
            compiler = "g++ -std=c++17 -pthread -Wall -Wextra -Werror".split()
            fake = [HERE / "fake_driver.cpp", "-shared", "-fPIC", "-o", directory / "libcuda.so.1"]
            subprocess.run([*compiler, *fake, "-ldl"], check=True)
            (directory / "libcufft.so.12").symlink_to("libcuda.so.1")
            sanitizers = os.environ.get("FFTCONVERT_SANITIZE", "address,undefined")
            core = ["-include", SOURCES / "program.cpp", "-include", SOURCES / "launcher.cpp"]
            flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-I", SOURCES, *core]
            main = [HERE / "replay.cpp", "-o", directory / "replay", "-ldl"]
            subprocess.run([*compiler, *flags, *main], check=True)
    return directory


@pytest.fixture(params=["c++", "python"])
def reader(request):
    return request.param


@pytest.fixture
def replay(native_directory, tmp_path):
    def run_commands(reader, *commands, **fake):
        """Returns the driver calls of each command. A command of bytes loads that program."""
        lines = []
        for command in commands:
            if isinstance(command, bytes):
                (path := tmp_path / f"{zlib.crc32(command)}.program").write_bytes(command)
            lines.append(f"program {path}" if isinstance(command, bytes) else command)
        process = subprocess.run(
            [native_directory / "replay"]
            if reader == "c++"
            else [sys.executable, "-u", HERE / "replay.py"],
            input="\n".join(lines) + "\n",
            env=os.environ
            | {"LD_LIBRARY_PATH": str(native_directory), "ASAN_OPTIONS": "detect_leaks=0"}
            | {f"FAKE_{name.upper()}": str(value) for name, value in fake.items()},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr[-3000:]
        assert reader == "python" or process.stderr.count("fftconvert: ") == process.stdout.count(
            "error "
        )
        return [part.splitlines()[1:] for part in re.split(r"(?m)^> ", process.stdout)[1:]]

    return run_commands
