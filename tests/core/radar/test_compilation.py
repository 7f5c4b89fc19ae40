import subprocess
import sys

SCRIPT = """
import sys
from numba.core.dispatcher import Dispatcher
from dopplerlens.core import LabelSettings, open_project
from dopplerlens.core.radar.compilation import compile_kernels

def collect_signatures():
    modules = [module for name, module in sys.modules.items() if name.startswith("dopplerlens")]
    kernels = {item for module in modules for item in vars(module).values() if isinstance(item, Dispatcher)}
    return {(kernel.__name__, signature) for kernel in kernels for signature in kernel.signatures}

compile_kernels()
expected = collect_signatures()
for dataset_directory in sys.argv[1:]:
    project = open_project(dataset_directory)
    frame = next(project.dataset.drives(project.scenes())).frames[3]
    assert project.frame(frame.id, None, LabelSettings().select_source("radar", project.dataset)).objects
assert expected and collect_signatures() == expected, collect_signatures() - expected
"""


def test_labelling_needs_no_kernel_beyond_those_precompiled(simulated, simulated_kradar):
    subprocess.run([sys.executable, "-c", SCRIPT, simulated, simulated_kradar], check=True)
