"""Real Jupyter kernels, and the example notebook."""

import json
import os
import sys

from harness.launch import ROOT, TIMEOUT_SECONDS
from harness.requirements import require_module

EXAMPLE = ROOT / "configs/quickstart.ipynb"


def kernel_manager(folder, python=(sys.executable,)):
    """For a kernel of the interpreter that the words `python` start."""
    jupyter = require_module("jupyter_client")
    spec = folder / "kernels/test/kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [*map(str, python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "test", "language": "python"}))
    return jupyter.KernelManager(
        kernel_name="test",
        kernel_spec_manager=jupyter.kernelspec.KernelSpecManager(kernel_dirs=[str(folder / "kernels")]),
        connection_file=str(folder / "kernel.json"),
    )


def kernel_environment(folder):
    """As a Jupyter server leaves it: no environment is activated, and nothing is set for Upcast or MPI."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("UPCAST_", "OMPI_", "PRTE_"))
    }
    kept.pop("PYTHONPATH", None)
    own = {
        "UPCAST_CACHE": folder / "cache",
        "IPYTHONDIR": folder / "ipython",
        "PATH": os.defpath,
    }
    return kept | {name: str(value) for name, value in own.items()}


def run_example(folder, python=(sys.executable,), then=""):
    """Runs it in `folder`, and then the code `then`. Returns the outputs of each code cell."""
    nbformat, nbclient = require_module("nbformat"), require_module("nbclient")
    notebook = nbformat.read(EXAMPLE, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(then))
    manager = kernel_manager(folder, python)
    manager.client_class = "jupyter_client.asynchronous.AsyncKernelClient"
    client = nbclient.NotebookClient(notebook, km=manager, timeout=int(TIMEOUT_SECONDS))
    client.execute(cwd=str(folder), env=kernel_environment(folder), cleanup_kc=True)
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]
