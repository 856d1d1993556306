"""The `dape` command. Libraries are imported inside the commands, so that --help is instant."""

import sys
from contextlib import nullcontext

import typer

from . import (
    adapt_commands,
    analysis_commands,
    data_commands,
    eval_commands,
    predict_commands,
    protocol_commands,
    train_net,
)
from .console import quick_exit
from .install_detectron2 import install_detectron2

app = typer.Typer(
    help="DAPE detectors and few-shot detection on Detectron2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data = typer.Typer(help="Get and check data sets.", no_args_is_help=True)
app.add_typer(data, name="data")
plot = typer.Typer(help="Draw figures.", no_args_is_help=True)
app.add_typer(plot, name="plot")

app.command()(adapt_commands.adapt)
app.command()(predict_commands.predict)
app.command("eval")(eval_commands.evaluate)
app.command()(adapt_commands.suggest)
app.command()(adapt_commands.export)
app.command()(adapt_commands.pretrain)
app.command()(protocol_commands.fsod)
app.command("shots")(protocol_commands.draw_shots)
app.command()(protocol_commands.table)
app.command()(analysis_commands.bench)
app.command()(analysis_commands.heads)
app.command()(install_detectron2)
data.command()(data_commands.check)
data.command()(protocol_commands.download)
plot.command()(analysis_commands.memory)
plot.command()(analysis_commands.queries)


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def train(context: typer.Context) -> None:
    """Train or evaluate one config, with Detectron2's usual flags."""
    train_net.main(context.args)


def main() -> None:
    own_code = any(word.startswith("--method") for word in sys.argv)
    with nullcontext() if own_code else quick_exit():
        app()
