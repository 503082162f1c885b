import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import tersely

pytestmark = pytest.mark.kernels

SMALLEST_SHARED_MEMORY = 99 * 1024  # of the cards from compute capability 8.0 on


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_builds_once_for_all_batch_sizes_and_layers(capability, tmp_path):
    command = [sys.executable, ROOT / "tests/helpers/compile_kernels.py", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    bf16, fp32 = (list(map(json.loads, part.splitlines())) for part in printed.split("\n\n"))
    source = "".join(file.read_text() for file in Path(tersely.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[(?:\(|grid\])", source, re.MULTILINE))
    assert {build["kernel"] for build in bf16} == launched
    assert len({build["binary"] for build in bf16}) == len(launched) + 1  # the first norm adds nothing
    assert max(build["shared"] for build in bf16 + fp32) <= SMALLEST_SHARED_MEMORY
    uses = {build["kernel"]: set(build["uses"]) for build in bf16}
    assert uses["_attend_split"] >= {"mma.", "cp.async"}
    assert all("ld.global.v4" in uses[name] for name in ("_sum_tiles", "_score_rows", "_silu_and_multiply"))
