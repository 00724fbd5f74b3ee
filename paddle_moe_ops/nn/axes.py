"""The axes of each tensor of the routed experts. A tensor with a row here is sharded, merged and checked by it."""

from typing import NamedTuple


class Axes(NamedTuple):
    names: tuple[str, ...]  # "expert", which comes first; "hidden"; "channel", for the intermediate width; or a rank
    halves: bool = False  # in a gated layer, the channel axis holds all the gate's channels and then all the up ones
    quantizable: bool = False  # it may be a QuantizedWeight


AXES = {
    "w1": Axes(("expert", "hidden", "channel"), halves=True, quantizable=True),
    "w2": Axes(("expert", "channel", "hidden"), quantizable=True),
    "b1": Axes(("expert", "channel"), halves=True),
    "b2": Axes(("expert", "hidden")),
    "smooth_scale": Axes(("expert", "channel")),
    "row_order": Axes(("expert", "hidden")),
    "lora.a1": Axes(("expert", "hidden", "rank1")),
    "lora.b1": Axes(("expert", "rank1", "channel"), halves=True),
    "lora.a2": Axes(("expert", "channel", "rank2")),
    "lora.b2": Axes(("expert", "rank2", "hidden")),
}
FACTORS = tuple(name for name in AXES if name.startswith("lora."))
QUANTIZABLE = tuple(name for name, axes in AXES.items() if axes.quantizable)
COMPANIONS = {"w1": "row_order", "w2": "smooth_scale"}  # what a quantised weight may need, and is wrong without


class Share(NamedTuple):
    """Some intermediate channels of some experts."""

    experts: range
    channels: range

    @property
    def bounds(self) -> list[int]:
        """As a state_dict holds it."""
        return [self.experts.start, self.experts.stop, self.channels.start, self.channels.stop]
