"""Compiling a C kernel for this machine's processor when it is first needed."""

import ctypes
import logging
import os
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

log = logging.getLogger(__name__)

_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp", "-fPIC"]
_FLAGS += ["-Werror=implicit-function-declaration"]  # so that a missing instruction fails the build


@cache
def build_kernel(source: Path, **constants: int) -> ctypes.CDLL | None:
    """Compile and load a C file, with `constants` as its macros. That takes under a second.

    It returns None if there is no compiler or the build fails, and the caller then uses torch. The library
    links no OpenMP of its own, so it runs on torch's threads.
    """
    compiler = os.environ.get("CC", "cc").split()
    defines = [f"-D{name}={value:d}" for name, value in constants.items()]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run = partial(subprocess.run, cwd=folder, check=True, capture_output=True, timeout=60)
        try:
            run([*compiler, *_FLAGS, *defines, f"-I{Path(__file__).parent}", "-c", str(source), "-o", "k.o"])
            run([*compiler, "-shared", "k.o", "-o", "k.so", "-lm"])
            return ctypes.CDLL(str(Path(folder, "k.so")))
        except (OSError, subprocess.SubprocessError) as error:
            log.debug("%s did not build, so torch takes its place: %s", source.name, error)
            return None
