"""Which target layers a dense drafter taps, and which block row gives its first draft."""

from ..architectures import TAP_KEYS, Architecture
from ..conventions import Conventions
from ..keys import Keys
from .attention import MAX_LAYERS

_OUTPUTS, _, _ALWAYS_INPUTS = TAP_KEYS


def parse_taps(keys: Keys, architecture: Architecture, conventions: Conventions) -> tuple[int, ...]:
    """The layers that the taps enter."""
    own = architecture.tap_key
    key, *repeats = [each for each in dict.fromkeys((own, *TAP_KEYS)) if each in keys] or [own]
    keys.get(key, list)
    known = "input" if key == _ALWAYS_INPUTS else architecture.tap_ids if key == own else None
    shift = conventions.tap_shift(known, _doubt(architecture, f"how {key} counts layers"))
    layers = tuple(layer + shift for layer in keys.integers(key, -shift, MAX_LAYERS))
    for other in repeats:
        if tuple(layer + (other == _OUTPUTS) for layer in keys.integers(other, -1, MAX_LAYERS)) != layers:
            raise keys.bad(other, f"and {keys.path_of(key)} disagree; keep one of them")
    return layers


def parse_target_layers(keys: Keys, architecture: Architecture, taps: tuple[int, ...]) -> int | None:
    # Where TorchSpec writes the first key, its num_target_layers counts the taps.
    given = [key for key in ("target_num_hidden_layers", "num_target_layers") if key in keys]
    if not given:
        return None
    layers = keys.integer(given[0], 1, MAX_LAYERS)
    if max(taps) > layers:
        raise keys.bad(given[0], f"is {layers}, and a tap lies beyond the last layer")
    if max(taps) == layers and architecture.norms_last_tap:
        raise keys.bad(
            architecture.tap_key,
            f"taps the target's last layer. A {architecture.name} is trained on that state after the "
            "target's final norm, and engines send it before",
        )
    return layers


def parse_first_draft_row(keys: Keys, architecture: Architecture, conventions: Conventions) -> int:
    layout, doubt = architecture.block_layout, _doubt(architecture, "which block row drafts first")
    if "sample_from_anchor" in keys:
        layout = "anchor" if keys.get("sample_from_anchor", bool) else "mask"
    elif architecture.layer_section and not layout:
        layout = _layout_by_count(keys)
        doubt = "it has no sample_from_anchor, and its speculative_tokens doesn't show which was meant"
    elif not architecture.layer_section and layout == "mask" and "markov_rank" in keys:
        layout = None  # DSpark's trainers reuse DFlash's name, with either layout
    return conventions.first_draft_row(layout, doubt)


def _layout_by_count(keys: Keys) -> str | None:
    methods = keys.section("speculators_config", optional=True).get("proposal_methods", list, default=[])
    counts = [method.get("speculative_tokens") for method in methods if isinstance(method, dict)]
    rows = keys.get("block_size", int, float)
    for layout, drafts in (("anchor", rows), ("mask", rows - 1)):
        if counts and all(count == drafts for count in counts):
            return layout
    return None


def _doubt(architecture: Architecture, question: str) -> str:
    return f"the architecture {architecture.name} doesn't tell {question}"
