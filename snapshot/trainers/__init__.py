"""What a trainer holds: its tensors, its naming convention and layout, and its LoRA adapters and FP8 scales."""
