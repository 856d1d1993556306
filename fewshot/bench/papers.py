"""The few-shot methods' paper models as systems for `dape bench`."""

from functools import partial

from dape_d2.analysis.bench.dape import Model
from dape_d2.analysis.bench.measure import SYSTEMS

from ..config import method_config
from ..methods import load_method
from ..methods.loading import method_files
from ..methods.method import adapted_architecture


def _model(method: str) -> Model:
    cfg = adapted_architecture(method_config(method, "paper"))
    return Model(cfg, getattr(load_method(method), "trainer", Model.trainer))


# finetune's model is the system "dape".
ALL_SYSTEMS = SYSTEMS | {
    method: partial(_model, method)
    for method, preset in method_files()
    if preset == "paper" and method != "finetune"
}
