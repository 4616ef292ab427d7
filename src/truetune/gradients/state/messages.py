"""Words the refusals of a model that keeps data. Nothing here decides whether it does."""

from truetune.gradients.state.snapshot import Slot

OUTSIDE_STATE = (
    "The same example gave two different losses, on the same model with the same seeds. If the "
    "code keeps values from one batch for the next, no epsilon would hold: start every batch from "
    "a fresh state. If it has a random generator of its own, draw from torch's instead."
)


def buffer_leak_message(slot: Slot) -> str:
    if slot.name in ("running_mean", "running_var", "num_batches_tracked"):
        remedy = "Use GroupNorm or LayerNorm, or freeze it in eval mode."
    elif getattr(slot.module, "max_norm", None) is not None:
        remedy = "Leave out `max_norm`."
    else:
        remedy = "Freeze it, compute it from public data, or make it a trained parameter."
    return (
        f"{slot} updates `{slot.name}` from the data, without clipping or noise, so no epsilon "
        f"would hold. {remedy}"
    )


def carried_state_message(slot: Slot | None) -> str:
    keeps = "The code keeps a tensor" if slot is None else f"{slot} keeps `{slot.name}`"
    return (
        f"{keeps} from one batch and uses it in the next, so an example would shape other "
        "examples' gradients and no epsilon would hold. Start every batch from a fresh state."
    )


def logged_value_message(slot: Slot) -> str:
    return (
        f"{slot} stores a value of the data in `{slot.name}`, so that attribute is put "
        "back after each pass. Return the value from losses_of as a metric instead."
    )
