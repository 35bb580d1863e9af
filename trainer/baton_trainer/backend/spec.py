"""The settings that a training backend starts with. A run also sends them to reserve an already running trainer."""

from dataclasses import dataclass, field
from typing import Any, Self, get_args

from baton.types import ModelSource
from baton_trainer.config import LossConfig, OptimizerConfig, RoleConfig, TrainerConfig, TrainingConfig, UpdateConfig
from baton_trainer.types import Role

FROZEN_ROLES = ("reference", "teacher")


@dataclass(frozen=True)
class BackendSpec:
    """All that the ranks need to build their models and optimizers."""

    model: str
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    update: UpdateConfig = field(default_factory=UpdateConfig)
    image_options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    needs_reference: bool = False
    needs_critic: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    # vLLM's `hf_overrides`, such as a longer context. The trainer applies them too, to run the same model.
    config_overrides: dict[str, Any] = field(default_factory=dict)
    max_model_len: int | None = None
    # Whether the run has checked that a sample as long as the context fits. An episode's forks may then take that room.
    holds_whole_context: bool = False
    teacher: str | None = None
    # The commit of each hub model, by its name. It takes the place of `revision`, which may be a branch that moves.
    commits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, config: TrainingConfig, max_model_len: int | None, config_overrides: dict[str, Any]) -> Self:
        return cls(
            model=config.model,
            trainer=config.trainer,
            optimizer=config.optimizer,
            loss=config.loss,
            update=config.update,
            image_options=config.image_options,
            seed=config.seed,
            needs_reference=config.needs_reference,
            needs_critic=config.needs_critic,
            revision=config.revision,
            trust_remote_code=config.trust_remote_code,
            config_overrides=config_overrides,
            max_model_len=max_model_len,
            teacher=config.distill.teacher,
        )

    @property
    def roles(self) -> dict[str, RoleConfig]:
        """Returns the models that need ranks. Under LoRA, the reference is the policy with its adapter off.

        That does not hold for a run that starts from an adapter, whose reference has that adapter.
        """
        roles = {"policy": RoleConfig(ranks=self.trainer.ranks or None, cpu_offload=self.trainer.cpu_offload)}
        if self.needs_reference and (not self.trainer.lora.rank or self.source_of("policy").is_adapter):
            roles["reference"] = self.trainer.reference
        if self.teacher:
            roles["teacher"] = self.trainer.teacher
        if self.needs_critic:
            roles["critic"] = self.trainer.critic
        return roles

    @property
    def role_names(self) -> list[str]:
        return [role for role in get_args(Role) if role in self.roles or (role == "reference" and self.needs_reference)]

    @property
    def trained_roles(self) -> list[str]:
        return [role for role in self.roles if role not in FROZEN_ROLES]

    def ranks_of(self, role: str) -> int:
        return self.roles[role].ranks or self.trainer.ranks

    def roles_beside(self, role: str) -> list[str]:
        """Returns the other roles that share this one's GPUs."""
        sharing = [name for name, config in self.roles.items() if name == "policy" or config.ranks is None]
        return [name for name in sharing if name != role] if role in sharing else []

    def model_of(self, role: str) -> str:
        return {"critic": self.trainer.critic.model, "teacher": self.teacher}.get(role) or self.model

    def source_of(self, role: str) -> ModelSource:
        name = self.model_of(role)
        if name != self.model:
            return ModelSource(name, self.commits.get(name), self.trust_remote_code)
        return ModelSource(name, self.commits.get(name, self.revision), self.trust_remote_code, self.config_overrides)

    def optimizer_of(self, role: str) -> OptimizerConfig:
        return self.trainer.critic.optimizer if role == "critic" else self.optimizer
