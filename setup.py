from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="rlhf-hybrid",
    version="0.1.0",
    description="PPO and GRPO for language models: DeepSpeed training and vLLM generation in the same processes",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["rlhf", "rlhf.*"]),
    package_data={"rlhf": ["py.typed", "cli/demo.yaml", "tracking/report.html"]},
    install_requires=[
        "torch>=2.13,<2.14",
        "transformers>=5.19,<5.20",
        "deepspeed>=0.20.3,<0.21",
        "peft>=0.22,<0.23",
        "datasets>=5.2,<6",
        "wandb>=0.32,<1",
        "omegaconf>=2.4,<3",
        "pydantic>=2.12,<3",
        "rich>=13",
        "trl>=1.20,<1.21",  # for its descriptions of each model family's tool calls
        "starlette>=1.0,<2",
        "uvicorn>=0.40,<1",
        *(
            "cloudpickle",
            "httpx",
            "matplotlib",
            "huggingface_hub",
            "jinja2",
            "numpy",
            "pillow",
            "psutil",
            "pyarrow",
            "pyyaml",
            "requests",
            "safetensors",
            "tenacity",
        ),
        "setuptools",  # DeepSpeed compiles its CPU extension through it
    ],
    extras_require={
        # transformers finds flash-linear-attention by itself, and runs the gated delta rule of Qwen3.5 on it.
        "vllm": ["vllm>=0.32,<0.33", "flash-linear-attention>=0.6,<0.7"],
        "ray": ["ray[train,data]>=2.61,<2.62"],
        "qlora": ["bitsandbytes>=0.51,<0.52"],
        "mcp": ["mcp>=2,<3"],
        "openenv": ["websockets>=15"],
        "verifiers": ["verifiers>=0.4,<0.5", "uv"],  # it starts each episode's program through uv
        "tensorboard": ["tensorboard>=2.20,<3"],
        "mlflow": ["mlflow-skinny>=3.10,<4", "sqlalchemy", "alembic"],  # the last two for a database on this machine
        "serve": ["tinker>=0.43,<0.44"],
        "math": ["math-verify>=0.8,<1"],
        "gym": ["reasoning-gym>=0.1.19,<0.2"],
        "dev": [
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "ruff",
            "mypy",
            "types-PyYAML",
            "import-linter",
            "trl==1.20.0",
            "anthropic",
            "openai",
            "tinker-cookbook==0.6.1",
            "pylatexenc",  # the cookbook's arithmetic recipe imports it
            "openai-agents>=0.30,<0.31",
        ],
    },
    entry_points={"console_scripts": ["rlhf = rlhf.cli.main:main"]},
)
