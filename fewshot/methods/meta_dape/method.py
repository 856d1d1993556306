"""Meta-DAPE's settings. It is fine-tuned in episodes, as it was trained."""

from detectron2.config import CfgNode

from ..finetune import Finetune
from ..supports import add_episode_config


class MetaFinetune(Finetune):
    presets = "meta-dape"

    def add_config(self, cfg: CfgNode) -> None:
        add_episode_config(cfg)


METHOD = MetaFinetune()
