"""verl's own trainer and config, without a model, a dataset or a GPU."""

import re
from pathlib import Path

import hydra
from omegaconf import DictConfig
from verl.trainer.ppo.v1 import PPOTrainer

PAGE = Path(__file__).parents[3] / "docs" / "frameworks.md"


def documented_overrides() -> list[str]:
    """The arguments that docs/frameworks.md adds to verl's command."""
    return re.findall(r"trainer\.v1\.sampler\.custom_sampler\.\w+=\S+", PAGE.read_text())


def compose(*overrides: str) -> DictConfig:
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose(
            "ppo_trainer", ["algorithm.adv_estimator=grpo", "critic.enable=False", *overrides]
        )


class Trainer(PPOTrainer):
    """Has no weights to pass on."""

    def on_step_end(self):
        pass

    def on_sample_end(self):
        pass
