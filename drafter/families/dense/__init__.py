"""The dense, Qwen3-style drafters: DSpark and DFlash."""
