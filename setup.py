from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="pyg_st_ext",
    description="Sparse spatio-temporal graph networks for PyTorch Geometric Temporal",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    version="0.1.0",
    license="MIT",
    python_requires=">=3.14",
    packages=find_packages(include=["pyg_st_ext*"]),
    package_data={"pyg_st_ext": ["py.typed"]},
    install_requires=[
        "torch>=2.11,<2.16",  # 2.16 has no torch.jit.script, which PyG 2.8 calls on import.
        "torch-geometric>=2.7",
        "numpy>=2.3.2",
        "scipy>=1.16.1",
        "pandas>=2.3.3",
        "lightning>=2.6",
        "torchmetrics>=1.4",
        "typer>=0.12",
        "rich>=13",
        "matplotlib>=3.10.5",
        "pydantic>=2.12",
        "pymetis>=2025.2.2",
        "pooch>=1.8",
        "psutil>=5.8",
        "tqdm>=4.60",
        "safetensors>=0.4",
        "h5py>=3.15",
        "pyarrow>=22",
        "numba>=0.63; sys_platform == 'linux'",
    ],
    extras_require={
        "pygt": ["torch-geometric-temporal>=0.56.2", "torch-scatter>=2.1.2", "torch-sparse>=0.6.18"],
        # PyG-T's index loaders import dask, and pandas writes the tests' HDF5 files with tables.
        "dev": [
            "dask",
            "tables",
            "pytest",
            "pytest-xdist",
            "triton; sys_platform == 'linux'",
            "hypothesis",
            "ruff",
            "mypy",
            "import-linter",
            "sphinx",
            "myst-parser",
            "furo",
        ],
    },
    entry_points={"console_scripts": ["pyg-st = pyg_st_ext.cli.main:app"]},
)
