"""Two processes on JAX's distributed runtime, as examples/data_parallel.py starts them."""

import re

from tests.test_examples import run

PROGRAM = r"process (\d), (.+): (\d+) kernels, collectives \[(.*)\], (\S+) from one process"


def test_two_processes_match_one_and_a_second_start_compiles_nothing(tmp_path):
    for found in 0, 2:
        printed = run("data_parallel.py", "--cache", "cache", cwd=tmp_path)
        programs = sorted(re.findall(PROGRAM, printed))
        names = [(process, name) for process in "01" for name in ("inference", "training step")]
        assert [program[:2] for program in programs] == names
        for _, name, kernels, collectives, error in programs:
            assert int(kernels) >= (3 if name == "inference" else 8)
            assert collectives == "'all-reduce'"  # of statistics and gradients; nothing is gathered
            assert float(error) < 1e-4
        assert printed.count(f"cache: {found} of 2 programs found") == 2
