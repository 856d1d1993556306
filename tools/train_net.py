#!/usr/bin/env python3
"""Train or evaluate one config, with Detectron2's usual flags. `dape train` is the same."""

import importlib.util
import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

EXAMPLES = """
Examples:
  %(prog)s --config-file configs/coco/dape_r50_1x.yaml --num-gpus 8
  %(prog)s --config-file configs/coco/dape_r50_1x.yaml --eval-only MODEL.WEIGHTS output/model
"""


def run(cfg: Any, args: Namespace) -> None:
    """The work of one process."""
    from dape_tools.console import command

    with command():
        from detectron2.utils import comm

        from dape_d2.engine.jobs import score_only, train_and_score
        from fewshot import register_datasets
        from fewshot.config import fewshot_defaults

        if not comm.is_main_process():
            logging.disable(logging.WARNING)
        fewshot_defaults(args.method)  # registers the architectures in a new process
        register_datasets(cfg)
        scores = (score_only if args.eval_only else train_and_score)(cfg, args.resume)
        if scores and comm.is_main_process():
            print(json.dumps(scores, indent=1))


def main(argv: Sequence[str] | None = None) -> None:
    from dape_tools.console import command

    with command():
        from detectron2.engine import default_argument_parser

        from dape_d2.engine.launch import Cluster, launch
        from fewshot.config import load_config

        parser = default_argument_parser(EXAMPLES)
        parser.set_defaults(dist_url="")
        parser.add_argument("--method", help="the module that defines your own architecture")
        args = parser.parse_args(argv)
        if not args.config_file:
            parser.error("--config-file is required")
        cfg = load_config(args.config_file, args.opts, args.method)
        cluster = Cluster(
            device=cfg.MODEL.DEVICE,
            processes=max(1, args.num_gpus),
            machines=args.num_machines,
            machine_rank=args.machine_rank,
            url=args.dist_url,
        )
        launch(partial(run, cfg, args), cluster)


if __name__ == "__main__":
    if importlib.util.find_spec("dape_tools") is None:
        env = os.path.join(os.path.dirname(os.path.abspath(__file__)), "env.sh")
        os.execv(env, [env, "dape", "train", *sys.argv[1:]])
    main()
