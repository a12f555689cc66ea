import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TILED_KERNELS = {"_tiled_spmm_kernel", "_tiled_sddmm_kernel"}
# The limit of sm_86 and sm_89.
MAX_SHARED_BYTES = 99 * 1024


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_without_spills_atomics_or_32_bit_offsets(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(architecture)]
    launches = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    files = (ROOT / "pyg_st_ext/ops/kernels/triton").glob("*.py")
    kernels = set(re.findall(r"def (_\w+_kernel)\(", "".join(file.read_text(encoding="utf-8") for file in files)))

    def find_kernels(key):
        return {launch["kernel"] for launch in launches if launch[key]}

    assert find_kernels("registers") == kernels
    assert [launch for launch in launches if launch["spilled_bytes"]] == []
    assert not find_kernels("has_atomics")
    assert not find_kernels("int32_products")
    assert max(launch["shared_bytes"] for launch in launches) <= MAX_SHARED_BYTES
    assert find_kernels("has_vector_loads") >= {"_spmm_kernel", "_sddmm_kernel", "_attention_kernel", *TILED_KERNELS}
    assert find_kernels("has_tensor_cores") >= TILED_KERNELS
