#!/usr/bin/env python3
"""Train or evaluate one config, with Detectron2's usual flags. `dape train` is the same."""

import importlib.util
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

EXAMPLES = """
Examples:
  %(prog)s --config-file configs/coco/dape_r50_1x.yaml --num-gpus 8
  %(prog)s --config-file configs/coco/dape_r50_1x.yaml --eval-only MODEL.WEIGHTS output/model
"""


def run(args: Namespace) -> None:
    """The work of one process."""
    from dape_tools.console import command

    with command():
        from detectron2.utils import comm

        from dape_d2.engine.jobs import score_only, train_and_score
        from fewshot.config import load_config

        cfg = load_config(args.config_file, args.opts)
        scores = (score_only if args.eval_only else train_and_score)(cfg, args.resume)
        if scores and comm.is_main_process():
            print(json.dumps(scores, indent=1))


def main(argv: Sequence[str] | None = None) -> None:
    from dape_tools.console import command

    with command():
        import torch
        from detectron2.engine import default_argument_parser, launch

        parser = default_argument_parser(EXAMPLES)
        args = parser.parse_args(argv)
        if not args.config_file:
            parser.error("--config-file is required")
        processes = max(1, args.num_gpus)
        if processes * args.num_machines > 1 and processes > torch.cuda.device_count():
            parser.error(
                f"{processes} GPUs wanted, but this machine has {torch.cuda.device_count()}"
            )
        launch(run, processes, args.num_machines, args.machine_rank, args.dist_url, args=(args,))


if __name__ == "__main__":
    if importlib.util.find_spec("dape_tools") is None:
        env = os.path.join(os.path.dirname(os.path.abspath(__file__)), "env.sh")
        os.execv(env, [env, "dape", "train", *sys.argv[1:]])
    main()
