"""The settings of a training run. Each is declared once, as a field whose docstring goes into the manual."""

from baton_trainer.config.backend import (
    EXPERTS,
    CriticConfig,
    LoraConfig,
    OptimizerConfig,
    RoleConfig,
    TrainerConfig,
    UpdateConfig,
)
from baton_trainer.config.data import (
    HELPER_MODELS,
    DataConfig,
    DatasetConfig,
    EnvironmentConfig,
    FailureRule,
    HelperModelConfig,
    RewardConfig,
    Sources,
)
from baton_trainer.config.objective import AdvantageConfig, DistillConfig, KlConfig, KlEstimator, LossConfig
from baton_trainer.config.records import CheckpointConfig, LoggingConfig, ValidationConfig
from baton_trainer.config.sandbox import SandboxConfig
from baton_trainer.config.section import ONE_OR_MANY, Arguments, Section, builtin_or_file, flattened
from baton_trainer.config.step import BatchConfig, FilterConfig, SamplingConfig
from baton_trainer.config.training import TrainingConfig

__all__ = [
    "EXPERTS",
    "HELPER_MODELS",
    "ONE_OR_MANY",
    "AdvantageConfig",
    "Arguments",
    "BatchConfig",
    "CheckpointConfig",
    "CriticConfig",
    "DataConfig",
    "DatasetConfig",
    "DistillConfig",
    "EnvironmentConfig",
    "FailureRule",
    "FilterConfig",
    "HelperModelConfig",
    "KlConfig",
    "KlEstimator",
    "LoggingConfig",
    "LoraConfig",
    "LossConfig",
    "OptimizerConfig",
    "RewardConfig",
    "RoleConfig",
    "SamplingConfig",
    "SandboxConfig",
    "Section",
    "Sources",
    "TrainerConfig",
    "TrainingConfig",
    "UpdateConfig",
    "ValidationConfig",
    "builtin_or_file",
    "flattened",
]
