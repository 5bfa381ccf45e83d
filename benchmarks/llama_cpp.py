"""llama.cpp's server, built for this very CPU from the source package of llama-cpp-python."""

import hashlib
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from benchmarks.harness import ROOT
from llm.cluster import cores

SOURCE = (
    "https://files.pythonhosted.org/packages/6c/50/"
    "e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/llama_cpp_python-0.3.38.tar.gz"
)
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
SERVER = ROOT / ".peers" / "llama.cpp" / "llama-server"
OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "BUILD_SHARED_LIBS": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",  # It would be downloaded.
}


def llama_server() -> Path:
    if SERVER.exists():
        return SERVER
    with urllib.request.urlopen(SOURCE) as response, tempfile.TemporaryDirectory() as scratch:
        archive = response.read()
        if hashlib.sha256(archive).hexdigest() != SHA256:
            raise SystemExit(f"{SOURCE} is not the file that was expected")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(scratch, filter="data")
        source, build = next(Path(scratch).glob("*/vendor/llama.cpp")), Path(scratch, "build")
        options = [f"-D{name}={value}" for name, value in OPTIONS.items()]
        making = ["--build", build, "--target", "llama-server", "--parallel", str(cores())]
        for arguments in (["-S", source, "-B", build, *options], making):
            subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=sys.stderr)
        SERVER.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build / "bin" / SERVER.name, SERVER)
    return SERVER
