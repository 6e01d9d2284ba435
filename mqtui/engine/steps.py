"""A job's progress bars in their order, so that none is taken for the whole job's."""

from mqtui.events import Emit, Event, Progress, Side
from mqtui.plan.plan import Plan
from mqtui.preset.methods import METHODS, Needs

SAMPLING, GRADIENTS = "Sampling text", "Measuring sensitivity"
CALIBRATING, QUANTIZING = "Calibrating", "Quantizing"
TESTING: dict[Side, str] = {"original": "Testing the original", "quantized": "Testing the result"}


def numbering(plan: Plan, smoke: bool, emit: Emit) -> Emit:
    """Downloads run beside the steps and get no number. A step whose work is at hand is passed over."""
    methods = {entry.rounding for entry in plan.entries if entry.how}
    applies = {
        SAMPLING: plan.needs_calibration and plan.preset.calibration.data == "self",
        GRADIENTS: any(Needs.GRADIENTS in own.needs for name, own in METHODS.items() if name in methods),
        CALIBRATING: plan.needs_calibration,
        QUANTIZING: True,
        **dict.fromkeys(TESTING.values(), smoke),
    }
    labels = [label for label, is_due in applies.items() if is_due]

    def numbered(event: Event) -> None:
        for step, label in enumerate(labels, 1):
            if isinstance(event, Progress) and event.label.startswith(label) and len(labels) > 1:
                event = event.model_copy(update={"step": step, "steps": len(labels)})
        emit(event)

    return numbered
