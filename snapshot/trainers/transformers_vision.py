"""How transformers 5 names the tensors of a model with a vision tower, such as Gemma 3, unlike its checkpoints."""

from __future__ import annotations

import re

_LIVE_PREFIXES = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.": "model.language_model.",
    r"^(?=(vision_tower|multi_modal_projector)\.)": "model.",
}


def other_names(published: str) -> tuple[str, str]:
    """As it saves a model that was made from its config, and as a live model holds the tensor."""
    saved = live = published.replace("vision_tower.vision_model.", "vision_tower.")
    for pattern, replacement in _LIVE_PREFIXES.items():
        live = re.sub(pattern, replacement, live)
    return saved, live
